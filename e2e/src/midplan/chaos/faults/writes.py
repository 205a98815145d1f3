"""Faults that land at one of the operator's writes, which the proxy holds until they decide."""

import asyncio
import secrets
import signal
from collections.abc import AsyncIterator
from contextlib import suppress

from midplan.base.errors import MidplanError
from midplan.chaos.api_proxy.calls import RESET, Reply, failure
from midplan.chaos.api_proxy.injections import REPLIES, ApiFault
from midplan.chaos.api_proxy.trap import Trap
from midplan.chaos.faults.base import Fault, Harm, Need
from midplan.chaos.points import Point
from midplan.chaos.victim import Missed, Victim
from midplan.cluster.interface import Unsupported
from midplan.kube.resources import PODS
from midplan.kube.transport import Request

TOUCHED = "midplan.dev/touched"
"""The annotation that midplan changes to cause a conflict."""
_OUTAGE, _MOST_FAILURES = 58.0, 20
"""The longest retries of the usual clients are kopf's 54 s. Its handlers try again after 60 s."""
_LAG = 5.0
_GO_PING = 45.0


class WriteFault(Fault):
    needs: tuple[Need, ...] = ("proxy",)
    needs_version = False
    """True if the fault is only for a write that names the version that it expects."""

    def applies_at(self, point: Point) -> bool:
        return point.write is not None

    def inject(self, victim: Victim) -> AsyncIterator[str]:
        assert victim.trap
        return self.spring(victim.trap, victim)

    def spring(self, trap: Trap, victim: Victim) -> AsyncIterator[str]:
        """This is `inject`, with the write that is held."""
        raise NotImplementedError


class ApiError(WriteFault):
    """The write fails with a 500, for long enough to outlast the client library's retries."""

    name = "api-error"
    bug = "a write whose failure is dropped, or a retry that trips over the steps before it"

    async def spring(self, trap: Trap, victim: Victim) -> AsyncIterator[str]:
        reply, clock = REPLIES[ApiFault.ETCD_TIMEOUT], asyncio.get_running_loop().time
        if not trap.call.from_go:  # client-go does not retry a 500.
            repeats, end = iter([reply] * (_MOST_FAILURES - 1)), clock() + _OUTAGE * victim.scale
            trap.on_repeat = lambda: next(repeats, None) if clock() < end else None
        trap.answer(reply)
        yield f"{trap.write} was not applied, and was answered with 500"


class ApiLostReply(WriteFault):
    """The write is applied, and answered with a timeout."""

    name = "api-lost-reply"
    bug = "a retry that makes an object twice, or fails for ever because it is there already"

    async def spring(self, trap: Trap, victim: Victim) -> AsyncIterator[str]:
        await _apply(trap)
        trap.answer(failure(504, "Timeout", "request did not complete within the allotted timeout"))
        yield f"{trap.write} was applied, and was answered with 504"


class KillAtWrite(WriteFault):
    """The write is applied, and the operator is killed before it hears."""

    name = "controller-kill"
    harm = Harm.RESTART
    felt_by_all = True
    needs = ("proxy", "process", "operator")
    bug = "a step that is skipped or taken twice when the operator restarts just after a write"

    async def spring(self, trap: Trap, victim: Victim) -> AsyncIterator[str]:
        cluster, pod = victim.cluster, victim.pod
        await _apply(trap)
        try:
            if victim.shared and pod.controller:
                # A kubelet would wait longer before each restart, so the pod is replaced.
                await _signal(victim, signal.SIGSTOP)
                await cluster.kube.delete(PODS, pod.key, uid=pod.uid, grace=0)
        finally:
            await _signal(victim, signal.SIGKILL)
        proof = await victim.prove_process("gone")
        trap.answer(RESET)
        yield f"{trap.write} was applied, and before its reply {proof}"


class DeleteResource(WriteFault):
    """The user deletes the resource while the write is on its way."""

    name = "delete-resource"
    harm = Harm.DELETION
    bug = "an object that is left behind, or a finalizer that never ends, after an early deletion"

    async def spring(self, trap: Trap, victim: Victim) -> AsyncIterator[str]:
        assert victim.delete_resource
        await victim.delete_resource()
        trap.answer(reply := await trap.apply())
        yield f"the resource was deleted, and then {trap.write} was answered with {reply.status}"


class ApiConflict(WriteFault):
    """Someone else has just changed the object, so the write meets a true 409."""

    name = "api-conflict"
    needs_version = True
    bug = "a conflict that is dropped, or is retried for ever with the same stale object"

    async def spring(self, trap: Trap, victim: Victim) -> AsyncIterator[str]:
        path = trap.call.target.partition("?")[0].removesuffix(f"/{trap.call.place.subresource}")
        touch = {"metadata": {"annotations": {TOUCHED: secrets.token_hex(4)}}}
        merge = "application/merge-patch+json"
        await victim.cluster.kube.request(Request("PATCH", path, body=touch, content_type=merge))
        trap.answer(reply := await trap.apply())
        if reply.status not in (409, 422):  # A JSON patch that tests the version gets 422.
            raise Unsupported(f"{trap.write} names no resourceVersion, so it meets no conflict")
        yield f"the object was changed, and the server answered {trap.write} with {reply.status}"


class WatchLag(WriteFault):
    """The write is applied, and the operator's watches show it five seconds late."""

    name = "watch-lag"
    felt_by_all = True
    bug = "a step that is taken twice, because the cache does not show the first time yet"

    async def spring(self, trap: Trap, victim: Victim) -> AsyncIterator[str]:
        assert victim.proxy
        seconds = _LAG * victim.scale
        with victim.proxy.lagging(lambda call: call.pod_uid == victim.pod.uid) as lag:
            trap.answer(await _apply(trap))
            await asyncio.sleep(seconds)
        if not lag.chunks:
            raise Unsupported(f"no watch of the operator had an event after {trap.write} this time")
        yield f"{trap.write} was applied, and the operator's watches were held for {seconds:g}s"


class ApiStall(WriteFault):
    """The write's connection goes silent. It is slow, so a sweep runs it only when asked."""

    name = "api-stall"
    harm = Harm.STALL
    felt_by_all = True  # The operator may have only one worker.
    patience = 420.0  # kopf gives up on a request after five minutes, and retries a minute later.
    bug = "a call to the API server with no deadline, which waits for ever on a dead connection"

    async def spring(self, trap: Trap, victim: Victim) -> AsyncIterator[str]:
        if trap.call.from_go:
            # Without the proxy it would speak HTTP/2, whose pings find a silent connection.
            await asyncio.sleep(_GO_PING)
            trap.answer(RESET)
        yield f"{trap.write} was not applied, and was never answered"


async def _signal(victim: Victim, which: signal.Signals) -> None:
    with suppress(MidplanError):  # Another trial may have killed it just now.
        await victim.cluster.signal(victim.pod, which)


async def _apply(trap: Trap) -> Reply:
    if (reply := await trap.apply()).status >= 300:
        trap.answer(reply)
        raise Missed(f"the server refused {trap.write} with {reply.status}")
    return reply
