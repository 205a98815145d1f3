"""Proof that a runner has stopped.

A container's end, as its runtime reported it, is proof. Silence is not, because a runner that is
cut off goes on applying. Between the two lie signs, such as a deleted Node, that are nearly always
right. A sign counts once the runner's Lease has also run out, since a runner that was still alive
has stopped tofu by then. The Lease alone does not count, since a frozen runner cannot stop tofu.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from midplan.base.lease import Observer
from midplan.controller.terraform.api import CallRecord
from midplan.controller.terraform.pod_state import STATUS_UNKNOWN, termination
from midplan.kube import Client, Conflict, Key, Node, Pod
from midplan.kube.models import StateDetail
from midplan.kube.resources import LEASES, NODES
from midplan.runtime import Change, Informer

REMEMBERED = 512
LONGEST_GAP = 0.75
"""Of a node's Lease, which its kubelet renews every quarter. A longer gap was an absence."""


@dataclass(frozen=True)
class Proof:
    why: str
    at: float | None = None
    """When it stopped, on its node's clock, if that is known."""
    exit_code: int | None = None


@dataclass
class _Heartbeats:
    latest: float
    unbroken_since: float | None = None


class Fencing:
    """Pod exits, heartbeats and renewals are remembered in memory alone. Losing them in a restart
    delays an unlock, but never makes one unsafe."""

    def __init__(
        self,
        kube: Client,
        pods: Informer[Pod],
        delay: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.look_every = min(delay / 3, 2.0)  # often enough to see no gap in healthy heartbeats
        self._delay = delay
        self._kube = kube
        self._clock = clock
        self._terminated: dict[str, StateDetail] = {}
        self._heartbeats: dict[str, _Heartbeats] = {}
        self._leases: dict[str, Observer] = {}
        pods.on_change(self._notice)

    async def proof(
        self, namespace: str, record: CallRecord, pod: Pod | None, *, vouched: bool = False
    ) -> Proof | None:
        """`pod` is the record's pod, or None if it no longer exists. `vouched` is a person's word
        that it has stopped, which is one more sign, and is enough if the runner held no Lease."""
        reports = [pod and termination(pod), self._terminated.get(record.pod_uid)]
        if ended := next((r for r in reports if r and r.reason != STATUS_UNKNOWN), None):
            # The API keeps whole seconds.
            at = ended.finished_at.timestamp() + 1 if ended.finished_at else None
            return Proof(f"its container exited with code {ended.exit_code}", at, ended.exit_code)
        word = "spec.tfstate.forceUnlock vouches that it stopped" if vouched else ""
        if not record.lease_seconds:
            return Proof(word) if word else None
        lease = Key(namespace, record.pod)
        # The Lease is read even with no sign, so that its time is already running when one comes.
        seen = await self._observe(lease, record.pod_uid, record.lease_seconds)
        sign = word or await self._sign(record, pod, status_unknown=any(reports))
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
        if not node.ready:  # a kubelet goes on heartbeating while its container runtime is down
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
        """True if the Lease has run out and is gone, so that the runner can never renew it."""
        if not seen.has_run_out(self._clock()):
            return False
        if seen.version is None:
            return True
        try:
            # If something else has just deleted it, it may have been renewed first.
            deleted = await self._kube.delete(LEASES, key, version=seen.version)
        except Conflict:  # it has just been renewed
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

    def _notice(self, change: Change[Pod]) -> None:
        # A gracefully deleted pod reports its end just before it goes, too briefly to be read.
        if not (pod := change.new or change.old):
            return
        known = self._terminated.get(pod.uid)
        if known and known.reason != STATUS_UNKNOWN:
            return  # a kubelet that later loses track of the container cannot undo its end
        if ended := termination(pod):
            self._terminated[pod.uid] = ended
            _forget_oldest(self._terminated)
        else:
            self._terminated.pop(pod.uid, None)


def _forget_oldest(memory: dict[str, Any]) -> None:
    if len(memory) > REMEMBERED:
        del memory[next(iter(memory))]
