"""The query box: `state:running run=grpo-42 age>10m`. docs/console.md lists the terms."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce

from django.db.models import Q
from django.utils import timezone

from aenv_common.api.errors import BadRequest
from sandboxes.console.standing import STANDINGS
from sandboxes.models import Event, Label, MemoryKill, Node, Snapshot
from sandboxes.states import AWAKE, Reason, State
from templates_app import names
from templates_app.models import DEFAULT_TAG

MAX_QUERY_CHARS = 2000
MAX_TERMS = 20
MAX_ALTERNATIVES = 20
# What pages call the end reason `requested`.
KILLED = "killed"

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TERM = re.compile(
    rf'(?P<minus>-)?(?:(?P<name>{_QUOTED}|[^\s"=:<>]+)(?P<sign>[=:<>]))?(?P<value>{_QUOTED}|[^\s"]*)(?:\s+|\Z)', re.S
)
_AMOUNT = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([a-z%]*)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {unit + suffix: 1024 ** (power + 1) for power, unit in enumerate("kmg") for suffix in ("", "b", "ib")}
_LONGEST_S = 100 * 365 * 86400


@dataclass(frozen=True)
class Term:
    """A bare word has no name and no sign. `key=*`, which asks only that the key be there, has no value."""

    name: str
    sign: str
    value: str | None
    negated: bool = False

    def __str__(self) -> str:
        name = _quoted(self.name, r'[^\s"=:<>-][^\s"=:<>]*(?<!!)') if self.sign else ""
        plain = r'(?!\*\Z)[^\s"]+' if self.sign else r'[^\s"=:<>-][^\s"=:<>]*'
        return f"{'-' * self.negated}{name}{self.sign}{'*' if self.value is None else _quoted(self.value, plain)}"


def _quoted(text: str, plain: str) -> str:
    return text if re.fullmatch(plain, text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text[1:-1], flags=re.S) if text.startswith('"') else text


def parse(query: str) -> list[Term]:
    if len(query) > MAX_QUERY_CHARS:
        raise BadRequest(f"A query may have {MAX_QUERY_CHARS} characters.")
    if "\0" in query:
        raise BadRequest("A query cannot hold a NUL character.")
    terms, rest = [], query.strip()
    while rest:
        found = _TERM.match(rest)
        if found is None:
            raise BadRequest(f'Cannot read {rest[:40]!r}. Quote a whole value, as in note="two words".')
        name, sign, value, negated = found["name"] or "", found["sign"] or "", found["value"], bool(found["minus"])
        if sign == "=" and name.endswith("!"):
            name, negated = name[:-1], not negated
        terms.append(Term(_unquoted(name), sign, None if (sign, value) == ("=", "*") else _unquoted(value), negated))
        rest = rest[found.end() :]
    if len(terms) > MAX_TERMS:
        raise BadRequest(f"A query may have {MAX_TERMS} terms.")
    return terms


def spell(terms: list[Term]) -> str:
    return " ".join(map(str, terms))


def condition(terms: list[Term]) -> Q:
    return Q(*(~_condition(term) if term.negated else _condition(term) for term in terms))


def _condition(term: Term) -> Q:
    if term.value is None:
        return _labelled(key=term.name)
    if term.sign == "=":
        return _labelled(digest=Label.digest_of(term.name, term.value))
    if not term.sign:
        word = term.value
        return Q(id__startswith=word.lower()) | Q(template_name__icontains=word) | _labelled(value__icontains=word)
    name = term.name.lower()
    if term.sign == ":" and name in _FIELDS:
        alternatives = term.value.split(",")
        if len(alternatives) > MAX_ALTERNATIVES:
            raise BadRequest(f"{name}: takes at most {MAX_ALTERNATIVES} values.")
        return reduce(operator.or_, map(_FIELDS[name], alternatives))
    if term.sign != ":" and name in _MEASURES:
        units, compare = _MEASURES[name]
        return compare(term.sign == ">", _amount(term, units))
    known = _FIELDS if term.sign == ":" else _MEASURES
    raise BadRequest(
        f"{term.name[:40] + term.sign!r} is not a filter. Use {', '.join(each + term.sign for each in known)},"
        " or key=value for metadata."
    )


def _labelled(**lookup: str) -> Q:
    return Q(id__in=Label.objects.filter(**lookup).values("sandbox"))


def _one_of(name: str, choices: dict[str, Q]) -> Callable[[str], Q]:
    def choose(value: str) -> Q:
        # Pages show these words with spaces.
        word = value.lower().replace(" ", "_")
        if word not in choices:
            raise BadRequest(f"{name}:{value[:40]} is not known. Use {', '.join(choices)}.")
        return choices[word]

    return choose


def _started_from(reference: str) -> Q:
    """A name alone matches every tag. A tag matches what was started by it, wherever it points now."""
    # An image's name has colons and capitals of its own.
    whole = Q(template_name__in=[reference, reference.lower()]) | Q(template_id=reference.lower())
    name, tag = names.split(reference)
    if tag is None:
        return whole
    build_id = names.as_build_id(tag)
    tagged = Q(build_id=build_id) if build_id else Q(template_tag=tag)
    if tag == DEFAULT_TAG:
        # The SDKs spell a snapshot's ID as `id:default`.
        tagged |= Q(template_id__in=Snapshot.objects.filter(id=name).values("id"))
    return whole | ((Q(template_name=name) | Q(template_id=name)) & tagged)


def _had_memory_kills(*when: Q) -> Q:
    return Q(id__in=MemoryKill.objects.filter(*when).values("sandbox"))


_HIBERNATED = Q(state__in=AWAKE, gauge__hibernated=True)
_STATES = STANDINGS | {state.value: Q(state=state) for state in State if state not in STANDINGS}
_REASONS = {KILLED: Q(end_reason=Reason.REQUESTED)} | {reason.value: Q(end_reason=reason) for reason in Reason}
_FIELDS: dict[str, Callable[[str], Q]] = {
    "state": _one_of("state", _STATES | {"hibernated": _HIBERNATED}),
    "reason": _one_of("reason", _REASONS),
    "is": _one_of("is", {"fork": Q(parent__isnull=False), "hibernated": _HIBERNATED, "oom": _had_memory_kills()}),
    "template": _started_from,
    "node": lambda value: Q(node__in=Node.objects.filter(Q(name=value) | Q(id=value))),
    "parent": lambda value: Q(parent=value.lower()),
    "id": lambda value: Q(id=value.lower()),
}


def _amount(term: Term, units: dict[str, float]) -> float:
    found = _AMOUNT.fullmatch((term.value or "").lower())
    if found is None or found[2] not in units:
        shown = ", ".join(unit for unit in units if unit and not unit.endswith("b"))
        raise BadRequest(f"{str(term)[:40]!r} needs a number with a unit: {shown}.")
    return float(found[1]) * units[found[2]]


def _beyond(field: str, above: bool, limit: object) -> Q:
    return Q((f"{field}__{'gt' if above else 'lt'}", limit))


def _span(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _LONGEST_S))


def _since(field: str) -> Callable[[bool, float], Q]:
    return lambda above, seconds: _beyond(field, not above, timezone.now() - _span(seconds))


def _resumed(above: bool, seconds: float) -> Q:
    resumes = Event.objects.filter(_since("at")(above, seconds), old_state=State.RESUMING, new_state=State.RUNNING)
    return Q(id__in=resumes.values("sandbox"))


def _idle(above: bool, seconds: float) -> Q:
    quiet = _since("gauge__quiet_since")(above, seconds)
    if not above:
        quiet |= Q(gauge__isnull=False, gauge__quiet_since=None)
    # Nobody knows whether a silent node's sandboxes are still quiet.
    return Q(state__in=AWAKE, node__in=Node.objects.live()) & quiet


def _while_awake(field: str) -> Callable[[bool, float], Q]:
    return lambda above, limit: Q(state__in=AWAKE) & _beyond(field, above, limit)


_MEASURES: dict[str, tuple[dict[str, float], Callable[[bool, float], Q]]] = {
    "age": (_SECONDS, _since("created_at")),
    "ended": (_SECONDS, _since("ended_at")),
    "changed": (_SECONDS, _since("changed_at")),
    "resumed": (_SECONDS, _resumed),
    "oom": (_SECONDS, lambda above, seconds: _had_memory_kills(_since("at")(above, seconds))),
    "left": (_SECONDS, lambda above, s: Q(state__in=AWAKE) & _beyond("end_at", above, timezone.now() + _span(s))),
    "start": (_SECONDS, lambda above, seconds: _beyond("start_ms", above, seconds * 1000)),
    "idle": (_SECONDS, _idle),
    "cpu": ({"": 0.01, "%": 0.01}, _while_awake("gauge__cpu_cores")),
    "memory": (dict(_BYTES), _while_awake("gauge__memory_used_bytes")),
}
