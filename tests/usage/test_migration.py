import subprocess
import sys

import pytest

from tests.support.instance import plain_environment

UPGRADE = """
import django
django.setup()
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from sandboxes.models.usage import SandboxUsage
from sandboxes.usage import prices
from sandboxes.usage.ledger import Sums

before = [("sandboxes", "0015_quota_tally"), ("templates_app", "0001_initial")]
old = MigrationExecutor(connection).migrate(before).apps.get_model
node = old("sandboxes.Node").objects.create(name="n")
old("sandboxes.NodePrice").objects.create(node=node, tariff='["1200", "USD", "720"]')
store = dict(currency="CNY", gib_month="1E+1", thousand_reads="0.5", thousand_writes="0", gib_read="0")
old("sandboxes.Books").objects.create(pk=1, store_price=store)
for name in (old("templates_app.Template").objects.create(name="swe").id, "base"):
    SandboxUsage.objects.create(span=60, start=0, sandbox_id=name, template=name, **Sums()._asdict())

call_command("migrate", verbosity=0, skip_checks=True)
for owner in (node.id, prices.STORE):
    for since, price in prices.history_of(owner).prices.items():
        print(price, prices.from_when(since))
print(*sorted(SandboxUsage.objects.values_list("template", flat=True)))
"""


@pytest.mark.slow
def test_prices_without_dates_hold_from_the_start_and_builds_get_their_names(tmp_path, pytestconfig):
    env = plain_environment() | {"AENV_DATA_DIR": str(tmp_path), "DJANGO_SETTINGS_MODULE": "aenv_site.settings"}
    done = subprocess.run(
        [sys.executable, "-c", UPGRADE], env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [
        "1200 USD for 720 hours from the start",
        "10 CNY a GiB-month, 0.5 for 1,000 reads, 0 for 1,000 writes and 0 a GiB read from the start",
        "base swe (build)",
    ], done.stderr
