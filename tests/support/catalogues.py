"""Generated templates, and a visitor who does with them all that must not get slower as they grow in number."""

import hashlib
import json
import uuid
from datetime import timedelta

import msgspec
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.test import Client
from django.utils import timezone

from aenv_common.protocol.messages import Stack
from sandboxes.models import Kind, Membership, Snapshot, Status, Team
from templates_app import recipes
from templates_app.models import DEFAULT_TAG, Build, CachedStage, LogLine, Tag, Template
from tests.api.played import MACHINE, capture

IMAGE = "docker://127.0.0.1:1/image:V1"


def name_of(number):
    return f"task-{number:07}"


def id_of(number):
    return _digest(number)[:20]


def _digest(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def generate(team, numbers, warm_on=None):
    """Templates as pulled images leave them, later numbers newer. Given a node, each also has a warm-up there."""
    began, size = timezone.now() - timedelta(days=20), msgspec.structs.asdict(MACHINE)
    templates, builds, tags, lines, stages, warm_ups = [], [], [], [], [], []
    for number in numbers:
        template_id, digest = id_of(number), _digest(number)
        build_id, root = uuid.UUID(digest[32:]).hex, Stack(400 << 20, (f"file-{digest}",))
        at = connection.ops.adapt_datetimefield_value(began + timedelta(seconds=number))
        recipe = recipes.Recipe(from_image=f"registry.example/set/image-{number}:1", docker_defaults=True)
        templates.append((template_id, name_of(number), at))
        builds.append((build_id, template_id, _json(root), _json(recipe), at, at))
        tags.append((template_id, build_id))
        lines.append((build_id,))
        stages.append((digest, _json(recipes.Stage(root=root, user="root"))))
        manifest = msgspec.structs.replace(capture(template_id), root=root, warm=True)
        warm_ups.append((template_id, template_id, build_id, _json(manifest), at))
    with transaction.atomic(), connection.cursor() as cursor:
        _insert(Template(team=team), "id name created_at", templates)
        _insert(Build(status="ready", **size), "id template_id root recipe created_at finished_at", builds)
        _insert(Tag(name=DEFAULT_TAG), "template_id build_id", tags)
        _insert(LogLine(level="info", step="base", message="The template is ready"), "build_id", lines)
        _insert(CachedStage(team=team), "key stage", stages)
        cursor.execute(
            f"INSERT INTO {CachedStage.templates.through._meta.db_table} (cachedstage_id, template_id)"
            f" SELECT stage.id, template.id FROM {CachedStage._meta.db_table} stage"
            f" JOIN {Template._meta.db_table} template ON template.id = substr(stage.key, 1, 20)"
            " WHERE true ON CONFLICT DO NOTHING"
        )
        if warm_on:
            where = {"node": warm_on, "platform": warm_on.platform, "stored": True}
            warm_up = Snapshot(kind=Kind.WARM_UP, status=Status.READY, user="root", **where, **size)
            _insert(warm_up, "id template_id build_id manifest created_at", warm_ups)


def _json(value):
    return json.dumps(recipes.dump(value))


def _insert(example, varying, rows):
    """Copies of `example` that differ in some columns. The ORM would take minutes."""
    meta, columns = example._meta, varying.split()
    fixed = [field for field in meta.concrete_fields if field.column not in columns and field is not meta.auto_field]
    values = tuple(field.get_db_prep_save(getattr(example, field.attname), connection) for field in fixed)
    columns += [field.column for field in fixed]
    names, marks = ", ".join(f'"{column}"' for column in columns), ", ".join(["%s"] * len(columns))
    with connection.cursor() as cursor:
        cursor.executemany(f"INSERT INTO {meta.db_table} ({names}) VALUES ({marks})", [row + values for row in rows])


class Visitor:
    """Calls the API and the console in this process."""

    def __init__(self, team: Team):
        self.api, self.console = Client(headers={"X-API-Key": team.issue_key("visitor")}), Client()
        user = User.objects.create(username=f"visitor-of-{team.name}")
        Membership.objects.create(team=team, user=user, role="member")
        self.console.force_login(user)
        self._home = f"/console/t/{team.name}"

    def get(self, path, **query):
        return _checked(self.api.get(path, query))

    def page(self, path, **query):
        return _checked(self.console.get(f"{self._home}/{path}", query))

    def create(self, reference):
        return _checked(self.api.post("/v2/sandboxes", {"templateID": reference}, "application/json"))

    def calls(self, number):
        """Each by its title. They concern this template and the one before, and delete some of the first hundred."""
        name, doomed = name_of(number), map(name_of, range(100))
        Template.objects.filter(id=id_of(number - 1)).update(name=IMAGE)
        token = self.get("/v2/templates", prefix=name[:-1], limit=1).headers["X-Next-Token"]
        return {
            "create": lambda: self.create(name),
            "create by ID and tag": lambda: self.create(f"{id_of(number)}:{DEFAULT_TAG}"),
            "create from docker://": lambda: self.create(IMAGE),
            "list": lambda: self.get("/v2/templates"),
            "list, a later page": lambda: self.get("/v2/templates", nextToken=token),
            "list by a name's start": lambda: self.get("/v2/templates", prefix=name[:-1]),
            "describe": lambda: self.get(f"/templates/{name}"),
            "delete": lambda: _checked(self.api.delete(f"/templates/{next(doomed)}")),
            "complete a name": lambda: self.get("/template-names", prefix="task"),
            "console: suggestions": lambda: self.page("new-sandbox/suggestions", template=name[:-2]),
            "console: one template": lambda: self.page(f"templates/{id_of(number)}"),
        }


def _checked(response):
    assert response.status_code < 300, response.content
    return response
