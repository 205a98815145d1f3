"""Works out from one run when the work is over, and which pods did it. It does no I/O."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from midplan.kube import Json, Pod
from midplan.testbed.external.init.facts import Fact, Facts
from midplan.testbed.history.steps import KEEP_PODS_RUNNING
from midplan.testbed.stage.pods import short_state

QUIET_AFTER_SUCCESS, QUIET = 4.0, 15.0
_VARIES = re.compile(r"hash|uid|[0-9a-f]{8}-[0-9a-f]{4}-|pod-name|pod-index")
_ROLES = "component", "role", "control-plane", "app"
# A comma ends the words, since a list may come in another order next time.
_STEADY_WORDS = re.compile(r"[A-Za-z][A-Za-z '-]+[A-Za-z]")


@dataclass
class SeenPod:
    """A pod of the observed run. Its times are seconds since the resource was created."""

    pod: Pod
    started: float | None = None
    ended: float | None = None
    lines: list[tuple[float, str]] = field(default_factory=list)
    """The lines that it logged before the run have the time 0."""
    earlier: bool = False
    """True if it was there before the resource."""

    @property
    def long_lived(self) -> bool:
        owner = self.pod.controller
        return self.earlier or bool(owner and owner.kind in KEEP_PODS_RUNNING)

    @property
    def logged(self) -> bool:
        return any(t for t, _ in self.lines)


@dataclass
class Observation:
    namespace: str
    schema: Json = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)
    pods: dict[str, SeenPod] = field(default_factory=dict)
    """The new pods, and the earlier ones that the operator may talk to."""
    installed: list[Pod] = field(default_factory=list)
    """Every pod that the install started."""
    operator: list[Pod] = field(default_factory=list)
    """Those of them that made the writes, with their other replicas."""
    wrote_at: float = 0.0
    done_at: float | None = None
    """When the sign that the user gave began to hold."""
    ended: bool = False
    """False if the wait ran out first."""
    start_seconds: float = 0.0
    """How long the operator took to get ready."""
    lease_seconds: float = 0.0
    metrics: Json | None = None
    wide_setup: list[Json] = field(default_factory=list)
    """The cluster-scoped objects in `setup`, for which experiments have to take turns."""

    def is_over(self, now: float) -> bool:
        """It is over once the status names success, or once the writes and the pods have stopped.

        An operator is also silent while it waits for a pod, so a pod at work keeps the run going.
        """
        new = [each for each in self.pods.values() if not (each.earlier or each.ended)]
        if any(each.started is None for each in new):
            return False
        if self.success():
            return now - self.facts.changed_at > QUIET_AFTER_SUCCESS
        ends = (each.ended or 0 for each in self.pods.values())
        quiet = now - max(self.facts.changed_at, self.wrote_at, *ends) > QUIET
        return quiet and bool(self.facts.last()) and all(e.long_lived and e.pod.ready for e in new)

    def success(self) -> Fact | None:
        """What was said before any new pod ran is not about the work."""
        starts = [each.started for each in self.pods.values() if each.started and not each.earlier]
        return self.facts.success(min(starts, default=0))

    def done(self) -> Fact | None:
        return self.success() or (None if self.facts.failure() else self.facts.last())

    def worker(self, among: Iterable[SeenPod], done_at: float) -> SeenPod | None:
        """Picks the pod that did the work.

        It prefers one that succeeded by itself, then the one that ended nearest to `done_at`, and
        then one that logged meanwhile.
        """

        def rank(each: SeenPod) -> tuple[object, ...]:
            # A container's end shows before its pod's phase does, and a sidecar may never end.
            exited = short_state(each.pod) == "exited 0" or each.pod.status.phase == "Succeeded"
            finished = exited and not each.pod.deleting
            distance = abs((each.ended or float("inf")) - done_at)
            return not finished, distance, not each.logged, each.earlier

        # A pod of the install that logged nothing may have no part in the work.
        idle = {pod.uid for pod in self.installed}
        ran = (e for e in among if e.started is not None and (e.logged or e.pod.uid not in idle))
        return min(ran, key=rank, default=None)

    def selector(self, pods: Sequence[Pod]) -> str:
        """Returns a selector for the pods, and for their other replicas.

        It is one label that tells them from the others if there is such a label, and otherwise all
        the labels that stay the same from run to run.
        """
        everyone = [*self.installed, *(each.pod for each in self.pods.values())]
        ours = {_family(pod) for pod in pods}
        others = [each.metadata.labels for each in everyone if _family(each) not in ours]
        steady = [
            (name, value)
            for name, value in pods[0].metadata.labels.items()
            if not _VARIES.search(name + value) and value != pods[0].key.name
            if all(pod.metadata.labels.get(name) == value for pod in pods)
        ]
        telling = [(k, v) for k, v in steady if all(other.get(k) != v for other in others)]
        telling.sort(key=lambda label: [role not in label[0] for role in _ROLES])
        chosen = telling[:1] or steady
        return ",".join(f"{name}={value}" for name, value in chosen)


def replicas_of(pods: Iterable[Pod], among: Iterable[Pod]) -> list[Pod]:
    families = set(map(_family, pods))
    return [pod for pod in among if _family(pod) in families]


def busy_line(worker: SeenPod, done_at: float) -> tuple[float, str] | None:
    """Finds the log line before the worker's longest silence, which is taken to be its work.

    It returns when that line's words were first logged in the run, and the words.
    """
    end = worker.ended or done_at
    lines = [(t, line) for t, line in worker.lines if 0 < t < end]
    silences = pairwise([*(t for t, _ in lines), end])
    longest = max(silences, key=lambda gap: gap[1] - gap[0], default=None)
    for t, line in reversed(lines):
        if longest and t == longest[0] and (words := _STEADY_WORDS.findall(line)):
            text = max(words, key=len)
            return next(t for t, line in lines if text in line), text
    return None


def _family(pod: Pod) -> object:
    """Pods are replicas if a workload keeps them, or if they have the same owner and labels."""
    if not (owner := pod.controller):
        return pod.uid
    labels = () if owner.kind in KEEP_PODS_RUNNING else sorted(pod.metadata.labels.items())
    return owner.uid, *labels
