from django.urls import include, path

urlpatterns = [
    path("", include("sandboxes.api.urls")),
    path("", include("sandboxes.usage.api.urls")),
    path("", include("sandboxes.runs.api.urls")),
    path("", include("templates_app.api.urls")),
]

handler400 = "aenv_site.web.errors.bad_request"
handler404 = "aenv_site.web.errors.not_found"
handler500 = "aenv_site.web.errors.server_error"
