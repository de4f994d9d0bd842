"""The console's routes. `aenv_site.web.console` sends requests here, apart from the API's."""

from django.urls import include

from sandboxes.console import admin
from sandboxes.console.urls import catalogue, cluster, cost, runs, sandboxes, team
from sandboxes.console.urls.names import path
from sandboxes.console.views import entry

in_team = [*cluster.routes, *runs.routes, *sandboxes.routes, *catalogue.routes, *cost.routes, *team.routes]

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
