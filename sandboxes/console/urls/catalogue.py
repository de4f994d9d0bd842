from sandboxes.console.urls.names import path
from sandboxes.console.views import snapshots, templates

routes = [
    path("templates", templates.templates, name="templates"),
    path("new-template", templates.create, name="create_template"),
    path("templates/<name:template_id>", templates.template, name="template"),
    path("templates/<name:template_id>/delete", templates.delete, name="delete_template"),
    path("templates/<name:template_id>/builds/<name:build_id>", templates.build, name="build"),
    path("templates/<name:template_id>/builds/<name:build_id>/cancel", templates.cancel, name="cancel_build"),
    path("templates/<name:template_id>/builds/<name:build_id>/again", templates.rebuild, name="rebuild"),
    path("templates/<name:template_id>/builds/<name:build_id>/tag", templates.tag, name="tag_build"),
    path("builds", templates.all_builds, name="builds"),
    path("cancel-builds", templates.cancel_all, name="cancel_builds"),
    path("snapshots", snapshots.listed, name="snapshots"),
    path("snapshots/<name:snapshot_id>", snapshots.snapshot, name="snapshot"),
    path("snapshots/<name:snapshot_id>/delete", snapshots.delete, name="delete_snapshot"),
]
