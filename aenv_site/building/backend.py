"""The implementation of `templates_app.backend.Backend`."""

import errno

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from aenv_site.building import config
from aenv_site.building.pipeline import Pipeline
from aenv_site.building.workshop import open_workshop
from aenv_site.provision import ProvisionError
from hostagent.messages import Machine
from hostagent.storage.errors import StorageError
from sandboxes import limits, snapshots
from sandboxes.models import Team
from templates_app.errors import BadRequest, BuildError
from templates_app.jobs import Job


class Backend:
    def check_size(self, machine: Machine) -> None:
        if machine.cpu_count > limits.MAX_CPU_COUNT:
            raise BadRequest(f"cpuCount must be at most {limits.MAX_CPU_COUNT}.")
        if not limits.MIN_MEMORY_MIB <= machine.memory_mib <= limits.MAX_MEMORY_MIB:
            raise BadRequest(f"memoryMB must be from {limits.MIN_MEMORY_MIB} to {limits.MAX_MEMORY_MIB}.")

    def run(self, job: Job) -> None:
        try:
            chosen = config.load()
            job.limit_time(chosen.build_timeout_s * settings.AENV_TIMEOUT_SCALE)
            with open_workshop(job, chosen) as workshop:
                Pipeline(job, chosen, workshop).run()
        except (ImproperlyConfigured, ProvisionError, StorageError) as error:
            raise BuildError(str(error)) from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise BuildError("The server's disk is full. Have the operator make room, then build again.") from error

    def delete_snapshot(self, team: Team, reference: str) -> bool:
        return snapshots.delete_named(team, reference)
