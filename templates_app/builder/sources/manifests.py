"""The manifests that a team has fetched. Registries count a manifest's GET against a quota, and not its HEAD.

A known manifest is used only after its registry has confirmed the digest, to this team's login.
"""

from datetime import timedelta
from typing import Any

from django.utils import timezone

from templates_app.builder.sources.references import Reference
from templates_app.models import KnownManifest

# A manifest of 512 layers has about 100 KiB.
MAX_KEPT_BYTES = 256 << 10
FORGET_AT_ONCE = 5000


def was_fetched(team_id: Any, reference: Reference) -> bool:
    return KnownManifest.objects.filter(team=team_id, reference=str(reference)).exists()


def find(team_id: Any, digest: str) -> bytes | None:
    content = KnownManifest.objects.filter(team=team_id, digest=digest).values_list("content", flat=True)[:1]
    return bytes(content[0]) if content else None


def keep(team_id: Any, reference: Reference, digest: str, content: bytes) -> None:
    if len(content) <= MAX_KEPT_BYTES:
        KnownManifest.objects.bulk_create(
            [KnownManifest(team_id=team_id, reference=str(reference), digest=digest, content=content)],
            update_conflicts=True,
            unique_fields=["team", "reference"],
            update_fields=["digest", "content", "used_at"],
        )


def forget(unused_for: timedelta) -> None:
    unused = KnownManifest.objects.filter(used_at__lt=timezone.now() - unused_for)
    unused.filter(pk__in=list(unused.values_list("pk", flat=True)[:FORGET_AT_ONCE])).delete()
