"""Every route and websocket, as nobody, as each role, and as another team."""

import re

import pytest
from django.http import HttpResponse
from django.test import RequestFactory
from django.urls import URLResolver
from websockets.exceptions import InvalidStatus

from sandboxes.console import urls
from sandboxes.console.guard import Guard
from sandboxes.console.sockets import routes
from tests.api.support import query, row
from tests.console.support import CSRF
from tests.gateway.serving import PORT, routed, serve
from tests.support.records import scored

RANKS = ["viewer", "member", "admin", "operator"]
PUBLIC = {"root", "bare_home", "home", "sign_in", "sign_out", "join"}
NEEDS = {
    "viewer": """overview jump sandboxes export sandbox logs metrics header preview job templates template build
        snapshots snapshot cost planner prices activity transitions team change_password builds services
        runs run rollouts rollout group export_run""",
    "member": """launch terminal files download upload pause resume fork fork_and_open take_snapshot extend kill
        draft_job confirm_job cancel_job create_template cancel_build cancel_builds
        delete_template delete_snapshot suggestions tag_build rebuild stop_service
        restart_service delete_run open_copy""",
    "admin": "keys create_key revoke_key invite withdraw change_role remove_member",
    "operator": """nodes node node_cache drain_node undrain_node price_node price_store edit_prices delete_prices
        set_quotas reset_password create_team""",
}
NEEDED = {name: rank for rank, names in NEEDS.items() for name in names.split()}
POST_ONLY = {"upload", "pause", "resume", "fork_and_open", "draft_job", "cancel_job", "withdraw", "undrain_node"}
POST_ONLY |= {"open_copy"}
# The build that is walked has no steps to repeat.
USUAL_STATUS = {"jump": 303, "rebuild": 409}
# These name something that belongs to one team.
OWNED = re.compile(r"sandbox_id|job_id|template_id|snapshot_id|key_id|invitation_id|member_id|run_id")


def routes_of(patterns, prefix=""):
    for pattern in patterns:
        if not isinstance(pattern, URLResolver):
            yield pattern.name, prefix + str(pattern.pattern)
        elif pattern.namespace != "admin":
            yield from routes_of(pattern.url_patterns, prefix + str(pattern.pattern))


ROUTES = dict(routes_of(urls.urlpatterns))


@pytest.fixture(scope="module")
def sandbox(crew):
    return crew.create()


@pytest.fixture(scope="module")
def address(crew, sandbox, gvisor):
    """Fills a route in with things that the team really has."""
    sandbox.files.write("/tmp/file", "kept")
    build = crew.api.post("/v3/templates", json={"name": "walked"}).json()
    crew.post("admin", "team/invite", note="someone", role="viewer")
    crew.api.post("/runs/walked/rollouts", json={"rollouts": [scored("one", 1, group="all")]}).raise_for_status()

    def newest(table):
        teams = "SELECT id FROM sandboxes_team WHERE name = ?"
        return query(gvisor, f"SELECT id FROM sandboxes_{table} WHERE team_id IN ({teams})", crew.name)[-1]["id"]

    values = {
        "sandbox_id": sandbox.sandbox_id,
        "snapshot_id": sandbox.create_snapshot().snapshot_id.partition(":")[0],
        "template_id": build["templateID"],
        "build_id": build["buildID"],
        "job_id": crew.post("member", "jobs", action="kill").headers["Location"].split("/")[-2],
        "key_id": "-".join(re.fullmatch("(.{8})(.{4})(.{4})(.{4})(.*)", newest("apikey")).groups()),
        "invitation_id": newest("invitation"),
        "member_id": crew.member_ids["viewer"],
        "node_id": query(gvisor, "SELECT id FROM sandboxes_node")[0]["id"],
        "date": "2026-07-26",
        "run_id": "walked",
        "rollout_id": "one",
        "group_id": "all",
    }

    def fill(route, team=crew.name):
        path = re.sub(r"<\w+:(\w+)>", lambda found: str({**values, "team": team}[found[1]]), route)
        return f"/{path}?path=/tmp/file" if route.endswith("download") else f"/{path}"

    return fill


def test_every_route_has_a_stated_rank():
    assert set(ROUTES) == PUBLIC | set(NEEDED)


@pytest.mark.slow
@pytest.mark.parametrize("name", NEEDED)
def test_a_route_is_refused_to_all_below_its_rank(crew, address, sandbox, name):
    path, needed = address(ROUTES[name]), RANKS.index(NEEDED[name])

    def answers(who, path):
        found = [crew.get(who, path), crew.post(who, path, {"file": ("walked", b"")}, action="kill")]
        assert any(answer.status_code != 405 for answer in found)
        return [answer for answer in found if answer.status_code != 405]

    for answer in answers("nobody", path):
        assert (answer.status_code, answer.headers["Location"].partition("?")[0]) == (303, "/console/sign-in")
    assert {answer.status_code for answer in answers("outsider", path)} == {404}
    if OWNED.search(ROUTES[name]):
        for answer in answers("outsider", address(ROUTES[name], f"{crew.name}-other")):
            assert answer.status_code == (403 if NEEDED[name] == "operator" else 404)
    for who in RANKS[:needed]:
        assert {answer.status_code for answer in answers(who, path)} == {403}
    if name not in POST_ONLY:
        assert crew.get(RANKS[needed], path).status_code == USUAL_STATUS.get(name, 200)
    assert crew.state_of(sandbox.sandbox_id) == "running"


@pytest.mark.parametrize("route", [str(pattern.pattern) for pattern in routes.urlpatterns])
def test_a_websocket_checks_login_role_team_and_origin(crew, address, sandbox, route):
    path = address(route)
    allowed = "member" if route.endswith("terminal") else "viewer"
    refused = [
        ("nobody", path, None),
        ("outsider", path, None),
        ("outsider", address(route, f"{crew.name}-other"), None),
        ("admin", path, f"http://{sandbox.get_host(PORT)}"),
        ("admin", path, ""),
        ("admin", "/console/nowhere", None),
        *([("viewer", path, None)] if allowed == "member" else []),
    ]
    for attempt in refused:
        with pytest.raises(InvalidStatus, match="403"), crew.socket(*attempt):
            pass
    with crew.socket(allowed, path) as socket:
        assert socket.response.status_code == 101


def test_an_upload_is_refused_before_any_of_it_is_written(crew, sandbox):
    path, files = f"sandboxes/{sandbox.sandbox_id}/upload?path=/tmp", {"file": ("sent", b"data")}
    assert [crew.post(who, path, files).status_code for who in ("nobody", "viewer", "outsider")] == [303, 403, 404]
    assert crew.ask("member", "POST", path, files=files).status_code == 403
    assert crew.post("member", path, {"file": ("../sent", b"data")}).status_code == 400
    assert not sandbox.files.exists("/tmp/sent") and not sandbox.files.exists("/sent")
    assert crew.post("member", path, files).status_code == 303
    assert sandbox.files.read("/tmp/sent") == "data"


def test_djangos_admin_is_for_operators_and_cannot_bypass_the_lifecycle(crew, sandbox):
    one = f"/console/admin/sandboxes/sandbox/{sandbox.sandbox_id}"
    for model in urls.admin.site._registry:
        listing = f"/console/admin/{model._meta.app_label}/{model._meta.model_name}/"
        assert [crew.get(who, listing).status_code for who in ("nobody", "admin", "operator")] == [302, 302, 200]
    assert crew.get("admin", "/console/admin/login/").status_code == 403
    assert crew.post("operator", f"{one}/change/", state="ended").status_code == 403
    assert crew.post("operator", f"{one}/delete/", post="yes").status_code == 403
    token = row(crew.instance, sandbox.sandbox_id)["envd_token"]
    assert token not in crew.get("operator", f"{one}/change/").raise_for_status().text

    doomed = crew.create().sandbox_id
    crew.post("operator", "/console/admin/sandboxes/sandbox/", action="kill", _selected_action=doomed)
    assert crew.state_of(doomed) == "gone"
    assert f"operator-{crew.name}" in crew.get("viewer", "activity/transitions", q=doomed).text


def test_a_page_of_a_sandbox_neither_gets_the_cookies_nor_acts_with_them(crew, sandbox):
    serve(sandbox)
    origin = f"http://{sandbox.get_host(PORT)}"
    headers = {**routed(sandbox), "Cookie": f"{crew.cookies('admin')}; own=1", "Origin": origin}
    answer = crew.ask("admin", "GET", "sandboxes", headers)
    assert {name.lower(): value for name, value in answer.json()["headers"].items()}["cookie"] == "own=1"
    assert answer.headers["Cache-Control"] == "no-store"

    kill = f"sandboxes/{sandbox.sandbox_id}/kill"
    assert crew.ask("admin", "POST", kill, {"Origin": origin}, data={"csrfmiddlewaretoken": CSRF}).status_code == 403
    assert crew.ask("admin", "POST", kill).status_code == 403
    assert (
        crew.ask("admin", "GET", "keys", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}).status_code == 403
    )
    assert "Access-Control-Allow-Origin" not in crew.ask("admin", "GET", "keys", {"Origin": origin}).headers
    tossed = {"Cookie": f"{crew.cookies('admin')}; aenv_session={crew.sessions['outsider']}"}
    assert crew.ask("admin", "GET", crew.other_base, tossed).status_code == 403
    assert crew.state_of(sandbox.sandbox_id) == "running"


def test_over_tls_only_cookies_that_no_other_host_can_set_count():

    def view(request):
        response = HttpResponse(repr(request.COOKIES))
        response.set_cookie("aenv_session", "new", path="/console")
        return response

    cookie = "aenv_session=tossed; __Host-aenv_session=real; aenv_csrf=tossed"
    response = Guard(view)(RequestFactory().get("/console/", secure=True, headers={"Cookie": cookie}))
    assert response.text == "{'aenv_session': 'real'}"
    assert response.cookies.output() == "Set-Cookie: __Host-aenv_session=new; Path=/; Secure"


def test_a_guests_page_is_only_ever_a_download(crew, sandbox):
    sandbox.files.write("/tmp/page.html", "<script>alert(1)</script>")
    answer = crew.get("member", f"sandboxes/{sandbox.sandbox_id}/download", path="/tmp/page.html", inline=1)
    assert answer.headers["Content-Type"] == "application/octet-stream"
    assert answer.headers["Content-Disposition"] == 'attachment; filename="page.html"'
    assert answer.headers["Content-Security-Policy"].startswith("sandbox")
