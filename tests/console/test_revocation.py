"""Links, keys and sessions end with the password or the rights that they came from."""

import re

import pytest
from django.contrib.auth.models import User
from django.test import Client

from sandboxes.models import ApiKey, AuditEntry, Membership, Team
from sandboxes.teams import accounts
from templates_app.models import Build, Template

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
