"""`aenv join`: provisions this host as a node, and then executes the host agent."""

import logging
import os
import socket
import ssl
from ipaddress import ip_address
from pathlib import Path
from typing import NoReturn
from urllib.parse import SplitResult, urlsplit

from aenv.errors import CommandError
from aenv_common import logs
from aenv_site.launcher import preflight, programs, settings
from aenv_site.launcher.commands import explained
from aenv_site.launcher.folder import DataFolder
from hostagent import config as node_config

logger = logging.getLogger("aenv.join")


@explained()
def join(
    *,
    url: str,
    token: str | None,
    name: str | None,
    data_dir: Path,
    listen: str,
    advertise: str | None,
    ca_file: Path | None,
    allow_http: bool,
    runtime: str,
    emulate: bool,
    drain_on_stop: bool,
    again: bool,
) -> NoReturn:
    preflight.check_privilege("join")
    control = _check_url(url, allow_http)
    secure = control.scheme == "https"
    if emulate:
        _check_emulable(control, {"--advertise": advertise, "--drain-on-stop": drain_on_stop, "--again": again})
        settings.allow_for_emulation()
    if again and not token:
        raise CommandError("--again needs --token.")
    env = settings.inherited_by_node()
    if ca_file:
        env["SSL_CERT_FILE"] = str(_check_authority(ca_file, secure))
    folder = DataFolder(data_dir.resolve())
    env |= {
        "AENV_NODE_DIR": str(folder.node),
        "AENV_CONTROL_URL": control.geturl(),
        "AENV_JOIN_TOKEN": (token or "").strip(),
        "AENV_NODE_NAME": name or socket.gethostname(),
        "AENV_NODE_TLS": str(secure),
        "AENV_DRAIN_ON_STOP": str(drain_on_stop),
        **_addresses(control, listen, advertise, emulate),
    }
    logs.set_up(settings.log_format())
    env["AENV_RUNTIME"] = chosen = preflight.choose_runtime(runtime, emulate, logger.info)
    # Refuses a bad setting before the downloads.
    node_config.load(env | {"AENV_PARTS_DIR": "/"})
    env["AENV_PARTS_DIR"] = str(preflight.provision_node(chosen, emulate, folder.node, logger.info))
    if again:
        (folder.node / node_config.CREDENTIALS_NAME).unlink(missing_ok=True)
    argv = list(programs.node(env, emulate).argv)
    os.execve(argv[0], argv, env)


def _check_url(url: str, allow_http: bool) -> SplitResult:
    try:
        control = urlsplit(url.strip().rstrip("/"))
        usable = control.scheme in ("http", "https") and control.hostname and control.port != 0
    except ValueError:
        usable = False
    if not usable or control.query or control.fragment or control.username:
        raise CommandError(f"{url!r} is not the control plane's URL. Give it like https://api.sandboxes.example.org.")
    if control.scheme == "http" and not allow_http and not _is_loopback(control.hostname or ""):
        raise CommandError(
            "Over http, tokens and sandboxes' traffic would cross the network in the clear. "
            "Use the https URL, or add --allow-http on a network that you trust."
        )
    return control


def _check_emulable(control: SplitResult, flags: dict[str, object]) -> None:
    if control.scheme != "http" or not _is_loopback(control.hostname or ""):
        raise CommandError("An emulated node can join only a control plane on this machine, by http on loopback.")
    if given := [flag for flag, value in flags.items() if value]:
        raise CommandError(f"{given[0]} does not work with --emulate. Leave one of them out.")


def _check_authority(ca_file: Path, secure: bool) -> Path:
    if not secure:
        raise CommandError("--ca-file has no use with an http URL. Use the https URL.")
    try:
        ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise CommandError(f"--ca-file {ca_file} is not a readable file of PEM certificates: {error}") from error
    return ca_file.absolute()


def _addresses(control: SplitResult, listen: str, advertise: str | None, emulate: bool) -> dict[str, str]:
    """Where the agent listens, and where the control plane finds it."""
    address, _, port = listen.rpartition(":")
    if not (address and port.isdecimal() and int(port) < 65536):
        raise CommandError(f"--listen takes HOST:PORT, such as 0.0.0.0:8001, not {listen!r}.")
    everywhere = address == "0.0.0.0"
    if emulate:
        return {"AENV_NODE_LISTEN": f"{'127.0.0.1' if everywhere else address}:{port}"}
    if not (advertise or everywhere) or (settings.has_node_url() and not advertise):
        return {"AENV_NODE_LISTEN": listen}
    if not int(port):
        raise CommandError("With port 0, give --listen an address of this host, and leave --advertise out.")
    if advertise and not all(label.replace("-", "").isalnum() for label in advertise.split(".")):
        raise CommandError(f"--advertise takes a host name or an IPv4 address, without a port, not {advertise!r}.")
    return {
        "AENV_NODE_LISTEN": listen,
        "AENV_NODE_URL": f"{control.scheme}://{advertise or _own_address(control)}:{port}",
    }


def _own_address(control: SplitResult) -> str:
    """This host's address on the way to the control plane. Connecting a UDP socket sends nothing."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((control.hostname, control.port or 443))
            return probe.getsockname()[0]
    except OSError as error:
        raise CommandError(f"There is no route to {control.hostname}: {error}. Check the URL.") from error


def _is_loopback(hostname: str) -> bool:
    try:
        return ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost"
