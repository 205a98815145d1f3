"""Proof that a runner has stopped. Silence is not proof: a cut-off runner goes on applying."""

from dataclasses import dataclass
from datetime import datetime

from midplan.controller.terraform.api import CallRecord
from midplan.controller.terraform.pod import CONTAINER
from midplan.kube import Client, Key, Node, Pod
from midplan.kube.models import ContainerState, StateDetail
from midplan.kube.resources import LEASES, NODES
from midplan.runtime import Change, Informer

OUT_OF_SERVICE = "node.kubernetes.io/out-of-service"
REMEMBERED = 512


@dataclass(frozen=True)
class Proof:
    why: str
    at: float | None = None
    """When it stopped, on its node's clock, if that is known."""


def runner_state(pod: Pod) -> ContainerState:
    """By name, since a sidecar may have been injected, and its end proves nothing."""
    states = (c.state for c in pod.status.container_statuses if c.name == CONTAINER)
    return next(states, ContainerState())


def termination(pod: Pod) -> StateDetail | None:
    """The kubelet's own word. A Failed phase is not: the control plane sets it on lost nodes."""
    return runner_state(pod).terminated


class Fencing:
    """What it remembers only shortens a wait, so a restart is safe."""

    def __init__(self, kube: Client, pods: Informer[Pod], delay: float) -> None:
        self.delay = delay
        self._kube = kube
        self._terminated: dict[str, StateDetail] = {}
        self._renewals: dict[str, list[float]] = {}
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
        if any(taint.key == OUT_OF_SERVICE for taint in Node.model_validate(raw).spec.taints):
            return Proof(f"its node {record.node} is out of service")
        if pod is None and await self._node_has_had_time(record):
            return Proof(f"its node {record.node} has been healthy since the pod was deleted")
        return None

    async def _node_has_had_time(self, record: CallRecord) -> bool:
        """A force-deleted pod's processes live until its kubelet hears of it, and then through
        their grace period. So count from a heartbeat that came after the pod went, on the
        node's own clock: a node that has just come back has not killed anything yet."""
        lease = await self._kube.find(LEASES, Key("kube-node-lease", record.node))
        if not lease or not (renewed := lease["spec"].get("renewTime")):
            return False
        latest = datetime.fromisoformat(renewed).timestamp()
        seen = self._renewals.setdefault(record.pod_uid, [latest])
        _forget_oldest(self._renewals)
        if len(seen) == 1 and latest != seen[0]:
            seen.append(latest)
        return len(seen) == 2 and latest - seen[1] >= record.grace_seconds + self.delay

    def _notice(self, change: Change[Pod]) -> None:
        # A gracefully deleted pod reports its end just before it goes, too briefly to be read.
        if (pod := change.new or change.old) and (ended := termination(pod)):
            self._terminated[pod.uid] = ended
            _forget_oldest(self._terminated)


def _forget_oldest(memory: dict[str, StateDetail] | dict[str, list[float]]) -> None:
    if len(memory) > REMEMBERED:
        del memory[next(iter(memory))]
