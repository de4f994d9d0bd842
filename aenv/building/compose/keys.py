"""What to do about the keys that are refused."""

from collections.abc import Sequence
from difflib import get_close_matches

_REMEDIES = {
    "include extends": "Join the files with `docker compose config`, or share keys with a YAML anchor",
    "secrets configs": "Mount the file with `volumes`, as in ./password.txt:/run/secrets/password:ro",
    "deploy cpus cpu_count cpu_shares cpuset mem_limit mem_reservation memswap_limit pids_limit": (
        "Remove it: services share the sandbox's size, which --cpu and --memory set"
    ),
    "scale": "Write each copy as a service, on a port of its own",
    "profiles": "Remove it to run the service, or remove the service",
    "links": "Remove it: services reach each other by name. `depends_on` orders them",
    "network_mode ipam ipv4_address ipv6_address mac_address": (
        "Remove it: services are on one network, and reach each other by name"
    ),
    "privileged cap_add devices security_opt sysctls pid ipc runtime gpus": (
        "Remove it: no service may reach the others or the kernel's settings"
    ),
    "volumes_from": "Name the volume in both services",
    "tmpfs": "Give the path as an anonymous volume, under `volumes`",
    "tty stdin_open": "Remove it. To keep a shell's service running, give it `command: sleep infinity`",
    "stop_signal stop_grace_period": "Remove it: a sandbox is killed as a whole",
    "labels annotations": "Remove it, or start its name with x-",
    "logging": "Remove it: `aenv logs --service` shows a service's output",
    "external": "Remove it: a stack has only what its own file makes",
    "internal": "Remove it, and create the sandbox without the internet",
}
REMEDIES = {key: remedy for keys, remedy in _REMEDIES.items() for key in keys.split()}


def why_refused(key: str, parent: str, supported: Sequence[str]) -> str:
    similar = get_close_matches(key[:100], supported, 1, 0.8)
    remedy = REMEDIES.get(key) or (f"Did you mean {similar[0]}? Otherwise remove it" if similar else "Remove it")
    return f"{key[:100]} is not supported in {parent}. {remedy}"
