"""CSV in which a spreadsheet takes no cell for a formula."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal

import msgspec
from django.http import HttpResponse

Row = Sequence[object]
CONTENT_TYPE = "text/csv; charset=utf-8"
# Where a spreadsheet may see the start of a cell: some split at semicolons or tabs, and then ignore our quotes.
_CELL_START = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[^;\t\r\n])")


def csv_response(name: str, rows: Iterable[Row]) -> HttpResponse:
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return HttpResponse(b"".join(csv_lines(rows)), content_type=CONTENT_TYPE, headers=headers)


def csv_lines(rows: Iterable[Row]) -> Iterator[bytes]:
    """A whole file, a row at a time. None becomes an empty cell, text stays text, and a mapping becomes JSON."""
    # Without it Excel reads the file in the system's code page.
    yield codecs.BOM_UTF8
    line = io.StringIO()
    writer = csv.writer(line)
    for row in rows:
        writer.writerow(map(_cell, row))
        yield line.getvalue().encode(errors="replace")
        line.seek(0)
        line.truncate()


def _cell(value: object) -> object:
    if isinstance(value, Mapping):
        return as_json(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, date):
        return value.isoformat().replace("+00:00", "Z")
    return as_text(value) if isinstance(value, str) else value


def as_text(value: str) -> str:
    """Puts an apostrophe before whatever a spreadsheet would take for a formula."""
    return _CELL_START.sub(lambda start: "'" if _opens_formula(value, start.end()) else "", value)


def as_json(value: Mapping[str, object]) -> str:
    """Needs no apostrophe, so it reads back exactly: JSON has an escape for the semicolon before a formula."""
    text = msgspec.json.encode(value).decode()
    return re.sub(";", lambda found: r"\u003b" if _opens_formula(text, found.end()) else ";", text)


def _opens_formula(value: str, start: int) -> bool:
    for index in range(start, len(value)):
        character = value[index]
        if character in ";\t\r\n":
            break
        if character.isprintable() and not character.isspace() and character != '"':
            return unicodedata.normalize("NFKC", character) in ("=", "+", "-", "@")
    return False
