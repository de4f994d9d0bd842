from django.urls import path

from templates_app.api import browsing, building, images

urlpatterns = [
    path("builds", building.BuildStatesView.as_view()),
    path("builds/cancel", building.CancelView.as_view()),
    path("builds/hurry", building.HurryView.as_view()),
    path("template-names", browsing.TemplateNamesView.as_view()),
    path("images", images.ImagesView.as_view()),
    path("templates", browsing.TemplatesView.as_view()),
    path("templates/tags", browsing.TagsView.as_view()),
    path("templates/aliases/<path:reference>", browsing.AliasView.as_view()),
    path("templates/<str:template_id>/builds", browsing.BuildsView.as_view()),
    path("templates/<str:template_id>/builds/<str:build_id>/status", building.BuildStatusView.as_view()),
    path("templates/<str:template_id>/files/<str:files_hash>", building.UploadLinkView.as_view()),
    path("templates/<str:template_id>/tags", browsing.TemplateTagsView.as_view()),
    # A snapshot's name can hold a slash, and Django matches the decoded path.
    path("templates/<path:template_id>", browsing.TemplateView.as_view()),
    path("v2/templates", browsing.PagedTemplatesView.as_view()),
    path("v2/templates/<str:template_id>", browsing.TemplateDetailView.as_view()),
    path("v2/templates/<str:template_id>/builds/<str:build_id>", building.StartBuildView.as_view()),
    path("v3/templates", building.RequestBuildView.as_view()),
]
