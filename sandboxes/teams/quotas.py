"""A team's limits on what it runs at once. Paused sandboxes, and those of template builds, do not count."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from django.db import connection, transaction

from aenv_common.api.errors import ApiError
from aenv_common.protocol.messages import Machine
from sandboxes.models import Team
from sandboxes.states import GONE, State

COUNTED = [state for state in State if state not in (State.PAUSED, *GONE)]
# Triggers keep the tally: see the migration `0015_quota_tally`. It is one statement, so that it reads one moment.
_USED = f"""
    SELECT sandboxes, cpu_count, memory_mib FROM sandboxes_tally WHERE team_id = %s
    UNION ALL
    SELECT -1, -cpu_count, -memory_mib FROM sandboxes_sandbox
    WHERE id = %s AND NOT hidden AND state IN ({", ".join(f"'{state}'" for state in COUNTED)})
"""


class Quota(NamedTuple):
    # The resource, in the plural, such as "vCPUs".
    what: str
    used: int
    limit: int | None


def quotas_of(team: Team, excluding: str | None = None) -> list[Quota]:
    """`excluding` is the ID of one of the team's sandboxes."""
    with connection.cursor() as cursor:
        cursor.execute(_USED, [team.pk.hex, excluding])
        count, cpus, mib = map(sum, zip((0, 0, 0), *cursor.fetchall(), strict=True))
    return [
        Quota("sandboxes", count, team.max_sandboxes),
        Quota("vCPUs", cpus, team.max_cpu_count),
        Quota("MiB of memory", mib, team.max_memory_mib),
    ]


def check_room(team: Team, machine: Machine, count: int, excluding: str | None = None) -> None:
    if not team.has_quota:
        return
    wanted = (count, count * machine.cpu_count, count * machine.memory_mib)
    for quota, more in zip(quotas_of(team, excluding), wanted, strict=True):
        if quota.limit is not None and quota.used + more > quota.limit:
            # Callers written for E2B look for "maximum number of concurrent", and take it to mean sandboxes.
            reached = "the maximum number of concurrent" if quota.what == "sandboxes" else "its quota of"
            raise ApiError(
                429,
                f"Team {team.name!r} would exceed {reached} {quota.what} ({quota.limit}): {quota.used} in use, and"
                f" {more} more asked for. Pause or kill some sandboxes, or have an operator raise the quota.",
                error_code="quota_exceeded",
                headers={"Retry-After": "1"},
            )


@contextmanager
def admitting(team: Team, machine: Machine, count: int = 1, excluding: str | None = None) -> Iterator[None]:
    """The block writes the rows that take up the room. Without a quota this costs no query."""
    if not team.has_quota:
        yield
        return
    with transaction.atomic():
        # The lock serialises a team's admissions, so that two cannot both take its last room.
        check_room(Team.objects.select_for_update(no_key=True).get(pk=team.pk), machine, count, excluding)
        yield
