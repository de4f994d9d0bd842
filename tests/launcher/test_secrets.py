"""What a start may issue or undo, and what it says about that."""

import errno
from pathlib import Path

import pytest
from django.utils import timezone

from aenv_common.settings import ConfigError
from aenv_site.launcher import control
from aenv_site.setting_values import stored_secret
from sandboxes.models import ApiKey, AuditEntry, Node
from sandboxes.teams import bootstrap


def actions():
    return list(AuditEntry.objects.order_by("id").values_list("action", flat=True))


def test_a_key_that_replaces_a_revoked_one_is_announced_and_recorded(db, tmp_path):
    said, path = [], tmp_path / "api_key"
    first = bootstrap.ensure_first_key(path, said.append)
    assert (bootstrap.ensure_first_key(path, said.append), said) == (first, [])
    ApiKey.objects.all().delete()
    assert bootstrap.ensure_first_key(path, said.append) != first
    assert (len(said), "new operator's key" in said[0], actions()) == (1, True, ["key.create"] * 2)


def test_init_does_not_bring_a_revoked_key_back(db, tmp_path):
    chosen = "e2b_" + "1" * 40
    assert bootstrap.issue_first_key(tmp_path / "api_key", chosen) == chosen
    ApiKey.objects.all().delete()
    assert bootstrap.issue_first_key(tmp_path / "api_key", chosen) is None
    assert not ApiKey.objects.exists()


def test_undoing_a_drain_or_a_revocation_is_announced(db, tmp_path):
    said, node = [], Node.objects.create(name="local")
    control.readmit("local", tmp_path / "credentials", said.append)
    assert said == []
    Node.objects.update(draining=True, revoked_at=timezone.now())
    control.readmit("local", tmp_path / "credentials", said.append)
    node.refresh_from_db()
    assert ("drained" in said[0], "revoked" in said[1]) == (True, True)
    assert (node.draining, actions()) == (False, ["node.undrain"])


def test_a_secret_is_made_once_and_never_without_its_folder(tmp_path):
    made = stored_secret(tmp_path / "secret")
    assert (len(made), stored_secret(tmp_path / "secret")) == (64, made)
    assert stored_secret(tmp_path / "missing" / "secret") == ""


def test_a_secret_that_cannot_be_read_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    with pytest.raises(ConfigError, match="is empty"):
        stored_secret(tmp_path / "empty")
    with pytest.raises(ConfigError, match="Not a directory"):
        stored_secret(tmp_path / "empty" / "secret")

    def denied(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    # No mode keeps root out.
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="Permission denied"):
        patch.setattr(Path, "stat", denied)
        stored_secret(tmp_path / "secret")
