"""What init tells the daemon through the environment, and the addresses and paths of every guest."""

import os

ON_GVISOR = os.environ.get("AENV_RUNTIME") == "gvisor"
MAX_PROCESSES = int(os.environ.get("AENV_PIDS_MAX", 0))
# How many times init has restarted the daemon.
DAEMON_RESTARTS = int(os.environ.get("DAEMON_RESTARTS", 0))
# The folders, in init's root, of the saved layers between the image and the disk. The uppermost is first.
SAVED_LAYERS = os.environ.get("AENV_SAVED_LAYERS", "").split(":")[:-1]

GUEST_ADDRESS = "169.254.0.21"
# The default route, the DNS server, and the source of every connection from the host agent.
GATEWAY_ADDRESS = "169.254.0.22"

INTERPRETER_PORT = 49980
TUNNEL_PORT = 49981
CONTROL_PORT = 49982
ENVD_PORT = 49983

BASH = "/.aenv/bin/bash"
BUSYBOX = "/.aenv/bin/busybox"
PYTHON = "/.aenv/bin/aenvd"
RUN_DIR = "/.aenv/run"
KEEPER = (PYTHON, "-I", "-m", "guest", "keeper")
# An image that has this file is a Compose stack.
SERVICES_FILE = "/etc/aenv/services.json"
UPPER_DIR = "/.aenv/disk/upper"
