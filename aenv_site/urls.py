from django.urls import path
from drf_spectacular.views import SpectacularJSONAPIView

urlpatterns = [
    path("openapi.json", SpectacularJSONAPIView.as_view()),
]

handler400 = "aenv_site.errors.bad_request"
handler404 = "aenv_site.errors.not_found"
handler500 = "aenv_site.errors.server_error"
