"""Proof that a runner has stopped.

A container's end, as its runtime reported it, is proof. Silence is not, because a runner that is
cut off goes on applying. Between the two lie signs, such as a deleted Node, that are nearly always
right. A sign counts once the runner's Lease has also run out, since a runner that was still alive
has stopped tofu by then. The Lease alone does not count, since a frozen runner cannot stop tofu.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from midplan.base.lease import Observer
from midplan.kube import Client, Conflict, Key, Node, Pod
from midplan.kube.models import StateDetail
from midplan.kube.resources import LEASES, NODES
from midplan.runtime import Change, Informer

from ..resource.status import CallRecord
from ..run.locks import PROOF_POLL
from ..run.pod_status import STATUS_UNKNOWN, termination

MAX_CACHED = 512
LONGEST_GAP = 0.75
"""A kubelet renews its Lease after a quarter of its duration. A gap of this much is an outage."""


@dataclass(frozen=True)
class Proof:
    why: str
    at: float | None = None  # This is when it stopped, on its node's clock.
    exit_code: int | None = None


@dataclass
class _Heartbeats:
    latest: float
    unbroken_since: float | None = None


class Fencing:
    """Pod exits, heartbeats and renewals are cached in memory. Losing the cache in a restart
    delays an unlock, but never makes one unsafe. `clock` must be monotonic."""

    def __init__(
        self, kube: Client, pods: Informer[Pod], delay: float, clock: Callable[[], float]
    ) -> None:
        self.poll_interval = min(delay / 3, PROOF_POLL)  # Polling must not miss heartbeats.
        self._delay = delay
        self._kube = kube
        self._clock = clock
        self._terminated: dict[str, StateDetail] = {}
        self._heartbeats: dict[str, _Heartbeats] = {}
        self._leases: dict[str, Observer] = {}
        pods.on_change(self._cache_exit)

    async def proof(
        self, namespace: str, record: CallRecord, pod: Pod | None, *, force_unlock: bool = False
    ) -> Proof | None:
        """`pod` is the record's pod, or None if it no longer exists. `force_unlock` means that a
        person says it has stopped. That is one more sign, and enough if it held no Lease."""
        reports = [pod and termination(pod), self._terminated.get(record.pod_uid)]
        if ended := next((r for r in reports if r and r.reason != STATUS_UNKNOWN), None):
            # The API rounds this time down to a whole second.
            at = ended.finished_at.timestamp() + 1 if ended.finished_at else None
            return Proof(f"its container exited with code {ended.exit_code}", at, ended.exit_code)
        claim = "spec.tfstate.forceUnlock vouches that it stopped" if force_unlock else ""
        if not record.lease_seconds:
            return Proof(claim) if claim else None
        lease = Key(namespace, record.pod)
        # The Lease is read even with no sign, so that its time is already running when one comes.
        seen = await self._observe(lease, record.pod_uid, record.lease_seconds)
        sign = claim or await self._sign(record, pod, status_unknown=any(reports))
        if sign and await self._revoke(lease, record.pod_uid, seen):
            return Proof(f"{sign}, and its Lease ran out")
        return None

    async def _sign(self, record: CallRecord, pod: Pod | None, *, status_unknown: bool) -> str:
        if status_unknown:
            return f"its kubelet reports {STATUS_UNKNOWN}"
        raw = await self._kube.find(NODES, Key("", record.node))
        if raw is None:
            return f"its node {record.node} was deleted"
        node = Node.model_validate(raw)
        if node.out_of_service:
            return f"its node {record.node} is out of service"
        if not node.ready:  # A kubelet sends heartbeats even if its container runtime is down.
            self._heartbeats.pop(record.pod_uid, None)
        elif pod is None and await self._node_has_had_time(record):
            return f"its node {record.node} has been Ready since the pod was deleted"
        return ""

    async def _observe(self, key: Key, pod_uid: str, duration: float) -> Observer:
        lease = await self._kube.find(LEASES, key)
        version, now = lease["metadata"]["resourceVersion"] if lease else None, self._clock()
        before = self._leases.get(pod_uid) or Observer(duration, version, now)
        seen = self._leases[pod_uid] = before.saw(version, now)
        _forget_oldest(self._leases)
        return seen

    async def _revoke(self, key: Key, pod_uid: str, seen: Observer) -> bool:
        """Deletes an expired Lease, so that it cannot be renewed. Returns True if it is gone."""
        if not seen.has_run_out(self._clock()):
            return False
        if seen.version is None:
            return True
        try:
            # If something else has just deleted it, it may have been renewed first.
            deleted = await self._kube.delete(LEASES, key, version=seen.version)
        except Conflict:  # The runner has just renewed it.
            return False
        if deleted:
            self._leases[pod_uid] = Observer(seen.duration, None, since=-math.inf)
        return deleted

    async def _node_has_had_time(self, record: CallRecord) -> bool:
        """A force-deleted pod's processes live until its kubelet hears of it, and then through
        their grace period. So count unbroken heartbeats that came after the pod went, on the
        node's own clock: a node that has just come back has not killed anything yet."""
        lease = await self._kube.find(LEASES, Key("kube-node-lease", record.node))
        if not lease or not (renewed := lease["spec"].get("renewTime")):
            return False
        latest = datetime.fromisoformat(renewed).timestamp()
        seen = self._heartbeats.setdefault(record.pod_uid, _Heartbeats(latest))
        _forget_oldest(self._heartbeats)
        gap, seen.latest = latest - seen.latest, latest
        unbroken = 0 < gap <= LONGEST_GAP * lease["spec"].get("leaseDurationSeconds", 40)
        if gap and (seen.unbroken_since is None or not unbroken):
            seen.unbroken_since = latest
        since = seen.unbroken_since
        return since is not None and latest - since >= record.grace_seconds + self._delay

    def _cache_exit(self, change: Change[Pod]) -> None:
        # A gracefully deleted pod reports its end just before it goes, too briefly to be read.
        if not (pod := change.new or change.old):
            return
        known = self._terminated.get(pod.uid)
        if known and known.reason != STATUS_UNKNOWN:
            return  # An exit stands, even if the kubelet later loses track of the container.
        if ended := termination(pod):
            self._terminated[pod.uid] = ended
            _forget_oldest(self._terminated)
        else:
            self._terminated.pop(pod.uid, None)


def _forget_oldest(memory: dict[str, Any]) -> None:
    if len(memory) > MAX_CACHED:
        del memory[next(iter(memory))]
