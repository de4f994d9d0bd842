# ruff: noqa: F401
from sandboxes.models.accounts import AuditEntry, Invitation, Membership, Role
from sandboxes.models.bulk_jobs import BulkJob
from sandboxes.models.chores import Chore
from sandboxes.models.gauges import Gauge, MemoryKill
from sandboxes.models.nodes import ClusterAddress, Node, Shortage
from sandboxes.models.runs import Rollout, Run
from sandboxes.models.sandboxes import Event, Label, Sandbox
from sandboxes.models.snapshots import Kind, Snapshot, Status
from sandboxes.models.teams import ApiKey, Team
from sandboxes.models.usage import Span
