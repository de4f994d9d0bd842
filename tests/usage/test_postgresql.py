import subprocess
import sys

import pytest

from tests.cluster.services import Postgres
from tests.support.instance import plain_environment


@pytest.mark.slow
def test_roll_ups_pass_one_that_is_stuck_and_concurrent_ones_count_everything_once(tmp_path, pytestconfig):
    code = "import django; django.setup(); from tests.usage import at_once; at_once.run()"
    with Postgres() as postgres:
        env = plain_environment() | {
            "AENV_DATABASE_URL": postgres.new_database(),
            "AENV_DATA_DIR": str(tmp_path),
            "DJANGO_SETTINGS_MODULE": "aenv_site.settings",
        }
        subprocess.run([sys.executable, "-c", code], env=env, cwd=pytestconfig.rootpath, check=True, timeout=240)
