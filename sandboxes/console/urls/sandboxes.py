from django.urls import URLPattern, URLResolver, include

from sandboxes.console.urls.names import path
from sandboxes.console.views import snapshots
from sandboxes.console.views.sandboxes import actions, fleet, jobs, services, tabs, transfers

one_sandbox = [
    path("terminal", tabs.terminal, name="terminal"),
    path("files", tabs.browse, name="files"),
    path("services", services.services, name="services"),
    path("services/stop", services.stop, name="stop_service"),
    path("services/restart", services.restart, name="restart_service"),
    path("logs", tabs.logs, name="logs"),
    path("metrics", tabs.metrics, name="metrics"),
    path("header", tabs.header, name="header"),
    path("preview", tabs.preview, name="preview"),
    path("download", transfers.download, name="download"),
    path("upload", transfers.upload, name="upload"),
    path("pause", actions.pause, name="pause"),
    path("resume", actions.resume, name="resume"),
    path("fork", actions.fork, name="fork"),
    path("fork-and-open", actions.fork_and_open, name="fork_and_open"),
    path("snapshot", snapshots.take, name="take_snapshot"),
    path("extend", actions.extend, name="extend"),
    path("kill", actions.kill, name="kill"),
]

routes: list[URLPattern | URLResolver] = [
    path("sandboxes", fleet.sandboxes, name="sandboxes"),
    path("export", fleet.export, name="export"),
    path("new-sandbox", actions.launch, name="launch"),
    path("new-sandbox/suggestions", actions.suggestions, name="suggestions"),
    path("sandboxes/<name:sandbox_id>", tabs.summary, name="sandbox"),
    path("sandboxes/<name:sandbox_id>/", include(one_sandbox)),
    path("jobs", jobs.draft, name="draft_job"),
    path("jobs/<name:job_id>", jobs.job, name="job"),
    path("jobs/<name:job_id>/confirm", jobs.confirm, name="confirm_job"),
    path("jobs/<name:job_id>/cancel", jobs.cancel, name="cancel_job"),
]
