"""The launcher's own settings, and those that it gives Django and its child processes."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import django

from aenv_common.settings import ConfigError, Environment, one_of
from aenv_site.provision.recipes.images import RECIPES
from aenv_site.startup import fast_imports
from sandboxes.limits import MAX_CPU_COUNT

MIN_SECRET_CHARS = 32
EMULATED_TIMEOUT_SCALE = "10"
# A node is never given these.
CONTROL_SECRETS = ("AENV_BROKER_URL", "AENV_DATABASE_URL", "AENV_FIRST_KEY", "AENV_SECRET_KEY")

_env = Environment()
log_format = _env.log_format


def later_templates() -> list[str]:
    """The built-in templates to build after `base`, which is always built."""
    listed = _env.items(
        "AENV_BUILTIN_TEMPLATES", one_of(list(RECIPES)), f"some of {', '.join(RECIPES)}", ",".join(RECIPES)
    )
    return [name for name in RECIPES if name in listed and name != "base"]


def gateway_count() -> int:
    return _env.process_count("AENV_GATEWAYS", cores_each=8)


def builtin_cpu_count() -> int:
    return _env.integer("AENV_BUILTIN_CPU_COUNT", 2, 1, MAX_CPU_COUNT)


def wants_self_check() -> bool:
    return _env.switch("AENV_SELF_CHECK", True)


def has_database_url() -> bool:
    return bool(_env.text("AENV_DATABASE_URL"))


def has_node_url() -> bool:
    return bool(_env.text("AENV_NODE_URL"))


def first_key() -> str:
    # Not through `read`, whose error would repeat the key.
    if (key := _env.text("AENV_FIRST_KEY")) and not re.fullmatch(r"e2b_[0-9a-f]{40}", key):
        raise ConfigError("AENV_FIRST_KEY is not a key. Make one with: echo e2b_$(openssl rand -hex 20)")
    return key


def given_secrets(settings_by_file: Mapping[str, str | None]) -> dict[str, str]:
    """The secrets that a setting supplies in place of a file in the data folder, by that file's name."""
    return {file: value for file, name in settings_by_file.items() if name and (value := _env.text(name))}


def check_shared() -> None:
    """Replicas that share a database must share these too, and not each make up their own."""
    if not has_database_url():
        return
    for name in ("AENV_BROKER_URL", "AENV_STORE_URL"):
        if not _env.text(name):
            raise ConfigError(f"With AENV_DATABASE_URL, set {name} too, to the same for every replica.")
    for name in ("AENV_SECRET_KEY", "AENV_JOIN_TOKEN"):
        if len(_env.text(name)) < MIN_SECRET_CHARS:
            raise ConfigError(
                f"With AENV_DATABASE_URL, set {name} too, to the same {MIN_SECRET_CHARS} or more random characters "
                "for every replica. `openssl rand -hex 32` makes some."
            )


def allow_for_emulation() -> None:
    os.environ.setdefault("AENV_TIMEOUT_SCALE", EMULATED_TIMEOUT_SCALE)


def inherited_by_node() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in CONTROL_SECRETS}


def set_up_django(data_dir: Path, domain: str | None = None) -> None:
    """Sets it up through the environment, so that child processes get the same settings."""
    os.environ.update(DJANGO_SETTINGS_MODULE="aenv_site.settings", AENV_DATA_DIR=str(data_dir))
    if domain:
        os.environ["AENV_DOMAIN"] = domain
    with fast_imports():
        django.setup()
