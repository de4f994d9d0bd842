"""The forms that make a template from an image, build one again, and tag a build."""

from dataclasses import dataclass
from typing import Any

from django import forms
from django.db import transaction
from msgspec.structs import replace

from aenv_common.api.errors import ApiError
from aenv_common.protocol.messages import Machine
from templates_app import builds, catalogue, images, names, recipes
from templates_app.backend import backend
from templates_app.models import DEFAULT_CPU_COUNT, DEFAULT_DISK_MIB, DEFAULT_MEMORY_MIB, DEFAULT_TAG, Build, Tag
from templates_app.recipes import Recipe, Step

MAX_COMMAND_CHARS = 16_000
MAX_TAGS_CHARS = 4000
# The fields that spell a recipe.
RECIPE_FIELDS = ("image", "commands", "user")


class Tags(forms.CharField):
    def __init__(self, help_text: str) -> None:
        super().__init__(max_length=MAX_TAGS_CHARS, help_text=help_text)

    def clean(self, value: Any) -> list[str]:
        words = super().clean(value).replace(",", " ").split()
        if not words:
            raise forms.ValidationError("Give at least one tag.")
        try:
            return list(dict.fromkeys(map(names.check_tag, words)))
        except ApiError as error:
            raise forms.ValidationError(error.message) from None


class TagBuild(forms.Form):
    tags = Tags("Separated by spaces. A create that names no tag gets default.")


class _Building(forms.Form):
    side_by_side = ("cpu_count", "memory_mib", "username", "password")

    image = forms.CharField(max_length=512, widget=forms.TextInput({"placeholder": "python:3.13-slim"}))
    commands = forms.CharField(
        label="Set-up commands",
        required=False,
        max_length=MAX_COMMAND_CHARS,
        widget=forms.Textarea({"rows": 3, "placeholder": "pip install pytest"}),
        help_text="One a line. Each runs as root, as a step of the build.",
    )
    user = forms.RegexField(
        r"^[\w.-]+(:[\w.-]+)?\Z",
        label="Run commands as",
        required=False,
        max_length=100,
        strip=True,
        help_text="As in Docker, the default is the image's USER, or else root.",
        error_messages={"invalid": "Give user or user:group, each a name or a number."},
    )
    cpu_count = forms.IntegerField(label="vCPUs", min_value=1, max_value=2**16, initial=DEFAULT_CPU_COUNT)
    memory_mib = forms.IntegerField(label="Memory, MiB", min_value=1, max_value=2**30, initial=DEFAULT_MEMORY_MIB)
    username = forms.CharField(
        label="Registry user",
        required=False,
        max_length=1024,
        widget=forms.TextInput({"autocomplete": "off"}),
        help_text="For a private image.",
    )
    password = forms.CharField(
        label="Registry password",
        required=False,
        max_length=16384,
        strip=False,
        widget=forms.PasswordInput({"autocomplete": "new-password"}),
        help_text="Forgotten once the image is pulled.",
    )

    def clean_memory_mib(self) -> int:
        try:
            backend().check_fits(self.cleaned_data["memory_mib"])
        except ApiError as error:
            raise forms.ValidationError(error.message) from None
        return self.cleaned_data["memory_mib"]

    def clean(self) -> dict[str, Any]:
        if bool(self.cleaned_data.get("username")) != bool(self.cleaned_data.get("password")):
            self.add_error("password", "Give both a user and a password, or neither.")
        return self.cleaned_data


class FromImage(_Building):
    field_order = ["name", "replace"]

    name = forms.CharField(max_length=260, help_text="name or name:tag.")
    replace = forms.BooleanField(label="Replace the build that has this name, if one does", required=False)

    def __init__(self, team: catalogue.Team, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._team = team

    def clean(self) -> dict[str, Any]:
        """Splits `name` into `name` and `tags`."""
        asked = super().clean()
        if "name" not in asked:
            return asked
        try:
            name, tag = names.split(asked["name"])
            name, tag = names.check_name(name), DEFAULT_TAG if tag is None else names.check_tag(tag)
        except ApiError as error:
            raise forms.ValidationError({"name": error.message}) from None
        template = catalogue.find_template(self._team, name)
        if template and not asked["replace"]:
            if template.team_id is None:
                self.add_error("name", f"{name} is built in. To have your own take its place, tick the box below.")
            elif template.team_id == self._team.pk and template.tags.filter(name=tag).exists():
                self.add_error(
                    "name",
                    f"{name}:{tag} exists, and would have only what you give here. Use New build on its page, "
                    "choose another name or tag, or tick the box below.",
                )
        return asked | {"name": name, "tags": [tag]}


@dataclass(frozen=True)
class Earlier:
    """A build that a new one starts from."""

    build: Build
    recipe: Recipe

    @classmethod
    def of(cls, build: Build) -> "Earlier":
        return cls(build, replace(recipes.load(Recipe, build.recipe or {}), force=False))

    @property
    def is_editable(self) -> bool:
        """Whether the form's fields can spell its whole recipe. The name of a `docker://` template fixes the recipe."""
        return _recipe_of(self._spelled()) == self.recipe and not images.is_image(self.build.template.name)

    def initial(self) -> dict[str, Any]:
        tags = list(self.build.tags.order_by("name").values_list("name", flat=True)) or self.build.wanted_tags
        size = {"cpu_count": self.build.cpu_count, "memory_mib": self.build.memory_mib}
        return {"tags": " ".join(tags), **size, **self._spelled()}

    def _spelled(self) -> dict[str, str]:
        steps = self.recipe.steps
        return {
            "image": self.recipe.from_image or "",
            "commands": "\n".join(step.args[0] for step in steps if step.type == "RUN" and step.args),
            "user": next((step.args[0] for step in steps if step.type == "USER" and step.args), ""),
        }


class Again(_Building):
    field_order = ["tags"]

    tags = Tags("They move to the new build if it succeeds.")
    force = forms.BooleanField(label="Skip the cache, and run every step anew", required=False)

    def __init__(self, earlier: Earlier, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.initial = earlier.initial()
        unwanted = [] if earlier.is_editable else list(RECIPE_FIELDS)
        for name in unwanted + ([] if earlier.recipe.from_image else ["username", "password"]):
            del self.fields[name]


def build_from_image(team: catalogue.Team, asked: dict[str, Any]) -> Build:
    return _start(team, asked["name"], asked, _recipe_of(asked), DEFAULT_DISK_MIB)


def build_again(team: catalogue.Team, earlier: Earlier, asked: dict[str, Any]) -> Build:
    """What the form does not show stays as it was."""
    old, recipe = earlier.build, _recipe_of(asked) if earlier.is_editable else earlier.recipe
    is_same = (recipe, asked["cpu_count"], asked["memory_mib"]) == (earlier.recipe, old.cpu_count, old.memory_mib)
    return _start(
        team,
        old.template.name,
        asked,
        replace(recipe, force=asked["force"]),
        old.disk_mib,
        max_cpu_count=old.max_cpu_count and max(old.max_cpu_count, asked["cpu_count"]),
        max_memory_mib=old.max_memory_mib and max(old.max_memory_mib, asked["memory_mib"]),
        # So that a rerun of the import that asked for the earlier build finds this one.
        reuse_key=old.reuse_key if is_same else None,
    )


def move_tags(build: Build, tags: list[str]) -> str:
    """Returns what moved, in words."""
    holders = dict(Tag.objects.filter(template=build.template_id, name__in=tags).values_list("name", "build"))
    catalogue.assign_tags(catalogue.resolve(build.template.team, f"{build.template_id}:{build.id}"), tags)
    return ", ".join(tag if holders.get(tag, build.id) == build.id else f"{tag} (from {holders[tag]})" for tag in tags)


def _recipe_of(asked: dict[str, Any]) -> Recipe:
    lines = [line.strip() for line in asked["commands"].splitlines()]
    steps = tuple(Step("RUN", (line, "root")) for line in lines if line)
    if asked["user"]:
        steps += (Step("USER", (asked["user"],)),)
    return Recipe(from_image=asked["image"], steps=steps, docker_defaults=True)


@transaction.atomic
def _start(
    team: catalogue.Team, name: str, asked: dict[str, Any], recipe: Recipe, disk_mib: int, **fields: Any
) -> Build:
    """In one transaction, so that a refusal leaves no build that waits for its steps."""
    machine = Machine(asked["cpu_count"], asked["memory_mib"], disk_mib)
    build = builds.request_build(team, name, asked["tags"], machine, **fields)
    login = {"type": "registry", "username": asked.get("username", ""), "password": asked.get("password", "")}
    builds.start_build(build, recipe, login if login["username"] else None)
    return build
