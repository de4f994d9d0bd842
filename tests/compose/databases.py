"""Small images of Debian's PostgreSQL and Redis, which stand in for Docker Hub's in examples/compose."""

import io
import re
import subprocess
import tarfile
from pathlib import Path

from aenv_site.provision import cache, debian
from tests.templates.images import Image
from tests.templates.layers import file, folder, symlink

EXAMPLE = Path(__file__).parents[2] / "examples/compose"
POSTGRES = "usr/lib/postgresql/17"
SERVERS = ("postgresql-17", "postgresql-client-17", "redis-tools")
# Their dependencies would also bring LLVM, Perl and every locale.
LIBRARIES = (
    *("libicu76", "liblz4-1", "libpam0g", "libpq5", "libselinux1", "libsystemd0", "libuuid1", "libxml2", "libzstd1"),
    *("libreadline8t64", "libatomic1", "libjemalloc2", "liblzf1", "libstdc++6", "zlib1g"),
)
ENTRYPOINT = b"""\
#!/bin/bash
set -eu
[ -e /tmp/first-start ] || echo $EPOCHREALTIME >/tmp/first-start
if [ "$1" = postgres ] && [ "$(id -u)" = 0 ]; then
    exec su -p postgres -c "exec $0 postgres"
elif [ "$1" = postgres ] && [ ! -e "$PGDATA/PG_VERSION" ]; then
    echo "$POSTGRES_PASSWORD" >/tmp/password
    initdb --no-locale --no-sync --pwfile=/tmp/password -c listen_addresses='*' $POSTGRES_INITDB_ARGS
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
    cat /docker-entrypoint-initdb.d/*.sql | postgres --single postgres
fi
exec "$@"
"""


def ensure():
    """The folder with the two images' layers."""
    return cache.ensure("test-databases", [debian.SUITE, Path(__file__)], _build)


def push(registry):
    """Returns the variables that point the example at the images."""
    layers = ensure()
    postgres = Image(
        (layers / "postgres.tar").read_bytes(),
        Entrypoint=["docker-entrypoint.sh"],
        Cmd=["postgres"],
        Env=[f"PATH=/usr/local/bin:/usr/bin:/{POSTGRES}/bin", "PGDATA=/var/lib/postgresql/data", "TZ=UTC0"],
    )
    redis = Image((layers / "redis.tar").read_bytes(), Cmd=["redis-server"], User="999", WorkingDir="/tmp")
    return {"POSTGRES_IMAGE": registry.push("postgres:17", postgres), "REDIS_IMAGE": registry.push("redis:8", redis)}


def _build(output, scratch):
    tree = scratch / "tree"
    libraries = [path.name.partition("_")[0] for path in debian.fetch(LIBRARIES, print)]
    debian.unpack([*SERVERS, *libraries, "bash", "busybox-static"], tree, print, with_dependencies=False)
    _write_layer(
        output / "postgres.tar",
        tree,
        ["usr/bin/bash", *(f"{POSTGRES}/bin/{name}" for name in ("postgres", "initdb", "psql", "pg_isready"))],
        [f"{POSTGRES}/lib/plpgsql.so", f"{POSTGRES}/lib/dict_snowball.so", "usr/share/postgresql/17"],
        file("usr/local/bin/docker-entrypoint.sh", ENTRYPOINT, mode=0o755),
        file("etc/passwd", b"root:x:0:0::/root:/bin/sh\npostgres:x:999:999::/var/lib/postgresql:/bin/sh\n"),
        file("etc/group", b"root:x:0:\npostgres:x:999:\n"),
        folder("var/lib/postgresql/data", uid=999, gid=999, mode=0o700),
        folder("var/run/postgresql", uid=999, gid=999),
        folder("usr/share/zoneinfo"),
    )
    programs = ["usr/bin/redis-check-rdb", "usr/bin/redis-cli"]
    _write_layer(output / "redis.tar", tree, programs, [], symlink("usr/bin/redis-server", "redis-check-rdb"))


def _write_layer(path, tree, programs, other_paths, *members):
    """BusyBox, and these programs with the libraries that they load."""
    libraries = {tree / debian.LIBRARY_DIR / debian.LOADER}
    for program in programs:
        loader, *arguments = debian.program(tree, program)
        listing = subprocess.check_output([loader, "--inhibit-cache", "--list", *arguments], text=True)
        libraries.update(map(Path, re.findall(r"=> (/\S+)", listing)))
    applets = subprocess.check_output([tree / "usr/bin/busybox", "--list"], text=True).split()
    links = [symlink(f"usr/bin/{name}", "busybox") for name in applets if name != "busybox"]
    links += [symlink("bin", "usr/bin"), symlink("lib", "usr/lib"), symlink("lib64", debian.LIBRARY_DIR)]
    with tarfile.open(path, "w", dereference=True) as archive:
        for name in (
            "usr/bin/busybox",
            *programs,
            *other_paths,
            *sorted(str(each.relative_to(tree)) for each in libraries),
        ):
            archive.add(tree / name, name)
        for header, content in (*links, folder("tmp", mode=0o1777), *members):
            archive.addfile(header, io.BytesIO(content))
