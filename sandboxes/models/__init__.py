from sandboxes.models.accounts import AuditEntry, Invitation, Membership, Role
from sandboxes.models.bulk_jobs import BulkJob
from sandboxes.models.gauges import Gauge
from sandboxes.models.nodes import Node
from sandboxes.models.sandboxes import Event, Label, Sandbox
from sandboxes.models.snapshots import Kind, Snapshot, Status
from sandboxes.models.teams import ApiKey, Team
from sandboxes.models.usage import Span

__all__ = [
    "ApiKey",
    "AuditEntry",
    "BulkJob",
    "Event",
    "Gauge",
    "Invitation",
    "Kind",
    "Label",
    "Membership",
    "Node",
    "Role",
    "Sandbox",
    "Snapshot",
    "Span",
    "Status",
    "Team",
]
