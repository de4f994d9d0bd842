from django.urls import path, re_path

from sandboxes.api import (
    benchmark_views,
    node_views,
    operation_views,
    operator_views,
    overview_views,
    sandbox_views,
    service_views,
    snapshot_views,
)

unsupported = service_views.Unsupported.as_view()

urlpatterns = [
    path("v2/sandboxes", sandbox_views.Sandboxes.as_view()),
    path("v2/sandboxes/<str:sandboxID>/connect", operation_views.Connect.as_view()),
    path("v2/sandboxes/<str:sandboxID>/logs", sandbox_views.Logs.as_view()),
    path("sandboxes", sandbox_views.SandboxesV1.as_view()),
    path("sandboxes/metrics", sandbox_views.LatestMetrics.as_view()),
    path("sandboxes/<str:sandboxID>", sandbox_views.OneSandbox.as_view()),
    path("sandboxes/<str:sandboxID>/connect", operation_views.ConnectV1.as_view()),
    path("sandboxes/<str:sandboxID>/fork", operation_views.Fork.as_view()),
    path("sandboxes/<str:sandboxID>/logs", sandbox_views.LogsV1.as_view()),
    path("sandboxes/<str:sandboxID>/metrics", sandbox_views.Metrics.as_view()),
    path("sandboxes/<str:sandboxID>/network", operation_views.NetworkPolicy.as_view()),
    path("sandboxes/<str:sandboxID>/pause", operation_views.Pause.as_view()),
    path("sandboxes/<str:sandboxID>/paused-retention", operation_views.PausedRetention.as_view()),
    path("sandboxes/<str:sandboxID>/refreshes", operation_views.Refresh.as_view()),
    path("sandboxes/<str:sandboxID>/resume", operation_views.Resume.as_view()),
    path("sandboxes/<str:sandboxID>/rollback", operation_views.Rollback.as_view()),
    path("sandboxes/<str:sandboxID>/snapshots", snapshot_views.TakeSnapshot.as_view()),
    path("sandboxes/<str:sandboxID>/timeout", operation_views.Timeout.as_view()),
    path("snapshots", snapshot_views.Snapshots.as_view()),
    path("snapshots/<str:snapshotID>", snapshot_views.OneSnapshot.as_view()),
    path("sandbox-ids", overview_views.SandboxIds.as_view()),
    path("gauges", overview_views.Gauges.as_view()),
    path("lineage/<str:memberID>", overview_views.FamilyTree.as_view()),
    path("nodes", operator_views.Nodes.as_view()),
    path("api-keys", operator_views.Keys.as_view()),
    path("api-keys/<str:keyID>", operator_views.OneKey.as_view()),
    path("benchmarks/floor", benchmark_views.Floor.as_view()),
    path("health", service_views.Health.as_view()),
    path("internal/nodes/enrol", node_views.Enrol.as_view()),
    path("internal/nodes/heartbeat", node_views.Heartbeat.as_view()),
    re_path(
        r"^volume(?:s|content)(?:/|$)",
        unsupported,
        {"feature": "volumes", "remedy": "Put the files in a template, or upload them."},
    ),
    re_path(r"^secrets(?:/|$)", unsupported, {"feature": "secrets", "remedy": "Pass them in envVars."}),
]
