"""A node's right to serve its sandboxes, which it holds only for as long as the control plane says so.

The lease ends here before the control plane may give the node up and start its sandboxes elsewhere. The node is then
fenced: it serves no sandbox and cuts their network, but leaves them running. If the control plane was merely away, the
next heartbeat renews the lease. If the node was given up, the answer names a new epoch, and the sandboxes are ended.
"""

import asyncio
import logging
import math
from collections.abc import Sequence

from aenv_common.protocol.messages import Lease
from hostagent import records
from hostagent.config import NodeFolders
from hostagent.network import host
from hostagent.workers.lease_copy import LOOK_EVERY_S, now_s
from hostagent.workers.worker import Worker

log = logging.getLogger(__name__)

# The firewall's copy of the lease costs a process to renew, so it may fall behind by this share.
_FIREWALL_LAG = 0.1


class NodeLease:
    def __init__(self, folders: NodeFolders, workers: Sequence[Worker], news: asyncio.Event) -> None:
        self._folders = folders
        self._workers = workers
        self._news = news
        self._epoch_path = folders.home / "epoch.json"
        # A reboot removes this file, and also resets the clock and ends the guests that it refers to.
        self._lease_path = folders.run / "lease.json"
        self.epoch = records.load(self._epoch_path, int) or 0
        recorded_s = records.load(self._lease_path, float)
        self._until_s = self._firewall_until_s = math.inf if recorded_s is None else recorded_s
        self.lease_s = None if recorded_s is None else max(recorded_s - now_s(), 0)
        self._tell_workers()

    @property
    def is_held(self) -> bool:
        return now_s() < self._until_s

    async def run(self) -> None:
        was_held = self.is_held
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if was_held != self.is_held:
                was_held = self.is_held
                log.warning("The node serves again" if was_held else "The lease has ended: the node is fenced")

    async def accept(self, lease: Lease, asked_at_s: float) -> None:
        """The lease runs from when it was asked for, since nobody knows how long the answer was under way."""
        if lease.epoch != self.epoch:
            await self.close()
            await self._begin_epoch(lease.epoch)
        elif lease.seconds is None:
            self.lease_s = None
            await self._hold_until(math.inf, lag_s=0)
        else:
            await self._hold_until(asked_at_s + lease.seconds, lag_s=lease.seconds * _FIREWALL_LAG)
            if self.lease_s is None:
                # The control plane gives a node up only once it has heard that the node holds a lease.
                self._news.set()
            self.lease_s = lease.seconds

    async def close(self) -> None:
        await self._hold_until(0, lag_s=0)

    async def _hold_until(self, until_s: float, lag_s: float) -> None:
        self._until_s = until_s
        self._tell_workers()
        if until_s - lag_s <= self._firewall_until_s <= until_s:
            return
        await host.allow_traffic_for(self._folders, None if math.isinf(until_s) else until_s - now_s())
        self._firewall_until_s = until_s
        if math.isinf(until_s):
            self._lease_path.unlink(missing_ok=True)
        else:
            records.save(self._lease_path, until_s)

    async def _begin_epoch(self, epoch: int) -> None:
        """Captures stay: a paused sandbox that never reached the object store is still wanted."""
        await asyncio.gather(*(worker.end_all() for worker in self._workers))
        records.save(self._epoch_path, epoch)
        self.epoch = epoch
        self._tell_workers()
        self._news.set()

    def _tell_workers(self) -> None:
        for worker in self._workers:
            worker.renew_lease(self.epoch, self._until_s)
