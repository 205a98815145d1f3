"""The runner's Lease: its promise to stop writing state if it is cut off from the API server.

`midplan.base.lease` has the protocol. The pod owns the Lease, so the two are deleted together.
"""

import asyncio
import math
import signal
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import quote

import structlog

from midplan.base.lease import Holder
from midplan.proto.v1.runner_pb2 import Failure, LeaseTerms
from midplan.runner.api_server import ApiError, ApiServer, Json, find_api_server
from midplan.runner.failures import FailureError, bad_input
from midplan.runner.jobs import is_set_within, wait_for_any
from midplan.runner.process import Process

log = structlog.get_logger()

_FIRST_TRY_SECONDS = 5.0
_LONGEST_TRY_SECONDS = 10.0
_MAX_SECONDS = 2**31 - 1


class Lease:
    """Renews the Lease, and stops tofu if renewal fails. A Lease never acquired stops nothing."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.must_interrupt = asyncio.Event()
        self.must_kill = asyncio.Event()
        self.paused = asyncio.Event()
        """This is set while an Apply waits for the Lease, with its state in memory."""
        self.pauses = 0
        self.lapses = 0
        """How many times `must_interrupt` has been set."""
        self.problem = "it was not asked to hold one"
        """Why the latest try to take or renew the Lease failed."""
        self._env = env
        self._terms = LeaseTerms()
        self._requested = asyncio.Event()
        self._tried = asyncio.Event()
        self._may_work = asyncio.Event()
        self._revoked = asyncio.Event()
        self._holder: Holder | None = None
        self._uid = ""

    @property
    def seconds(self) -> float:
        """The Lease's duration, or 0 if it has never been held."""
        return self._holder.duration if self._holder else 0.0

    @property
    def lapse(self) -> str:
        return f"the runner could not renew its Lease ({self.problem})"

    def request(self, terms: LeaseTerms) -> None:
        """Later terms are ignored, because the controller may have recorded the first ones."""
        named = terms.namespace and terms.pod_name and terms.pod_uid
        if not (named and 0 < terms.seconds <= _MAX_SECONDS):
            raise bad_input("a Lease needs the pod's namespace, name and UID, and a duration")
        if not self._requested.is_set():
            self._terms, self.problem = terms, "the API server has not answered"
            self._requested.set()

    async def wait_for_first_attempt(self) -> None:
        """The controller may rely on the Lease only once it has been told that it is held."""
        if self._requested.is_set():
            await is_set_within(self._tried, _FIRST_TRY_SECONDS)

    def require(self) -> None:
        """Raises unless a command that writes state may start."""
        if self._holder and self._holder.duty(_now()) != "work":
            raise FailureError(Failure.LEASE_LAPSED, self.lapse)

    async def kill_at_lapse(self, tofu: Process) -> None:
        await self.must_kill.wait()
        tofu.send(signal.SIGKILL)

    async def pause_at_lapse(self, tofu: Process) -> None:
        """Stops all of an Apply's work, but keeps the state that only tofu's memory may hold.

        When the API server is out, tofu's own writes hang, so it cannot heed an interrupt. Paused,
        it does no more than a killed tofu would, and it goes on only under a renewed Lease.
        """
        try:
            while True:
                await self.must_kill.wait()
                tofu.send(signal.SIGSTOP)
                self.pauses += 1
                await tofu.kill_helpers()
                self.paused.set()
                await wait_for_any(self._may_work, self._revoked)
                self.paused.clear()
                if self._revoked.is_set():
                    tofu.send(signal.SIGKILL)
                    return
                tofu.send(signal.SIGCONT)
        finally:
            self.paused.clear()

    async def run(self) -> None:
        """Runs for as long as the runner does."""
        await self._requested.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._enforce())
            await self._renew_regularly()
            log.warning("lease.refused", cause=self.problem)
            self._tried.set()

    async def _enforce(self) -> None:
        """Polls the clock, because the event loop's timers stop while the machine is suspended."""
        while True:
            self._signal_duty()
            await asyncio.sleep(min(self._terms.seconds / 100, 1.0))

    def _signal_duty(self) -> None:
        duty = self._holder.duty(_now()) if self._holder else "work"
        if duty == "work":
            self.must_interrupt.clear()
            self.must_kill.clear()
            self._may_work.set()
        elif not self.must_interrupt.is_set():
            log.error("lease.lapsed", cause=self.problem)
            self.lapses += 1
            self._may_work.clear()
            self.must_interrupt.set()
        if duty == "kill":
            self.must_kill.set()

    async def _renew_regularly(self) -> None:
        """Returns only if this pod can never hold the Lease."""
        if (server := await asyncio.to_thread(find_api_server, self._env)) is None:
            self.problem = "its pod has no service account token"
            return
        seconds = self._terms.seconds
        period = min(seconds / 20, _LONGEST_TRY_SECONDS)
        while True:
            sent_at = _now()
            try:
                await self._renew(server)
            except ApiError as error:
                if error.status == 403 and self._holder is None:
                    self.problem = "its account may not get, create and update Leases"
                    return
                if error.status == 404 and self._holder:
                    self._revoked.set()
                self.problem = str(error)
                log.warning("lease.not_renewed", cause=self.problem)
            else:
                self._holder = (self._holder or Holder(seconds, sent_at)).renewed(sent_at)
                self.problem = "it was paused, or the API server was slow"
                self._signal_duty()
            # After a failure, Upload goes on waiting only if the next attempt comes soon enough.
            if self._holder or period > _FIRST_TRY_SECONDS:
                self._tried.set()
            await asyncio.sleep(sent_at + period - _now())

    async def _renew(self, server: ApiServer) -> None:
        """Even a new Lease is read and updated, which proves that the account may do both."""
        terms = self._terms
        leases = f"/apis/coordination.k8s.io/v1/namespaces/{quote(terms.namespace, '')}/leases"
        path = f"{leases}/{quote(terms.pod_name, '')}"
        # The controller revokes a Lease by deleting it, so one that was held is never recreated.
        if self._holder is None:
            try:
                await self._request(server, "POST", leases, self._manifest())
            except ApiError as error:
                if error.status != 409:  # A conflict means that an earlier attempt created it.
                    raise
        lease = await self._request(server, "GET", path)
        if not (isinstance(lease, dict) and (uid := lease.get("metadata", {}).get("uid"))):
            raise ApiError(0, "the answer was not a Lease")
        if self._holder and uid != self._uid:
            raise ApiError(404, "the Lease was deleted")
        self._uid = uid
        await self._request(server, "PUT", path, lease | {"spec": self._manifest()["spec"]})

    async def _request(
        self, server: ApiServer, method: str, path: str, body: Json | None = None
    ) -> Json:
        timeout = min(self._terms.seconds / 10, _LONGEST_TRY_SECONDS)
        return await asyncio.to_thread(server.request, method, path, body, timeout)

    def _manifest(self) -> Json:
        terms = self._terms
        owner = {"apiVersion": "v1", "kind": "Pod", "name": terms.pod_name, "uid": terms.pod_uid}
        return {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": terms.pod_name, "ownerReferences": [owner | {"controller": True}]},
            "spec": {
                "holderIdentity": terms.pod_name,
                "leaseDurationSeconds": math.ceil(terms.seconds),
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }


def _now() -> float:
    """Unlike the monotonic clock, this one counts the time that the machine spends suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
