"""What builds reuse: uploads and stages. Neither is ever shared between teams."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import msgspec
from django.core import signing
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, TextField
from django.db.models.functions import Cast
from django.utils import timezone

from aenv_common.api.errors import Forbidden, NotFound
from aenv_common.protocol.messages import Stack
from templates_app import recipes
from templates_app.errors import BuildError
from templates_app.models import Build, CachedStage, StageClaim, Status, Template, Upload
from templates_app.recipes import Stage

UPLOAD_SALT = "templates_app.upload.2"
UPLOAD_LINK_LIFETIME = timedelta(hours=1)
CLAIM_POLL_S = 0.2


def offer_upload(template: Template, files_hash: str, key_id: str) -> tuple[bool, str]:
    """Whether the team has already sent these files, and a token that lets its bearer send them."""
    with transaction.atomic():
        upload, _ = Upload.objects.update_or_create(
            team_id=template.team_id, hash=files_hash, defaults={"used_at": timezone.now()}
        )
        upload.templates.add(template)
    return upload.content is not None, signing.dumps([upload.pk, files_hash, key_id], salt=UPLOAD_SALT)


def access_upload(token: str) -> tuple[Upload, str]:
    """Also returns the ID of the API key that asked for the link. The caller checks that it is not revoked."""
    try:
        pk, files_hash, key_id = signing.loads(token, salt=UPLOAD_SALT, max_age=UPLOAD_LINK_LIFETIME)
    except signing.BadSignature:
        raise Forbidden("The upload link is not valid, or is over an hour old. Ask for a new one.") from None
    upload = Upload.objects.filter(pk=pk, hash=files_hash).first()
    if upload is None:
        raise NotFound("The template that this upload was for has been deleted.")
    return upload, key_id


def complete_upload(upload: Upload, content: Stack) -> None:
    Upload.objects.filter(pk=upload.pk).update(content=recipes.dump(content), used_at=timezone.now())


def use_upload(template: Template, files_hash: str) -> Stack:
    with transaction.atomic():
        uploads = Upload.objects.filter(team=template.team_id, hash=files_hash, content__isnull=False)
        if not uploads.update(used_at=timezone.now()):
            raise BuildError(
                f"Nothing was uploaded under the hash {files_hash}. "
                f"GET /templates/{template.id}/files/{files_hash} gives the link to PUT it to."
            )
        upload = uploads.get()
        upload.templates.add(template)
    return msgspec.convert(upload.content, Stack)


def key_of(*inputs: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(inputs, order="sorted")).hexdigest()


def use_stage(template: Template, key: str) -> Stage | None:
    with transaction.atomic():
        rows = CachedStage.objects.filter(team=template.team_id, key=key)
        if not rows.update(used_at=timezone.now()):
            return None
        row = rows.get()
        row.templates.add(template)
    return recipes.load(Stage, row.stage)


def keep_stage(template: Template, key: str, stage: Stage) -> None:
    with transaction.atomic():
        row, _ = CachedStage.objects.update_or_create(
            team_id=template.team_id, key=key, defaults={"stage": recipes.dump(stage), "used_at": timezone.now()}
        )
        row.templates.add(template)


@contextmanager
def making(build: Build, key: str, check: Callable[[], None]) -> Iterator[None]:
    """Waits until no other build of the team is making the stage with this key. `check` may raise to end the wait."""
    claims = StageClaim.objects.filter(team=build.template.team_id, key=key)
    while True:
        claim, _ = StageClaim.objects.get_or_create(team_id=build.template.team_id, key=key, defaults={"build": build})
        if claim.build_id == build.pk:
            break
        if Build.objects.filter(pk=claim.build_id, lease_until__gt=timezone.now()).exists():
            time.sleep(CLAIM_POLL_S)
            check()
        else:
            claims.filter(pk=claim.pk).delete()
    try:
        yield
    finally:
        claims.filter(build=build).delete()


def forget(*, unused_for: timedelta | None = None) -> None:
    """Drops what no template uses any more and, given a time, what no build has used in it."""
    unwanted = Q(templates=None)
    if unused_for is not None:
        unwanted |= Q(used_at__lt=timezone.now() - unused_for)
    under_way = Build.objects.filter(status__in=[Status.WAITING, Status.BUILDING]).values("template")
    with transaction.atomic():
        Upload.objects.filter(unwanted).exclude(templates__in=under_way).delete()
        CachedStage.objects.filter(unwanted).exclude(templates__in=under_way).delete()


def forget_unshared(template: Template) -> None:
    """Drops what no other template uses. Unlike `forget`, it reads only this template's rows."""
    for model in (Upload, CachedStage):
        uses = model.templates.through.objects.filter(**{str(model._meta.model_name): OuterRef("pk")})
        model.objects.filter(~Exists(uses.exclude(template=template)), templates=template).delete()


def referenced_layers() -> set[str]:
    """The layers in the object store that builds, uploads and cached stages need."""
    layers: set[str] = set()
    # A reference passes from an upload to a stage to a build. Reading in that order cannot miss one as it moves.
    for content in Upload.objects.filter(content__isnull=False).values_list("content", flat=True).iterator():
        layers.update(msgspec.convert(content, Stack).layers)
    # As text, which msgspec decodes several times faster than Django does.
    for (stage,) in CachedStage.objects.values_list(Cast("stage", TextField())).iterator():
        layers |= recipes.load(Stage, msgspec.json.decode(stage)).layers()
    for base, root in Build.objects.values_list("base", Cast("root", TextField())).iterator():
        layers |= recipes.load(Stage, base).layers() if base else set()
        if root and (fields := msgspec.json.decode(root)):
            layers.update(msgspec.convert(fields, Stack).layers)
    return layers
