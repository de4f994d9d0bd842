"""The first stage of a build: another template, files, services, or an image, whose layers are converted once."""

import posixpath
from collections.abc import Iterator

from django.conf import settings
from msgspec.structs import replace

from aenv_common.protocol.messages import Stack
from templates_app import cache, catalogue, recipes
from templates_app.builder import services
from templates_app.builder.imaging import layers
from templates_app.builder.imaging.tree import Budget
from templates_app.builder.sources import logins, oci, references
from templates_app.builder.sources.archive import Archive
from templates_app.builder.sources.registry import Registry
from templates_app.builder.workshop import Workshop, scratch_folder
from templates_app.errors import BuildError
from templates_app.jobs import Job
from templates_app.models import Build
from templates_app.recipes import Healthcheck, Stage, Startup

# As on E2B. Each guest has this account, whether or not its image does.
DEFAULT_USER = "user"
# The guest daemon gives sudo to the accounts that this file of the image lists.
SUDO_USERS_FILE = "/etc/aenv/sudo-users"
MAX_ENV_LENGTH = 128 * 1024


def base_stage(job: Job, workshop: Workshop) -> Stage:
    if job.build.base:
        return recipes.load(Stage, job.build.base)
    recipe = job.recipe
    if recipe.from_image:
        stage = _from_image(job, workshop, references.parse(recipe.from_image))
    elif recipe.from_archive:
        stage = _from_archive(job, workshop, recipe.from_archive)
    elif recipe.from_files:
        stage = _from_files(job, workshop, recipe.from_files)
    elif recipe.from_services:
        stage = services.join(job, workshop, recipe.from_services)
    else:
        stage = _from_build(job, catalogue.resolve_files(job.build.template.team, recipe.from_template or ""))
    if recipe.docker_defaults:
        named = stage.image_names_user or stage.user != DEFAULT_USER
        stage = replace(stage, user=stage.user if named else "root", workdir=stage.workdir or "/")
    job.save(base=recipes.dump(stage), registry_login=None)
    return stage


def _from_build(job: Job, build: Build) -> Stage:
    job.log(f"FROM template {build}")
    job.save(startup=build.startup)
    return Stage(root=build.root_stack, **{name: getattr(build, name) for name in recipes.CONFIGURATION})


def _from_image(job: Job, workshop: Workshop, reference: references.Reference) -> Stage:
    if builtin := settings.AENV_IMAGE_ALIASES.get(reference):
        job.log(f"On this server, {reference} stands for the built-in template {builtin}")
        return _from_build(job, catalogue.resolve(None, builtin))
    job.log(f"FROM {reference}")
    given = job.build.registry_login
    login = logins.from_request(given) if given else None
    with Registry(reference, login, job.build.template.team_id, scratch_folder() / "blobs", job.check) as registry:
        return _converted(job, workshop, registry.image())


def _from_archive(job: Job, workshop: Workshop, files_hash: str) -> Stage:
    job.log("FROM an uploaded archive")
    content = cache.use_upload(job.build.template, files_hash)
    plain = workshop.expand_upload(content, Budget())
    stage = _converted(job, workshop, Archive(plain, Budget()).image(cache.key_of(content)))
    plain.unlink()
    return stage


def _from_files(job: Job, workshop: Workshop, files_hash: str) -> Stage:
    job.log("FROM uploaded files")
    with workshop.reading_upload(cache.use_upload(job.build.template, files_hash), Budget()) as tree:
        return Stage(root=workshop.pack(tree), user="root", workdir="/")


def _converted(job: Job, workshop: Workshop, image: oci.Image) -> Stage:
    job.save(startup=recipes.dump(_startup_of(image.defaults)))
    # E2B gives its user sudo on any image. Docker gives nobody what the image does not.
    sudo_users = "" if job.recipe.docker_defaults else f"{DEFAULT_USER}\n"
    key = cache.key_of("image", image.digest, sudo_users)
    if stage := _cached(job, key):
        job.log(f"CACHED image {image.digest}")
        return stage
    user, workdir, variables = image.defaults.user or DEFAULT_USER, image.defaults.working_dir, image.defaults.env or []
    _check_text("ENV, USER and WORKDIR", [user, workdir or "", *variables])
    workdir = posixpath.normpath(posixpath.join("/", workdir)) if workdir else None
    stage = Stage(
        root=workshop.join(_converted_layers(job, workshop, image), workdir, {SUDO_USERS_FILE: sudo_users.encode()}),
        user=user,
        image_names_user=bool(image.defaults.user),
        workdir=workdir,
        env={name: value for name, _, value in (variable.partition("=") for variable in variables) if name},
    )
    cache.keep_stage(job.build.template, key, stage)
    job.log(f"Converted image {image.digest} ({stage.root.size >> 20} MiB)")
    return stage


def _startup_of(defaults: oci.Defaults) -> Startup:
    entrypoint, command = (
        (words,) if isinstance(words, str) else tuple(words or ()) for words in (defaults.entrypoint, defaults.cmd)
    )
    health = defaults.healthcheck or oci.HealthConfig()
    _check_text("ENTRYPOINT, CMD and HEALTHCHECK", [*entrypoint, *command, *(health.test or ())])

    def seconds(time_ns: int) -> float | None:
        return time_ns / 1e9 if 0 < time_ns < 1 << 63 else None

    healthcheck = Healthcheck(
        test=tuple(health.test) if health.test else None,
        interval_s=seconds(health.interval),
        timeout_s=seconds(health.timeout),
        retries=health.retries if health.retries > 0 else None,
        start_period_s=seconds(health.start_period),
        start_interval_s=seconds(health.start_interval),
    )
    return Startup(entrypoint=entrypoint, command=command, healthcheck=healthcheck)


def _check_text(what: str, words: list[str]) -> None:
    text = "".join(words)
    if len(text) > MAX_ENV_LENGTH or "\0" in text:
        raise BuildError(f"The image's {what} must be text of at most {MAX_ENV_LENGTH} characters.")


def _converted_layers(job: Job, workshop: Workshop, image: oci.Image) -> Iterator[Stack]:
    """One at a time, so that an image that is past its limits is refused before the rest is downloaded."""
    for number, layer in enumerate(image.layers, 1):
        key = cache.key_of("layer", layers.FORMAT, layer.digest)
        if (stage := _cached(job, key)) is None:
            with cache.making(job.build, key, job.check):
                # Another build may have converted it while this one waited.
                if (stage := _cached(job, key)) is None:
                    job.log(f"Reading layer {number} of {len(image.layers)}")
                    stage = Stage(root=workshop.convert_layer(layer.open()), user="")
                    cache.keep_stage(job.build.template, key, stage)
        yield stage.root


def _cached(job: Job, key: str) -> Stage | None:
    """A build that skips the cache converts its image again, which also replaces what the store has lost."""
    return None if job.recipe.force else cache.use_stage(job.build.template, key)
