"""The releases of gVisor whose kernel the node asks for a checkpoint directly, as `runsc --version` names them."""

# Debian's build and the makers' of one release. Only such a call can keep event loops from going deaf.
KNOWN_VERSIONS = ("runsc version 0.0~20240729.0", "runsc version release-20240729.0")
