"""Named and anonymous volumes, and bind mounts, whose files are copied into the template."""

import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import Path

from aenv.building.compose.document import Value, declared
from aenv.building.compose.folder import Folder, real
from aenv.client.api import Json
from aenv.transfer import archives

NAME = r"\w[\w.-]{0,62}"
MAX_VOLUMES = 100
# Each service gets these from its sandbox.
RESERVED_TARGETS = re.compile(r"/|/dev|/(\.aenv|proc|sys)(/.*)?", re.DOTALL)
# SELinux's labels and macOS's caching, which Docker too passes over on any other host.
HOST_MODES = ("z", "Z", "cached", "delegated", "consistent")


class Volumes:
    def __init__(
        self, section: Value | None, implied: Collection[str], folder: Folder, remark: Callable[[str], None]
    ) -> None:
        self._folder, self._remark = folder, remark
        self._bound: set[Path] = set()
        # By key. Two keys with one `name` are one volume.
        self._names = {name: name for name in implied}
        first_keys: dict[str, str] = {}
        for key, volume in (section.entries() if section else {}).items():
            volume.holding(key, "a volume's name").matching(NAME, "up to 63 letters, digits, dots and dashes")
            fields = volume.fields("driver", "name")
            if "driver" in fields:
                fields["driver"].choice("local")
            self._names[key] = first_keys.setdefault(fields["name"].text(), key) if "name" in fields else key

    def of_service(self, section: Value) -> list[Json]:
        by_target: dict[str, Json] = {}
        if len(section.items()) > MAX_VOLUMES:
            raise section.error(f"a service may have {MAX_VOLUMES} volumes. Mount a folder that holds several")
        for each in section.items():
            mount = self._long(each) if each.is_mapping else self._short(each)
            target = "/" + posixpath.normpath(mount["target"]).lstrip("/")
            if not mount["target"].startswith("/"):
                raise each.error(f"a volume's target must be an absolute path, not {mount['target'][:100]!r}")
            if RESERVED_TARGETS.fullmatch(target):
                raise each.error(f"nothing can be mounted at {target[:100]}. Choose another path")
            if target in by_target:
                raise each.error(f"the service already has a volume at {target}. Keep one")
            by_target[target] = mount | {"target": target}
        return list(by_target.values())

    def bound_files(self) -> list[archives.Member] | None:
        """All that is bound, under its path in the context."""
        root, files = self._folder.root, dict[Path, None]()
        for source in sorted(self._bound):
            if source not in files:
                files |= dict.fromkeys(each for each in reversed(source.parents) if each.is_relative_to(root))
                files |= dict.fromkeys(path for path, _ in archives.walk(source, ""))
        names = {path: path.relative_to(root).as_posix() for path in files if path != root}
        present = {path: name for path, name in names.items() if path.is_symlink() or path.exists()}
        members = list(archives.describe(present.items(), self._skipped))
        members += [archives.folder(name) for path, name in names.items() if path not in present]
        return members if self._bound else None

    def _skipped(self, path: Path) -> None:
        self._remark(f"{path} is left out: it is a socket, a device or a pipe.")

    def _short(self, entry: Value) -> Json:
        found = entry.matching("(?:([^:]+):)?([^:]+)(?::([^:]+))?", "[SOURCE:]TARGET[:ro]")
        source, target, modes = found[1], found[2], (found[3] or "rw").split(",")
        for mode in modes:
            entry.holding(mode, "a volume's mode").choice("ro", "rw", *HOST_MODES)
        mount = {"target": target, "readOnly": "ro" in modes}
        if source is None:
            return mount
        return mount | (self._bind(source, entry, create=True) if source[0] in "./~" else self._named(source, entry))

    def _long(self, entry: Value) -> Json:
        fields = entry.fields("type", "source", "target", "read_only", "bind", "volume")
        if "type" not in fields or "target" not in fields:
            raise entry.error("a volume needs `type` and `target`. Add them, or write SOURCE:TARGET")
        mount = {"target": fields["target"].text(), "readOnly": "read_only" in fields and fields["read_only"].flag()}
        source = fields.get("source")
        options = fields["bind"].fields("create_host_path") if "bind" in fields else {}
        if "volume" in fields:
            fields["volume"].fields()
        if fields["type"].choice("volume", "bind") == "volume":
            return mount | (self._named(source.text(), source) if source else {})
        if source is None:
            raise entry.error("a bind mount needs `source`. Name a file or a folder")
        create = "create_host_path" in options and options["create_host_path"].flag()
        return mount | self._bind(source.text(), source, create=create)

    def _named(self, key: str, at: Value) -> Json:
        return {"volume": self._names[declared(key, self._names, "volume", at)]}

    def _bind(self, written: str, at: Value, *, create: bool) -> Json:
        if written.endswith("/docker.sock"):
            raise at.error(f"{written} cannot be mounted: a stack runs without Docker. Remove it")
        path = real(self._folder.find(written, at))
        if not (path.is_file() or path.is_dir()):
            nearest = next(each for each in (path, *path.parents) if each.is_symlink() or each.exists())
            if not create or not nearest.is_dir():
                raise at.error(f"{written} is not a file or a folder. Create it, or correct the path")
            self._remark(f"{at.where}: {written} does not exist, so an empty folder is mounted.")
        self._bound.add(path)
        return {"bind": path.relative_to(self._folder.root).as_posix()}
