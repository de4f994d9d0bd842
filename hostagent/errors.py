"""The one error that a node reports to the control plane."""

from aenv_common.protocol.messages import Cause
from aenv_common.store.errors import Damaged, DiskFull, StoreUnavailable, is_out_of_space
from hostagent.host.commands import CommandTimedOut


class Refused(Exception):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def as_refusal(error: Exception) -> Refused:
    """Gives any exception a cause and a message for the control plane."""
    if isinstance(error, Refused):
        return error
    if isinstance(error, Damaged):
        return Refused(Cause.DAMAGED, f"The stored state is damaged: {error}")
    if isinstance(error, StoreUnavailable):
        return Refused(Cause.STORE_UNAVAILABLE, str(error))
    if isinstance(error, CommandTimedOut):
        return Refused(Cause.NODE_FULL, str(error))
    if _is_full_disk(error):
        return Refused(Cause.DISK_FULL, "The node's disk is full. Delete snapshots or paused sandboxes, or add space.")
    return Refused(Cause.FAILED, str(error) or type(error).__name__)


def _is_full_disk(error: Exception) -> bool:
    """runsc, Firecracker and the host's tools report a full disk only as text."""
    return isinstance(error, DiskFull) or is_out_of_space(error) or "no space left on device" in str(error).lower()
