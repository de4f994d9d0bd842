"""Fills the machine's cache with the large things that tests need, all at once, while the first tests run.

Each test still asks the cache for what it needs, and waits there for an entry that is being built.
"""

import os
from concurrent.futures import ThreadPoolExecutor

from aenv_site.emulation import system
from aenv_site.provision import host, parts
from aenv_site.provision.recipes import images
from tests.cluster import services
from tests.compose import databases
from tests.gateway import clients
from tests.provision import firecracker_binaries
from tests.storage import seaweed
from tests.support.instance import base_store


def _for_gvisor():
    parts.ensure_parts("gvisor", print)
    images.ensure_image("code-interpreter-v1", print)


def _for_firecracker():
    os.environ.update(firecracker_binaries.ensure())
    parts.ensure_parts("firecracker", print)
    system.prepare(print)


def _servers_and_clients():
    for ensure in (services.ensure_programs, seaweed.ensure, clients.old_sdk, clients.node_modules, databases.ensure):
        ensure()


def main():
    host.ensure_packages(False, print)
    with ThreadPoolExecutor() as threads:
        base = threads.submit(base_store)
        others = [threads.submit(job) for job in (_for_gvisor, _servers_and_clients)]
        # Firecracker's tests run last, so its parts leave the CPU to the base image, which every instance waits for.
        base.result()
        _for_firecracker()
        for job in others:
            job.result()


if __name__ == "__main__":
    main()
