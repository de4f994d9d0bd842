"""Images that are started as `docker://REFERENCE`. Each becomes a template of that name, with Docker's defaults."""

import hashlib
import threading
import time
from datetime import timedelta
from weakref import WeakValueDictionary

from django.db import connection, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from aenv_common.api.errors import ApiError, BadRequest
from templates_app import builds, catalogue, queues
from templates_app.builder.sources import references
from templates_app.errors import BuildError
from templates_app.models import DEFAULT_TAG, Build, Priority, Status, Template
from templates_app.recipes import Recipe

PREFIX = "docker://"
MAX_NAME_LENGTH = 128
# The E2B SDKs give a request and its retries 60 s. These two pass that, so that an SDK reports our answer, and not a
# timeout in the middle of a retry.
WAIT_S = 45
RETRY_AFTER_S = 20
POLL_S = 0.05
# Until then a failure is repeated to whoever asks, so that many creates of a missing image make one pull.
FAILURE_STANDS_FOR = timedelta(seconds=5)
KEEP_OLD_BUILDS_FOR = timedelta(hours=1)
FORGET_AT_ONCE = 1000

# Of this process's requests that wait for one build, only the holder of its lock asks the database.
_waiting_locks: WeakValueDictionary[object, threading.Lock] = WeakValueDictionary()


def is_image(reference: str) -> bool:
    return reference.strip().lower().startswith(PREFIX)


def request(team: catalogue.Team, text: str, *, refresh: bool = False) -> Build:
    """The image's build: ready, under way, or just failed. With `refresh`, its registry is asked about the tag anew."""
    image = _canonical(text)
    name = _template_name(image)
    own = Build.objects.filter(template__team=team.pk, template__name=name).select_related("template")
    if not refresh and (standing := _standing(own)):
        return standing
    with transaction.atomic():
        # This also locks the row, so that concurrent requests make one build.
        template, _ = Template.objects.update_or_create(
            team_id=team.pk, name=name, defaults={"updated_at": timezone.now()}
        )
        if standing := own.filter(status=Status.BUILDING).first() if refresh else _standing(own):
            return standing
        own.filter(tags=None, finished_at__lt=timezone.now() - KEEP_OLD_BUILDS_FOR).delete()
        build = Build.objects.create(template=template, wanted_tags=[DEFAULT_TAG])
        builds.start_build(build, Recipe(from_image=image, docker_defaults=True), None, Priority.BACKGROUND)
    return own.get(pk=build.pk)


def converted(team: catalogue.Team, text: str) -> Build:
    """The image's ready build. If that takes too long, the caller is told to come back."""
    build = request(team, text)
    if build.status == Status.BUILDING:
        queues.hurry(Build.objects.filter(pk=build.pk))
        build = _wait_for(build)
    name = build.template.name
    if build.status == Status.READY:
        return build
    if build.status == Status.ERROR and not build.failed_by_platform:
        raise BadRequest(f"{name} cannot be started. {build.failure}")
    later = {"Retry-After": str(RETRY_AFTER_S)}
    if build.status == Status.ERROR:
        raise ApiError(503, f"{name} could not be converted. {build.failure}", headers=later)
    last = build.log.order_by("-id").values_list("message", flat=True).first() or "Waiting for a builder"
    message = f"{name} is still being converted, and that goes on. Try again shortly. Its log ends with: {last}"
    raise ApiError(503, message, error_code="image_converting", headers=later)


def forget(unused_for: timedelta) -> None:
    """Deletes the templates of images that nobody has asked for in this time. Their sandboxes go on."""
    since = timezone.now() - unused_for
    unused = Template.objects.filter(
        Q(last_spawned_at=None) | Q(last_spawned_at__lt=since), name__startswith=PREFIX, updated_at__lt=since
    ).exclude(builds__status=Status.BUILDING)
    unused.filter(pk__in=list(unused.values_list("pk", flat=True)[:FORGET_AT_ONCE])).delete()


def _canonical(text: str) -> str:
    if not is_image(text):
        raise BadRequest(f"{text[:140]!r} does not name an image. Write {PREFIX} before its reference.")
    try:
        return str(references.parse(text.strip()[len(PREFIX) :]))
    except BuildError as error:
        raise BadRequest(str(error).replace("no URL scheme", f"only {PREFIX} before it")) from None


def _template_name(image: str) -> str:
    """No user can give a template such a name."""
    name = PREFIX + image
    if len(name) <= MAX_NAME_LENGTH:
        return name
    mark = "~" + hashlib.sha256(image.encode()).hexdigest()[:24]
    return name[: MAX_NAME_LENGTH - len(mark)] + mark


def _standing(own: QuerySet[Build]) -> Build | None:
    failed_lately = Q(status=Status.ERROR, finished_at__gt=timezone.now() - FAILURE_STANDS_FOR)
    # In one query, since a build can end between two.
    found = own.filter(Q(tags__name=DEFAULT_TAG) | Q(status=Status.BUILDING) | failed_lately)
    return min(found, key=lambda build: (build.status != Status.READY, build.status != Status.BUILDING), default=None)


def _wait_for(build: Build) -> Build:
    give_up_at = time.monotonic() + WAIT_S
    row = Build.objects.filter(pk=build.pk)
    lock = _waiting_locks.setdefault(build.pk, threading.Lock())
    if not lock.acquire(blocking=False):
        # Thousands of waiting requests would else use up the database's connections.
        connection.close()
        if not lock.acquire(timeout=WAIT_S):
            return build
    try:
        while row.filter(status=Status.BUILDING).exists() and time.monotonic() < give_up_at:
            time.sleep(POLL_S)
    finally:
        lock.release()
    # If its template was deleted meanwhile, the caller's next try starts afresh.
    return row.select_related("template").first() or build
