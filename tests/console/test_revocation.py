"""Links, keys and sessions end with the password or the rights that they came from."""

import re

import pytest
from django.contrib.auth.models import User
from django.test import Client

from sandboxes.models import ApiKey, AuditEntry, Invitation, Membership, Team
from sandboxes.teams import accounts
from templates_app.models import Build, Template
from tests.console.reading import words

PASSWORD, NEW_PASSWORD = "correct horse 7", "battery staple 8"
BASE, ADMIN = "/console/t/team/", "/console/admin/"


class Person(Client):
    def __init__(self, name, role=None):
        super().__init__()
        self.user = User.objects.create_user(name, password=PASSWORD, is_superuser=role is None)
        team, _ = Team.objects.get_or_create(name="team")
        self.member_id = role and Membership.objects.create(team=team, user=self.user, role=role).id
        self.force_login(self.user)

    def do(self, path, **fields):
        answer = self.post(path if path.startswith("/") else BASE + path, fields)
        assert answer.status_code < 400, answer.text
        return answer.text

    def make_link(self, path="team/invite"):
        return re.search(r"/console/join/[\w-]+", self.do(path, note="someone", role="admin"))[0]

    def make_key(self, **fields):
        return re.search(r"e2b_[0-9a-f]{40}", self.do("keys/new", name="key", **fields))[0]


@pytest.fixture(autouse=True)
def quick_hashes(db, settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]


@pytest.fixture
def operator():
    return Person("operator")


@pytest.fixture
def ada():
    return Person("ada", "admin")


def opens(link):
    return Client().get(link).status_code == 200


def works(key):
    return Client().get("/v2/sandboxes", headers={"X-API-Key": key}).status_code == 200


def change_password(operator, ada):
    ada.do("password", old_password=PASSWORD, new_password1=NEW_PASSWORD, new_password2=NEW_PASSWORD)


def remove(operator, ada):
    operator.do(f"team/members/{ada.member_id}/remove")


def remove_in_the_admin(operator, ada):
    operator.do(f"{ADMIN}sandboxes/membership/{ada.member_id}/delete/", post="yes")


def remove_in_bulk(operator, ada):
    operator.do(f"{ADMIN}sandboxes/membership/", action="delete_selected", _selected_action=ada.member_id, post="yes")


def disable(operator, ada):
    operator.do(f"{ADMIN}auth/user/{ada.user.pk}/change/")


def make_viewer(operator, ada):
    operator.do(f"{ADMIN}sandboxes/membership/{ada.member_id}/change/", role="viewer")


def make_member(operator, ada):
    operator.do(f"team/members/{ada.member_id}/role", role="member")


@pytest.mark.parametrize(
    ("change", "left"),
    [
        (change_password, {"key"}),
        (remove, set()),
        (remove_in_the_admin, set()),
        (remove_in_bulk, set()),
        (disable, set()),
        (make_viewer, {"reset"}),
        (make_member, {"reset", "key"}),
    ],
)
def test_what_came_from_an_account_ends_with_its_rights(operator, ada, change, left):
    bob = Person("bob", "admin")
    reset, invitation = operator.make_link(f"team/members/{ada.member_id}/password"), ada.make_link()
    key, others_key, others_invitation = ada.make_key(), bob.make_key(), bob.make_link()
    change(operator, ada)
    alive = {"reset": opens(reset), "invitation": opens(invitation), "key": works(key)}
    assert {name for name in alive if alive[name]} == left
    assert opens(others_invitation) and works(others_key)
    assert AuditEntry.objects.filter(action="key.revoke", team__name="team").exists() == ("key" not in left)


def test_a_former_operator_keeps_no_link_no_key_and_no_key_made_by_one(operator, ada):
    former = Person("former")
    reset, key = former.make_link(f"team/members/{ada.member_id}/password"), former.make_key(operator="on")
    made = Client().post("/api-keys", {"name": "second"}, "application/json", headers={"X-API-Key": key})
    operator.do(f"{ADMIN}auth/user/{former.user.pk}/change/", is_active="on")
    assert (opens(reset), works(key), works(made.json()["key"])) == (False, False, False)


def test_a_disabled_account_gets_no_link_and_its_sessions_do_not_come_back(operator, ada):
    disable(operator, ada)
    assert operator.post(f"{BASE}team/members/{ada.member_id}/password").status_code == 409
    operator.do(f"{ADMIN}auth/user/{ada.user.pk}/change/", is_active="on")
    assert (ada.get(f"{BASE}team").status_code, operator.get(f"{BASE}team").status_code) == (303, 200)


def test_an_invitation_of_an_unknown_admin_ends_with_any_admin(operator, ada):
    link = f"/console/join/{accounts.invite(team=Team.objects.get(), role='admin')}"
    remove(operator, Person("bob", "member"))
    assert opens(link)
    remove(operator, ada)
    assert not opens(link)


def test_a_reset_link_sets_the_password_and_ends_other_sessions(operator, ada):
    link = operator.make_link(f"team/members/{ada.member_id}/password")
    Client().post(link, {"new_password1": NEW_PASSWORD, "new_password2": NEW_PASSWORD})
    assert User.objects.get(username="ada").check_password(NEW_PASSWORD)
    assert ada.get(f"{BASE}team").status_code == 303


def test_the_question_before_a_removal_names_the_keys_that_would_end(operator, ada):
    ada.make_key()
    for page in ("remove", "role"):
        assert str(ApiKey.objects.get()) in operator.get(f"{BASE}team/members/{ada.member_id}/{page}").text


def test_djangos_admin_neither_shows_a_builds_variables_nor_filters_by_them(operator):
    variables = {"env": {"TOKEN": "hunter2"}}
    recipe = {"steps": [{"type": "ENV", "args": ["TOKEN", "hunter2"]}]}
    build = Build.objects.create(template=Template.objects.create(name="t"), recipe=recipe, base=variables, **variables)
    shown = operator.get(f"{ADMIN}templates_app/build/{build.id}/change/")
    assert (shown.status_code, "hunter2" in shown.text) == (200, False)
    assert operator.get(f"{ADMIN}templates_app/build/", {"env__icontains": "hunter"}).status_code == 400


def test_open_links_show_with_their_makers_and_can_be_withdrawn(operator, ada):
    invitation, reset = ada.make_link(), operator.make_link(f"team/members/{ada.member_id}/password")
    of_operator = f"/console/join/{accounts.invite_operator()}"
    listed = words(ada.get(f"{BASE}team"), "links")
    assert "someone Admin ada" in listed and "ada New password operator" in listed and "new operator" not in listed
    assert words(Person("vic", "viewer").get(f"{BASE}team"), "links") == ""

    withdrawals = re.findall(r'action="([^"]+/withdraw)"', operator.get(f"{BASE}team").text)
    assert [ada.post(path).status_code for path in withdrawals] == [303, 403, 404]
    assert [operator.post(path).status_code for path in withdrawals] == [404, 303, 303]
    assert not any(map(opens, (invitation, reset, of_operator)))


def test_reloading_a_page_with_a_secret_makes_no_other(operator, ada):
    for path in ("keys/new", "team/invite", f"team/members/{ada.member_id}/password"):
        token = re.search(r'name="once" value="(\w+)"', operator.get(BASE + path).text)[1]
        fields = {"name": "key", "note": "someone", "role": "admin", "once": token}
        operator.do(path, **fields)
        made = [*ApiKey.objects.all(), *Invitation.objects.all()]
        again = operator.post(BASE + path, fields)
        assert (again.status_code, "sent before" in again.text) == (409, True)
        assert [*ApiKey.objects.all(), *Invitation.objects.all()] == made
        operator.do(path, **fields | {"once": again.context["once"]})


def test_someone_in_no_team_can_sign_out(operator, ada):
    remove(operator, ada)
    page = ada.get("/console/")
    assert "You are in no team" in page.text
    ada.post(re.search(r'action="([^"]+)"', page.text)[1])
    assert ada.get("/console/").url == "/console/sign-in"


def test_the_only_operator_can_neither_demote_nor_disable_herself(operator):
    path = f"{ADMIN}auth/user/{operator.user.pk}/change/"
    User.objects.create(username="disabled", is_superuser=True, is_active=False)
    for kept in ("is_active", "is_superuser"):
        assert "is the only operator" in operator.do(path, **{kept: "on"})
        assert accounts.has_operator()
    Person("second")
    operator.do(path, is_active="on")
    assert not User.objects.get(username="operator").is_superuser


def test_changes_in_djangos_admin_reach_the_teams_activity(operator, ada):
    bob, team = Person("bob", "viewer"), Team.objects.get()
    ada.make_key()
    AuditEntry.objects.all().delete()
    operator.do(f"{ADMIN}auth/user/{ada.user.pk}/change/", is_active="on")
    operator.do(f"{ADMIN}sandboxes/membership/{ada.member_id}/change/", role="admin")
    assert not AuditEntry.objects.exists()

    operator.do(f"{ADMIN}sandboxes/apikey/{ApiKey.objects.get().pk}/delete/", post="yes")
    operator.do(f"{ADMIN}sandboxes/team/{team.pk}/change/", max_sandboxes=3)
    make_viewer(operator, ada)
    operator.do(f"{ADMIN}auth/user/{ada.user.pk}/change/", is_superuser="on")
    trail = words(bob.get(f"{BASE}activity"))
    for action in ("admin.delete_apikey", "admin.change_team", "member.change_role", "account.disable ada"):
        assert f"operator {action}" in trail
    assert "operator.promote ada" in trail

    passwords = {"old_password": PASSWORD, "new_password1": NEW_PASSWORD, "new_password2": NEW_PASSWORD}
    operator.do(f"{ADMIN}password_change/", **passwords)
    assert AuditEntry.objects.latest("id").action == "password.change"


def test_a_failed_sign_in_is_recorded_as_one_and_without_a_stray_password(operator, ada):
    link = operator.make_link()
    AuditEntry.objects.all().delete()
    for name, password in (("ada", "wrong"), (PASSWORD, "ada"), ("\0", "x"), ("ada", PASSWORD)):
        Client().post("/console/sign-in", {"username": name, "password": password})
    ada.do(link)
    assert list(AuditEntry.objects.order_by("id").values_list("action", "target", "detail")) == [
        ("account.sign_in_failed", "ada", "from unknown: wrong password"),
        *[("account.sign_in_failed", "", "from unknown: no such account")] * 2,
        ("account.sign_in", "ada", "from unknown"),
        ("member.join", "ada", "as admin"),
    ]
