"""The images that `aenv pull` is given, and the names of their templates."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aenv.building.importing import Importable
from aenv.building.plans import Plan
from aenv.building.submitting import Builder
from aenv.client.api import Json
from aenv.errors import CommandError
from aenv.textfiles import read_text

ARCHIVE = re.compile(r"\.(tar(\.(gz|xz|bz2|zst))?|tgz)$", re.IGNORECASE)
DEFAULT_TAG = "default"
NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,127}(:\w[\w.-]{0,127})?", re.ASCII)
# In lower case, without spaces, hyphens and underscores.
IMAGE_TITLE = re.compile(r"(docker|container|oci)?images?(name|ref|reference|ur[il])?")
NAME_TITLE = re.compile(r"name|alias|template(name)?|(task|instance)(id|name)?")


class Columns(NamedTuple):
    image: int
    name: int | None
    width: int


@dataclass(frozen=True)
class Wanted:
    image: str
    # `name` or `name:tag`.
    reference: str
    # Whether the build also gets the default tag.
    also_default: bool = False

    @property
    def base(self) -> str | Path:
        return Path(self.image) if ARCHIVE.search(self.image) else self.image


@dataclass(frozen=True)
class Pull(Importable):
    wanted: Wanted
    plan: Plan
    # Whether an earlier pull with the same options will do, ready or under way.
    reuse: bool

    @property
    def name(self) -> str:
        return self.wanted.reference

    def submit(self, builder: Builder) -> Json:
        tags = [DEFAULT_TAG] if self.wanted.also_default else []
        key = builder.key_of_pull(self.plan)
        return builder.build(self.plan, self.name, tags=tags, wait=False, reuse_key=key, reuse=self.reuse)

    def follow(self, builder: Builder, submitted: Json) -> None:
        builder.follow(self.name, submitted["templateID"], submitted["buildID"], self.plan)


def wanted(image: str, name: str | None) -> Wanted:
    """Without a name, `docker.io/library/python:3.12` becomes both `python` and `python:3.12`."""
    if ARCHIVE.search(image) and not Path(image).is_file():
        raise CommandError(f"{image} is not a file. Write an archive with `docker save`, or name an image.")
    reference = name or ARCHIVE.sub("", image.partition("@")[0].rpartition("/")[2])
    if not NAME.fullmatch(reference):
        raise CommandError(f"{reference!r} cannot name a template. Give a name of letters, digits, dots and dashes.")
    return Wanted(image, reference.lower(), also_default=name is None)


def read_list(path: Path) -> list[Wanted]:
    """A line holds an image, and optionally a name. `#` starts a comment. A header says which column is which."""
    found: list[Wanted] = []
    columns = None
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if not any(cells := _cells(line.partition("#")[0])):
                continue
            if header := _read_header(cells):
                if found and columns is None:
                    raise CommandError("this header is not the first line. Put a # before any title above it.")
                columns = header
            else:
                found.append(_read_row(cells, columns))
        except (CommandError, csv.Error) as error:
            raise CommandError(f"{path}, line {number}: {error}") from None
    return found


def _cells(line: str) -> list[str]:
    if separator := re.search("[\t;,]", line):
        return [
            cell.strip().strip("'") for cell in next(csv.reader([line], delimiter=separator[0], skipinitialspace=True))
        ]
    return re.sub("[\"']", " ", line).split()


def _read_header(cells: list[str]) -> Columns | None:
    # Tabs that only align the titles make empty cells. An empty first title is that of a data frame's index.
    cells = [cells[0], *filter(None, cells[1:])]
    titles = [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]
    image = next((place for place, title in enumerate(titles) if IMAGE_TITLE.fullmatch(title)), None)
    if image is None or any(re.search("[/:@]", title) for title in titles):
        return None
    others = [place for place, title in enumerate(titles) if title and place != image]
    names = [place for place in others if NAME_TITLE.fullmatch(titles[place])]
    if others and not names:
        raise CommandError(f"no column is called name. Rename {cells[others[0]]!r} to that, or remove it.")
    return Columns(image, names[0] if names else None, len(cells))


def _read_row(cells: list[str], columns: Columns | None) -> Wanted:
    if columns is None or len(cells) != columns.width:
        cells = " ".join(cells).split()
    columns = columns or Columns(0, 1, 2)
    if any(cells[columns.width :]):
        raise CommandError("write one image a line, and optionally a name after it.")
    by_place: dict[int | None, str] = dict(enumerate(cells))
    if len((image := by_place.get(columns.image, "")).split()) != 1:
        raise CommandError(f"column {columns.image + 1} must hold one image, not {image!r}.")
    return wanted(image, by_place.get(columns.name) or None)


def deduplicated(images: list[Wanted]) -> list[Wanted]:
    by_reference: dict[str, Wanted] = {}
    for each in images:
        if (first := by_reference.setdefault(each.reference, each)).image != each.image:
            raise CommandError(
                f"{first.image} and {each.image} would both be called {each.reference}. "
                "List them in a file, with a name after each."
            )
    return list(by_reference.values())
