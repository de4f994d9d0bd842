from django.urls import URLPattern, URLResolver, include

from sandboxes.console.urls.names import path
from sandboxes.console.views.runs import rollouts, summaries

one_run = [
    path("export", summaries.export, name="export_run"),
    path("delete", summaries.delete, name="delete_run"),
    path("groups/<name:group_id>", rollouts.group, name="group"),
    path("rollouts", rollouts.listed, name="rollouts"),
    path("rollouts/<name:rollout_id>", rollouts.rollout, name="rollout"),
    path("rollouts/<name:rollout_id>/open-a-copy", rollouts.open_copy, name="open_copy"),
]

routes: list[URLPattern | URLResolver] = [
    path("runs", summaries.listed, name="runs"),
    path("runs/<name:run_id>", summaries.run, name="run"),
    path("runs/<name:run_id>/", include(one_run)),
]
