"""A sandbox's states, the legal moves between them, and the reasons for a move."""

from django.db.models import TextChoices


class State(TextChoices):
    STARTING = "starting"
    RUNNING = "running"
    # A snapshot or a fork is being taken.
    CAPTURING = "capturing"
    # Its network policy is being replaced.
    CONFIGURING = "configuring"
    ROLLING_BACK = "rolling_back"
    # On its way to another node, from a drained one or from a checkpoint.
    MOVING = "moving"
    PAUSING = "pausing"
    PAUSED = "paused"
    RESUMING = "resuming"
    KILLING = "killing"
    ENDED = "ended"


NEXT_STATES: dict[str, set[State]] = {
    State.STARTING: {State.RUNNING, State.KILLING, State.ENDED},
    State.RUNNING: {State.CAPTURING, State.CONFIGURING, State.ROLLING_BACK, State.MOVING, State.PAUSING, State.KILLING},
    State.CAPTURING: {State.RUNNING, State.MOVING, State.KILLING},
    State.CONFIGURING: {State.RUNNING, State.MOVING, State.KILLING},
    State.ROLLING_BACK: {State.RUNNING, State.MOVING, State.KILLING},
    State.MOVING: {State.MOVING, State.RUNNING, State.PAUSED, State.KILLING},
    State.PAUSING: {State.PAUSED, State.RUNNING, State.MOVING, State.KILLING},
    State.PAUSED: {State.PAUSED, State.RESUMING, State.KILLING},
    State.RESUMING: {State.RUNNING, State.PAUSED, State.KILLING},
    State.KILLING: {State.ENDED},
    State.ENDED: set(),
}

# No operation is under way. Every other state is held under a lease.
AT_REST = (State.RUNNING, State.PAUSED, State.ENDED)
# Its processes run, and answer requests.
AWAKE = (State.RUNNING, State.CAPTURING, State.CONFIGURING)
# What the API, which knows only two states, calls running and paused.
SHOWN_RUNNING = (*AWAKE, State.ROLLING_BACK, State.MOVING)
SHOWN_PAUSED = (State.PAUSING, State.PAUSED, State.RESUMING)
GONE = (State.KILLING, State.ENDED)
# Its node may be running it.
ON_A_NODE = tuple(state for state in State if state not in (State.PAUSED, State.ENDED))


class Reason(TextChoices):
    REQUESTED = "requested"
    FORK = "fork"
    SNAPSHOT = "snapshot"
    ROLLBACK = "rollback"
    NETWORK_UPDATE = "network_update"
    TRAFFIC = "traffic"
    EXPIRED = "expired"
    RETENTION_OVER = "retention_over"
    SERVER_STOP = "server_stop"
    SERVER_START = "server_start"
    CHECKPOINT = "checkpoint"
    DRAIN = "drain"
    # The sandbox was paused because no node had room for its move, or resumed once one had.
    DISPLACED = "displaced"
    NODE_LOST = "node_lost"
    # The process that began an operation died, and the reconciler settled it.
    RECOVERED = "recovered"
    OUT_OF_MEMORY = "out_of_memory"
    CRASHED = "crashed"
    # Its node ran short of memory, disk or tasks, and stopped it to save the others.
    EVICTED = "evicted"
    # Whoever asked for it hung up before learning its ID.
    ABANDONED = "abandoned"
    START_FAILED = "start_failed"
    # Any other operation failed, and left the sandbox as it was.
    OPERATION_FAILED = "operation_failed"


FAILURES = (
    Reason.OUT_OF_MEMORY,
    Reason.CRASHED,
    Reason.EVICTED,
    Reason.NODE_LOST,
    Reason.START_FAILED,
    Reason.OPERATION_FAILED,
)
