"""What each kind of step does to a stage."""

import codecs
import posixpath
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from msgspec.structs import replace

from aenv_common.erofs.nodes import Node
from aenv_common.protocol.messages import Stack
from templates_app import cache
from templates_app.backend import Guest, backend
from templates_app.builder import copying, variables
from templates_app.builder.imaging import tars
from templates_app.builder.imaging.tree import Budget, walk
from templates_app.builder.workshop import Workshop
from templates_app.errors import BuildError, CommandFailed
from templates_app.jobs import MAX_LINE_LENGTH, Job
from templates_app.recipes import Stage, Step

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
STAGED_TAR = "/.aenv-copy.tar"
TAIL_LINES = 10

# The marker tells us that the command is over, even if it left a process behind that holds its output open.
RUN = '(aenv_step=$1; set --; eval "$aenv_step") 2>&1; printf "\\n%s %d\\n" "$2" $?'
DESCRIBE_USER = 'printf "%s\\n" "$($box id -u)" "$($box id -g)" "$USER" "$HOME"'
MAKE_DIRECTORY = """
make() {
    [ -d "$1" ] && return
    make "$($box dirname "$1")" "$2"
    $box mkdir -m 755 "$1"
    $box chown "$2" "$1"
}
make "$1" "$2"
"""
UNPACK = f'$box tar -x --numeric-owner -f {STAGED_TAR} -C "$1"; $box rm {STAGED_TAR}'
ADD_USER = """
id=1000
while $box cut -d: -f3 /etc/passwd /etc/group | $box grep -qx $id; do id=$((id + 1)); done
gid=$($box awk -F: -v name="$1" '$1 == name { print $3; exit }' /etc/group)
[ -n "$gid" ] || echo "$1:x:$id:" >>/etc/group
echo "$1:x:$id:${gid:-$id}::/home/$1:/bin/bash" >>/etc/passwd
[ ! -f /etc/shadow ] || echo "$1:*:::::::" >>/etc/shadow
$box mkdir -p "/home/$1"
$box chown "$id:${gid:-$id}" "/home/$1"
"""
ACCOUNT_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")


class Account(NamedTuple):
    uid: int
    gid: int
    name: str
    home: str


class Steps:
    """For one step. `guest` starts the sandbox on first use, so a step that needs none starts none."""

    def __init__(self, job: Job, workshop: Workshop, guest: Callable[[], Guest]) -> None:
        self._job, self._workshop, self._guest = job, workshop, guest
        self._wrote = False

    def apply(self, step: Step, stage: Stage, from_root: Stack | None) -> tuple[Stage, bool]:
        """Returns the stage after the step, and whether files may have changed. `COPY --from` reads `from_root`."""
        if step.type == "RUN":
            self._run(stage, *step.args)
        elif from_root is not None:
            self._copy_from(stage, from_root, *(self._expand(stage, arg) for arg in step.args))
        elif step.type == "COPY":
            self._copy(stage, step.files_hash or "", *(self._expand(stage, arg) for arg in step.args))
        elif step.type == "ENV":
            stage = self._set_variables(stage, step.args)
        elif step.type == "USER":
            stage = self._set_user(stage, self._expand(stage, step.args[0]))
        else:
            stage = self._set_workdir(stage, self._expand(stage, step.args[0]))
        return stage, self._wrote

    def _run(self, stage: Stage, command: str, user: str = "") -> None:
        self._wrote = True
        marker = secrets.token_hex(16)
        argv = ["/bin/bash", "-l", "-c", RUN, "bash", command, marker]
        failure = f"failed to run command '{command[:500]}'"
        tail: list[str] = []
        try:
            with closing(self._guest().run(argv, user=user or stage.user, cwd=stage.workdir, env=stage.env)) as output:
                for lines in _lines_until(marker, output):
                    if isinstance(lines, int):
                        if lines:
                            raise BuildError("\n".join([f"{failure}: exit status {lines}", *tail]))
                        return
                    self._job.log_output(lines)
                    tail = [line[:200] for line in (tail + lines)[-TAIL_LINES:]]
        except CommandFailed as error:
            raise BuildError(f"{failure}: command failed: {error}") from error

    def _copy(self, stage: Stage, files_hash: str, source: str, target: str, owner: str = "", mode: str = "") -> None:
        upload = cache.use_upload(self._job.build.template, files_hash)
        with self._workshop.reading_upload(upload, Budget()) as context:
            self._place(stage, *copying.find_in_upload(context.root, source), target, owner or stage.user, mode)

    def _copy_from(self, stage: Stage, root: Stack, source: str, target: str, owner: str = "", mode: str = "") -> None:
        self._place(stage, *copying.find_in_template(self._workshop.read_image(root), source), target, owner, mode)

    def _place(self, stage: Stage, name: str, node: Node, target: str, owner: str, mode: str) -> None:
        """With neither an owner nor a mode, the files keep their own."""
        self._wrote = True
        if mode and not re.fullmatch("0?[0-7]{1,4}", mode):
            raise BuildError(f"The mode {mode[:40]!r} is not an octal number such as 0755.")
        destination = self._absolute(stage, target)
        into = posixpath.basename(target) in ("", ".", "..") or self._is_directory(destination)
        directory, folder = copying.place(name, node, destination, is_dir=into)
        # As in Docker, a bare number is the group too.
        uid, gid, _, _ = self._account(f"{owner}:{owner}" if owner.isdecimal() else owner or "root")
        guest = self._guest()
        guest.script(MAKE_DIRECTORY, directory, f"{uid}:{gid}")
        entries = copying.owned_entries(folder, uid, gid, int(mode, 8) if mode else None)
        if not (owner or mode):
            entries = (entry for entry in walk(folder) if entry.path)
        guest.write_file(STAGED_TAR, tars.write_entries(entries))
        guest.script(UNPACK, directory)

    def _set_variables(self, stage: Stage, args: tuple[str, ...]) -> Stage:
        env = stage.env | {name: self._expand(stage, value) for name, value in zip(args[::2], args[1::2], strict=True)}
        limit_bytes = backend().max_env_bytes
        if variables.size_bytes(env) > limit_bytes:
            raise BuildError(f"The variables together are past the limit of {limit_bytes >> 10} KiB.")
        return replace(stage, env=env)

    def _set_user(self, stage: Stage, user: str) -> Stage:
        """As on E2B, a user that does not exist is made."""
        if not user:
            raise BuildError("The user's name is empty.")
        if user not in ("root", "user"):
            try:
                self._account(user)
            except CommandFailed:
                if not ACCOUNT_NAME.fullmatch(user):
                    raise
                self._wrote = True
                self._guest().script(ADD_USER, user)
        return replace(stage, user=user)

    def _set_workdir(self, stage: Stage, path: str) -> Stage:
        workdir = self._absolute(stage, path)
        if workdir != "/" and not self._is_directory(workdir):
            self._wrote = True
            uid, gid, _, _ = self._account(stage.user)
            self._guest().script(MAKE_DIRECTORY, workdir, f"{uid}:{gid}")
        return replace(stage, workdir=workdir)

    def _is_directory(self, path: str) -> bool:
        return bool(self._guest().script('if [ -d "$1" ]; then echo yes; fi', path))

    def _account(self, user: str) -> Account:
        found = re.fullmatch(
            r"([0-9]{1,10})\n([0-9]{1,10})\n(.*)\n(.*)\n", self._guest().script(DESCRIBE_USER, user=user)
        )
        if found is None:
            raise BuildError(f"The sandbox could not describe the user {user[:100]!r}.")
        return Account(int(found[1]), int(found[2]), found[3], found[4])

    def _absolute(self, stage: Stage, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = self._account(stage.user).home + path[1:]
        elif not path.startswith("/"):
            path = posixpath.join(stage.workdir or self._account(stage.user).home, path)
        return "/" + posixpath.normpath(path).lstrip("/")

    def _expand(self, stage: Stage, text: str) -> str:
        def lookup(name: str) -> str | None:
            if name in stage.env:
                return stage.env[name]
            if name == "HOME":
                return self._account(stage.user).home
            if name in ("USER", "LOGNAME"):
                return self._account(stage.user).name
            return DEFAULT_PATH if name == "PATH" else None

        return variables.expand(text, lookup)


def _lines_until(marker: str, output: Iterator[bytes | int]) -> Iterator[list[str] | int]:
    """Batches of lines, and last the exit code."""
    decoder, unfinished = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for item in output:
        if isinstance(item, int):
            yield [unfinished] if unfinished else []
            yield item
            return
        text = unfinished + decoder.decode(item)
        end = re.search(rf"^{marker} ([0-9]{{1,3}})\n", text, re.MULTILINE)
        *lines, unfinished = text[: end.start() if end else None].split("\n")
        if len(unfinished) > MAX_LINE_LENGTH:
            lines, unfinished = [*lines, unfinished], ""
        # Of a progress bar that redraws itself, keep what a terminal would be left showing.
        yield [line.rstrip().rpartition("\r")[2] for line in lines if line.strip()]
        if end:
            yield int(end[1])
            return
