"""Proof that a runner has stopped. Silence is not proof: a cut-off runner goes on applying."""

from dataclasses import dataclass
from datetime import datetime

from midplan.controller.terraform.api import CallRecord
from midplan.controller.terraform.pod_state import termination
from midplan.kube import Client, Key, Node, Pod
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


@dataclass
class _Heartbeats:
    latest: float
    unbroken_since: float | None = None


class Fencing:
    """What it remembers only shortens a wait, so a restart is safe."""

    def __init__(self, kube: Client, pods: Informer[Pod], delay: float) -> None:
        self.look_every = min(delay / 3, 2.0)  # often enough to see no gap in healthy heartbeats
        self._delay = delay
        self._kube = kube
        self._terminated: dict[str, StateDetail] = {}
        self._heartbeats: dict[str, _Heartbeats] = {}
        pods.on_change(self._notice)

    async def proof(self, record: CallRecord, pod: Pod | None) -> Proof | None:
        """`pod` is the record's pod, or None if it no longer exists."""
        if ended := (pod and termination(pod)) or self._terminated.get(record.pod_uid):
            # The API keeps whole seconds.
            at = ended.finished_at.timestamp() + 1 if ended.finished_at else None
            return Proof(f"its container exited with code {ended.exit_code}", at)
        raw = await self._kube.find(NODES, Key("", record.node))
        if raw is None:
            return Proof(f"its node {record.node} was deleted")
        if Node.model_validate(raw).out_of_service:
            return Proof(f"its node {record.node} is out of service")
        if pod is None and await self._node_has_had_time(record):
            return Proof(f"its node {record.node} has been healthy since the pod was deleted")
        return None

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
        if (pod := change.new or change.old) and (ended := termination(pod)):
            self._terminated[pod.uid] = ended
            _forget_oldest(self._terminated)


def _forget_oldest(memory: dict[str, StateDetail] | dict[str, _Heartbeats]) -> None:
    if len(memory) > REMEMBERED:
        del memory[next(iter(memory))]
