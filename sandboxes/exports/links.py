"""What an export is to hold, and the signed token that lets its bearer fetch it."""

from collections.abc import Iterable
from datetime import timedelta

import msgspec
from django.core import signing

from aenv_common.api.errors import BadRequest, Forbidden
from sandboxes.models import Snapshot
from templates_app.models import Build

SALT = "sandboxes.exports.1"
LIFETIME = timedelta(minutes=10)


class Order(msgspec.Struct, frozen=True, array_like=True):
    team_id: str
    # The API key that asked. The link ends with it.
    key_id: str
    snapshot_id: str
    # The sandbox's variables to include, by their places among its sorted names, since a URL is short and gets logged.
    kept_places: list[int]


def order_for(snapshot: Snapshot, key_id: str, kept_names: Iterable[str]) -> Order:
    places = {name: place for place, name in enumerate(sorted(snapshot.env))}
    if unknown := sorted(set(kept_names) - places.keys()):
        raise BadRequest(f"The snapshot has no variable {unknown[0][:140]!r} to keep. Leave it out.")
    return Order(str(snapshot.team_id), key_id, snapshot.id, sorted({places[name] for name in kept_names}))


def token_for(order: Order) -> str:
    return signing.dumps(msgspec.to_builtins(order), salt=SALT, compress=True)


def order_in(token: str) -> Order:
    try:
        return msgspec.convert(signing.loads(token, salt=SALT, max_age=LIFETIME), Order)
    except signing.BadSignature:
        raise Forbidden("The export link is not valid, or is over 10 minutes old. Ask for a new one.") from None


def variables_of(snapshot: Snapshot, order: Order) -> dict[str, str]:
    """The template's. Those given to a sandbox often hold credentials, so each is included only on request."""
    env = Build.objects.filter(id__in=[snapshot.build_id]).values_list("env", flat=True).first()
    if env is None:
        # With the template gone, nothing tells its variables from the sandbox's.
        env = {name: value for name, value in snapshot.env.items() if name == "PATH"}
    names = sorted(snapshot.env)
    return env | {names[place]: snapshot.env[names[place]] for place in order.kept_places}
