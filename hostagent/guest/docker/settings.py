"""What the template says about Docker: in daemon.json, and in its start command."""

import json
import os
import re

from ..processes.spawn import which
from ..rootfs.accounts import read_text
from ..serving.fields import Message

CONFIG_FILE = "/etc/docker/daemon.json"
# dockerd takes this for the socket that it inherits.
INHERITED_SOCKET = "fd://"
_USUAL_HOSTS = (INHERITED_SOCKET, "unix://", "unix:///run/docker.sock", "unix:///var/run/docker.sock")
_STARTS_DOCKERD = re.compile(r"\bdockerd\b(?!\.(?:log|pid))|(?:\bservice[ \t]+|/init\.d/)docker[ \t]+(?:re)?start\b")
_COMMENT = re.compile(r"(?:^|[ \t])#.*", re.MULTILINE)
_WORD = re.compile(r"[\w./+@-]+")
_MAX_WORDS = 100
_MAX_SCRIPT_BYTES = 64 << 10


def read_config() -> Message:
    """Empty if it is not a JSON object, which dockerd will then complain of."""
    try:
        config = json.loads(read_text(CONFIG_FILE).removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def path_in(config: Message, key: str, default: str) -> str:
    value = config.get(key)
    return value if isinstance(value, str) and value.startswith("/") and value.isprintable() else default


def with_inherited_socket(config: Message) -> Message:
    """dockerd refuses hosts on its command line if the file has some too."""
    hosts = config["hosts"] if isinstance(config["hosts"], list) else []
    return {**config, "hosts": [INHERITED_SOCKET, *(host for host in hosts if host not in _USUAL_HOSTS)]}


def starts_dockerd(command: str, directory: str, search_path: str) -> bool:
    """Whether the command does so itself, or a text file that it names."""
    words = list(dict.fromkeys(_WORD.findall(command)))[:_MAX_WORDS]
    paths = {os.path.join(directory, path) for word in words for path in (word, which(word, search_path)) if path}
    texts = (command, *(read_text(path, _MAX_SCRIPT_BYTES) for path in paths))
    return any("\0" not in text and _STARTS_DOCKERD.search(_COMMENT.sub("", text)) for text in texts)
