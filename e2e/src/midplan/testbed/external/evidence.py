"""What can be concluded about another operator from what its pods and its resource do.

Its calls and its queue cannot be seen. So it has "failed" and "requeued" when it gives the work
to another worker, or counts an error. What fits two verdicts is noted as "unclear", never guessed.
"""

from midplan.chaos.faults import Fault
from midplan.kube import Json, Pod
from midplan.runtime import Change
from midplan.runtime.conditions import REQUESTED_AT
from midplan.testbed.external.signs import Busy, Sign
from midplan.testbed.observer import note_pod
from midplan.testbed.timeline import Timeline

_KEEPERS = ("Job", "ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController")


class Evidence:
    """Is told what changed, and writes the timeline. It does no I/O."""

    def __init__(
        self, timeline: Timeline, fault: Fault, busy: Busy, done: Sign, resource_uid: str
    ) -> None:
        self.bystanders: dict[str, Pod] = {}
        """Workers that the operator did not start in answer to the fault, until one gets busy."""
        self._timeline, self._fault, self._busy, self._done = timeline, fault, busy, done
        self._resource_uid = resource_uid
        self._followed: dict[str, Pod] = {}
        self._seen: set[str] = set()
        self._keeper: str | None = None
        self._replaced = self._restarted = self._wrote = False
        self._errors: float | None = None

    @property
    def struck(self) -> bool:
        return self._timeline.last("injected") is not None

    def aim(self, victim: Pod, workers: list[Pod]) -> None:
        owner = victim.controller
        if owner and owner.kind in _KEEPERS and owner.uid != self._resource_uid:
            self._keeper = owner.uid
        self._follow(victim)
        for pod in workers:
            self.worker(Change(pod.key, None, pod))

    def worker(self, change: Change[Pod]) -> None:
        pod = change.new or change.old
        if pod is None or not self._followed:
            return
        run, new = _run(pod), pod.uid not in self._seen
        self._seen.add(pod.uid)
        self.bystanders.pop(pod.uid, None)
        if run in self._followed:
            self._note(self._followed[run], change.new)
        elif change.new is None:
            return
        elif new and self.struck and not (pod.controller and pod.controller.uid == self._keeper):
            self._take_over(pod, f"a new worker, {pod.metadata.name}, was started")
        else:  # Kubernetes restarts and replaces pods whether or not the operator is wedged.
            self.bystanders[pod.uid] = pod

    def got_busy(self, pod: Pod) -> None:
        self.bystanders.pop(pod.uid, None)
        self._take_over(pod, f"{pod.metadata.name} took up the work")

    def operator_restarted(self) -> None:
        if self.struck:
            self._restarted = True
            self._noticed("the operator was restarted", requeued=True)

    def errors(self, count: float) -> None:
        """A first error may have been the last, but a second one means that it tried again."""
        before, self._errors = self._errors, count
        if self.struck and before is not None and count > before:
            again = count > before + 1 or self._timeline.last("failed") is not None
            self._noticed("the operator counted an error", requeued=again)

    def resource(self, change: Change[Json]) -> None:
        was, now = (bool(each and self._done.holds(each)) for each in (change.old, change.new))
        if self.struck and _operators_part(change.old) != _operators_part(change.new):
            self._wrote = True
        if now and not was:
            self._timeline.note("conditions", "ready", f"done: {self._done}")
            if self.struck and not self._replaced:
                self._doubt_survival()
        elif was and not now:
            self._timeline.note("conditions", "not-ready", "no longer done")
        if self._timeline.last("nudged"):
            self.doubt_wedge()

    def doubt_wedge(self) -> None:
        if self._timeline.last("failed", "ready"):
            return
        if self._wrote:
            self._unclear(
                "The resource changed after the fault, but no other worker took up the work. The "
                "operator may have given up, or be backing off. Raise bound, or give metrics."
            )
        elif self.bystanders and not self._busy.log:
            self._unclear(
                "Another worker is there, and the resource cannot show whether it has the work. "
                "Use a log line for busy."
            )

    def _doubt_survival(self) -> None:
        """Only a worker that lived, and could be heard, can have finished after the fault."""
        if not (self._fault.spares_run and (self._restarted or self._timeline.last("ended"))):
            self._unclear(
                "The resource was done with no other worker seen at work, so the work may have "
                "ended before the fault took effect. Give the worker more to do."
            )

    def _take_over(self, pod: Pod, how: str) -> None:
        self._replaced = True
        self._follow(pod)
        self._noticed(how, requeued=True)

    def _noticed(self, how: str, *, requeued: bool) -> None:
        if not self._timeline.last("failed"):
            self._timeline.note("call", "failed", how)
        if requeued and not self._timeline.last("requeued"):
            self._timeline.note("queue", "requeued", f"inferred: {how}")

    def _follow(self, pod: Pod) -> None:
        self._seen.add(pod.uid)
        self._note(None, pod)

    def _note(self, old: Pod | None, new: Pod | None) -> None:
        if pod := new or old:
            self._followed[_run(pod)] = pod
            note_pod(self._timeline, Change(pod.key, old and _as_run(old), new and _as_run(new)))

    def _unclear(self, why: str) -> None:
        if not self._timeline.last("unclear"):
            self._timeline.note("fault", "unclear", why)


def restarts(pod: Pod) -> int:
    return sum(status.restart_count for status in pod.status.container_statuses)


def _run(pod: Pod) -> str:
    """A restarted container is another worker, in the same pod."""
    return f"{pod.uid}/{restarts(pod)}" if restarts(pod) else pod.uid


def _as_run(pod: Pod) -> Pod:
    return pod.model_copy(update={"metadata": pod.metadata.model_copy(update={"uid": _run(pod)})})


def _operators_part(resource: Json | None) -> object:
    annotations = dict((resource or {}).get("metadata", {}).get("annotations") or {})
    annotations.pop(REQUESTED_AT, None)
    return (resource or {}).get("status"), annotations
