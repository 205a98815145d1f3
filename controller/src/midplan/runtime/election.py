"""Leader election on a Lease.

Expiry is timed on the local clock. The Lease's timestamps are only checked for change, so the
replicas' clocks need not agree.
"""

import asyncio
import math
import os
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

import structlog

from midplan.base.errors import MidplanError
from midplan.kube import Client, Conflict, Json, Key, NotFound
from midplan.kube.models import timestamp
from midplan.kube.resources import LEASES

log = structlog.get_logger()


class LeadershipLost(MidplanError):
    pass


def _identity() -> str:
    """Starts with the pod's name, so that a person can find the leader.

    The hostname is only a fallback, because it may be the node's.
    """
    return f"{os.environ.get('POD_NAME') or socket.gethostname()}_{secrets.token_hex(4)}"


@dataclass(frozen=True)
class Election:
    """The default duration gives client-go's 15 s lease, 10 s renew deadline and 2 s retry."""

    lease: Key
    duration: float = 15.0
    identity: str = field(default_factory=_identity)

    @property
    def renew_deadline(self) -> float:
        return self.duration * 2 / 3

    @property
    def retry_period(self) -> float:
        return self.duration * 2 / 15


class Elector:
    def __init__(self, kube: Client, election: Election) -> None:
        self._kube = replace(kube, timeout=election.renew_deadline)
        self._election = election
        self._clock = asyncio.get_running_loop().time
        self._lease: Json | None = None
        self._changed_at = 0.0
        self._leads_until = -math.inf

    @property
    def leading(self) -> bool:
        return self._clock() < self._leads_until

    def check(self) -> None:
        """Raises LeadershipLost unless this replica leads.

        It reads the clock and not a flag, because a process that was frozen may resume its work
        before `hold` wakes up.
        """
        if not self.leading:
            raise LeadershipLost(f"this replica does not hold the Lease {self._election.lease}")

    async def acquire(self) -> None:
        while not await self._attempt(self._clock() + self._election.renew_deadline):
            await asyncio.sleep(self._election.retry_period)
        log.info("leader.elected", identity=self._election.identity)

    async def hold(self) -> None:
        """Renews the Lease until it is cancelled, or raises LeadershipLost."""
        while True:
            await asyncio.sleep(min(self._election.retry_period, self._leads_until - self._clock()))
            self.check()
            await self._attempt(self._leads_until)

    async def release(self) -> None:
        """Gives up the Lease, unless a successor holds it already.

        Call it only after all of the leader's work has stopped.
        """
        if not self.leading:
            return
        self._leads_until = -math.inf
        try:
            async with asyncio.timeout(self._election.renew_deadline):
                lease = await self._kube.get(LEASES, self._election.lease)
                if lease["spec"].get("holderIdentity") == self._election.identity:
                    spec = lease["spec"] | {"holderIdentity": "", "leaseDurationSeconds": 1}
                    await self._kube.update(LEASES, lease | {"spec": spec})
        except (MidplanError, TimeoutError) as error:
            log.warning("leader.release_failed", error=str(error) or "timed out")

    async def _attempt(self, deadline: float) -> bool:
        # The term counts from before the request, because the write may commit at once and be
        # answered late.
        began = self._clock()
        try:
            async with asyncio.timeout_at(deadline):
                won = await self._take_or_renew()
        except (MidplanError, TimeoutError) as error:
            log.warning("leader.attempt_failed", error=str(error) or "timed out")
            return False
        self._leads_until = began + self._election.renew_deadline if won else -math.inf
        return won

    async def _take_or_renew(self) -> bool:
        if self.leading and self._lease:
            with suppress(Conflict, NotFound):
                self._observe(await self._kube.update(LEASES, self._claim(self._lease)))
                return True
        lease = await self._kube.find(LEASES, self._election.lease)
        if lease is None:
            # The holder of a deleted Lease may not know of the deletion, so the last term that this
            # replica saw must still run out.
            if self._held_by_another():
                return False
            metadata = self._election.lease._asdict()
            self._observe(await self._kube.create(LEASES, self._claim({"metadata": metadata})))
        else:
            self._observe(lease)
            if self._held_by_another():
                return False
            self._observe(await self._kube.update(LEASES, self._claim(lease)))
        return not self._held_by_another()

    def _observe(self, lease: Json) -> None:
        if self._lease is None or self._lease["spec"] != lease["spec"]:
            self._changed_at = self._clock()
        self._lease = lease

    def _held_by_another(self) -> bool:
        spec = self._lease["spec"] if self._lease else {}
        expires = self._changed_at + spec.get("leaseDurationSeconds", 0)
        ours_or_free = (self._election.identity, "", None)
        return spec.get("holderIdentity") not in ours_or_free and self._clock() < expires

    def _claim(self, lease: Json) -> Json:
        spec, now = lease.get("spec", {}), timestamp(time.time(), micro=True)
        if spec.get("holderIdentity") != self._election.identity:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        ours = {
            "holderIdentity": self._election.identity,
            "leaseDurationSeconds": math.ceil(self._election.duration),
            "renewTime": now,
        }
        return lease | {"spec": spec | ours}
