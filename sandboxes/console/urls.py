"""The console's routes. `aenv_site.web.console` sends requests here, apart from the API's."""

from django.urls import URLPattern, URLResolver, include, path, register_converter
from django.urls.converters import StringConverter

from sandboxes.console import admin
from sandboxes.console.views import activity, cost, entry, nodes, overview, prices, snapshots, team, templates
from sandboxes.console.views.sandboxes import actions, fleet, jobs, tabs, transfers


class Name(StringConverter):
    """An ID, a name or a token."""

    regex = r"[A-Za-z0-9_.:-]+"


register_converter(Name, "name")

one_sandbox = [
    path("terminal", tabs.terminal, name="terminal"),
    path("files", tabs.browse, name="files"),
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
    path("snapshot", actions.snapshot, name="take_snapshot"),
    path("extend", actions.extend, name="extend"),
    path("kill", actions.kill, name="kill"),
]

in_team: list[URLPattern | URLResolver] = [
    path("", overview.overview, name="overview"),
    path("jump", overview.jump, name="jump"),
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
    path("templates", templates.templates, name="templates"),
    path("new-template", templates.create, name="create_template"),
    path("templates/<name:template_id>", templates.template, name="template"),
    path("templates/<name:template_id>/delete", templates.delete, name="delete_template"),
    path("templates/<name:template_id>/builds/<name:build_id>", templates.build, name="build"),
    path("templates/<name:template_id>/builds/<name:build_id>/cancel", templates.cancel, name="cancel_build"),
    path("cancel-builds", templates.cancel_all, name="cancel_builds"),
    path("snapshots", snapshots.listed, name="snapshots"),
    path("snapshots/<name:snapshot_id>", snapshots.snapshot, name="snapshot"),
    path("snapshots/<name:snapshot_id>/delete", snapshots.delete, name="delete_snapshot"),
    path("nodes", nodes.nodes, name="nodes"),
    path("nodes/<name:node_id>/cache", nodes.cache, name="node_cache"),
    path("nodes/<name:node_id>/drain", nodes.drain, name="drain_node"),
    path("nodes/<name:node_id>/undrain", nodes.undrain, name="undrain_node"),
    path("nodes/<name:node_id>/price", prices.price_node, name="price_node"),
    path("cost", cost.cost, name="cost"),
    path("cost/planner", cost.planner, name="planner"),
    path("cost/prices", prices.listed, name="prices"),
    path("cost/store-price", prices.price_store, name="price_store"),
    path("cost/prices/<name:date>", prices.edit_list, name="edit_prices"),
    path("cost/prices/<name:date>/delete", prices.delete_list, name="delete_prices"),
    path("activity", activity.activity, name="activity"),
    path("activity/transitions", activity.transitions, name="transitions"),
    path("keys", activity.keys, name="keys"),
    path("keys/new", activity.create_key, name="create_key"),
    path("keys/<uuid:key_id>/revoke", activity.revoke_key, name="revoke_key"),
    path("team", team.team, name="team"),
    path("team/quotas", team.set_quotas, name="set_quotas"),
    path("team/invite", team.invite, name="invite"),
    path("team/invitations/<int:invitation_id>/withdraw", team.withdraw, name="withdraw"),
    path("team/members/<int:member_id>/role", team.change_role, name="change_role"),
    path("team/members/<int:member_id>/remove", team.remove, name="remove_member"),
    path("team/members/<int:member_id>/password", team.reset_password, name="reset_password"),
    path("new-team", team.create_team, name="create_team"),
    path("password", entry.change_password, name="change_password"),
]

urlpatterns = [
    path("", entry.home, name="root"),
    path("console", entry.home, name="bare_home"),
    path("console/", entry.home, name="home"),
    path("console/sign-in", entry.sign_in, name="sign_in"),
    path("console/sign-out", entry.sign_out, name="sign_out"),
    path("console/join/<name:token>", entry.join, name="join"),
    path("console/t/<str:team>/", include(in_team)),
    path("console/admin/", admin.site.urls),
]

handler404 = entry.not_found
handler500 = entry.server_error
