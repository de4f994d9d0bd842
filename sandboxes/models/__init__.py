from sandboxes.models.nodes import Node
from sandboxes.models.sandboxes import Event, Label, Sandbox
from sandboxes.models.snapshots import Kind, Snapshot, Status
from sandboxes.models.teams import ApiKey, Team

__all__ = ["ApiKey", "Event", "Kind", "Label", "Node", "Sandbox", "Snapshot", "Status", "Team"]
