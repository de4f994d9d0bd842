"""Teams and signed-in people on a real instance."""

import json
import uuid
from contextlib import contextmanager

import httpx
from e2b import Sandbox
from websockets.sync.client import connect

CSRF = "c" * 32
MARKUP = '<img src=x onerror="alert(1)"><b id=injected>'
MAKE_TEAM = """
import json
from django.contrib.auth.models import User
from django.test import Client
from sandboxes.models import Membership, Team

def session(role, team):
    user, client = User.objects.create(username=f"{role}-{NAME}", is_superuser=team is None), Client()
    member = team and Membership.objects.create(team=team, user=user, role=role.replace("outsider", "admin"))
    client.force_login(user)
    return client.cookies["aenv_session"].value, member and member.id

team, other = Team.objects.create(name=NAME), Team.objects.create(name=NAME + "-other")
teams = {"viewer": team, "member": team, "admin": team, "outsider": other, "operator": None}
print(json.dumps([team.issue_key("tests"), {role: session(role, its) for role, its in teams.items()}]))
"""


class Crew:
    """A new team with one person in each role, an operator, and an `outsider` who is another team's admin."""

    def __init__(self, instance):
        self.instance, self.name = instance, f"team-{uuid.uuid4().hex[:8]}"
        self.key, people = json.loads(instance.python(f"NAME = {self.name!r}\n{MAKE_TEAM}"))
        self.sessions = {role: session for role, (session, _) in people.items()}
        self.member_ids = {role: member_id for role, (_, member_id) in people.items()}
        self.base, self.other_base = f"/console/t/{self.name}/", f"/console/t/{self.name}-other/"
        self.api = httpx.Client(base_url=instance.url, headers={"X-API-Key": self.key}, timeout=60, trust_env=False)
        self._http = httpx.Client(base_url=instance.url, timeout=60, trust_env=False)

    def cookies(self, who):
        return f"aenv_csrf={CSRF}" + (f"; aenv_session={self.sessions[who]}" if who in self.sessions else "")

    def ask(self, who, method, path, headers=None, **options):
        path = path if path.startswith("/") else self.base + path
        return self._http.request(method, path, headers={"Cookie": self.cookies(who), **(headers or {})}, **options)

    def get(self, who, path, /, **params):
        return self.ask(who, "GET", path, params=params or None)

    def post(self, who, path, files=None, **fields):
        return self.ask(who, "POST", path, data={"csrfmiddlewaretoken": CSRF, **fields}, files=files)

    @contextmanager
    def socket(self, who, path, origin=None):
        url = self.instance.url.replace("http", "ws", 1) + (path if path.startswith("/") else self.base + path)
        origin = self.instance.url if origin is None else origin or None
        headers = {"Cookie": self.cookies(who)}
        with connect(url, origin=origin, additional_headers=headers, proxy=None, max_queue=None) as socket:
            yield socket

    def create(self, **metadata):
        options = {**self.instance.sdk_options, "api_key": self.key}
        return Sandbox.create("base", timeout=900, metadata=metadata, **options)

    def state_of(self, sandbox_id):
        return self.api.get(f"/sandboxes/{sandbox_id}").json().get("state", "gone")

    def close(self):
        for sandbox in self.api.get("/v2/sandboxes").json():
            self.api.delete(f"/sandboxes/{sandbox['sandboxID']}")
        for snapshot in self.api.get("/snapshots").json():
            self.api.delete(f"/templates/{snapshot['snapshotID']}")
        self.api.close()
        self._http.close()
