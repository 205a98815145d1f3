"""What can be concluded about another operator from what its pods and its resource do.

Its calls and its queue cannot be seen. So it has "failed" and "requeued" when it gives the work
to another worker, or counts an error. What fits two verdicts is noted as "unclear", never guessed.
"""

import math
from dataclasses import dataclass

from midplan.chaos.faults import Fault, NoFault
from midplan.kube import Json, Pod
from midplan.runtime import Change
from midplan.runtime.conditions import REQUESTED_AT
from midplan.testbed.external.signs import Busy, Sign
from midplan.testbed.observer import note_pod
from midplan.testbed.pods import restarts
from midplan.testbed.timeline import Timeline
from midplan.testbed.verdict import MAY_HAVE_FINISHED

_KEEPERS = ("Job", "ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController")
_TOO_SHORT_FOR_WORK = 1.0


@dataclass
class _Candidate:
    """A worker other than the victim that has run, and has not been seen busy."""

    pod: Pod
    read_at: float
    """Up to when it is known to have been idle. Infinite once its whole log has been read."""
    ended_at: float | None = None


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
        self._candidates: dict[str, _Candidate] = {}
        self._ruled_out: set[str] = set()
        """The victim, and workers that had ended before it was chosen."""
        self._gone: set[str] = set()
        self._victim = ""
        self._shows_busy = self._redone = self._could_finish = False

    @property
    def struck(self) -> bool:
        return self._timeline.last("injected") is not None

    def aim(self, victim: Pod, workers: list[Pod]) -> None:
        owner = victim.controller
        if owner and owner.kind in _KEEPERS and owner.uid != self._resource_uid:
            self._keeper = owner.uid
        self._victim = _run(victim)
        self._ruled_out = {self._victim} | {_run(pod) for pod in workers if _was_leaving(pod)}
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
        self._consider(pod, gone=change.new is None)
        if run in self._followed:
            self._note(self._followed[run], change.new)
        elif change.new is None:
            return
        elif new and self.struck and not (pod.controller and pod.controller.uid == self._keeper):
            self._take_over(pod, f"a new worker, {pod.metadata.name}, was started")
        else:  # Kubernetes restarts and replaces pods whether or not the operator is wedged.
            self.bystanders[pod.uid] = pod
        self._look_for_busy_sign()

    def logs_to_read(self) -> list[Pod]:
        if not (self.struck and self._busy.log) or self._redone:
            return []
        unread = (each.pod for each in self._candidates.values() if each.read_at < math.inf)
        return [pod for pod in unread if pod.uid not in self._gone]

    def log_read(self, pod: Pod, log: str) -> None:
        candidate = self._candidates[_run(pod)]
        if self._busy.log and self._busy.log in log:
            self._redone = True
            if _run(pod) not in self._followed:
                self.bystanders.pop(pod.uid, None)
                self._take_over(candidate.pod, f"{pod.metadata.name} took up the work")
        elif _is_running(pod):  # it may have written more, and ended, while the log was on its way
            candidate.read_at = min(self._timeline.now(), candidate.ended_at or math.inf)
        else:
            candidate.read_at = math.inf

    def conclude(self, *, skipping_allowed: bool) -> None:
        """At the last look: if the resource was done, who did the work?"""
        if self._redone or isinstance(self._fault, NoFault) or not self._timeline.last("ready"):
            return
        if self._fault.spares_run:
            if self._replaced:
                self._unclear(
                    "The resource was done, and its new worker was never seen busy. The first one "
                    "lived on, so it may or may not have finished the work."
                )
            elif not self._could_finish:
                self._unclear(MAY_HAVE_FINISHED)
        elif _succeeded(self._followed[self._victim]):
            self._unclear(MAY_HAVE_FINISHED)
        elif unseen := self._may_have_worked_unseen():
            self._unclear(
                f"The resource was done, and nothing shows whether {unseen.metadata.name} did the "
                "work. Use a log line for busy, and give the worker several seconds of work."
            )
        else:
            text = "the work was killed and then reported done, with no worker busy since"
            self._timeline.note("conditions", "unworked", text, allowed=skipping_allowed)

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
        self._shows_busy = not self._busy.log and self._busy.holds(change.new or {})
        self._look_for_busy_sign()
        if now and not was:
            self._timeline.note("conditions", "ready", f"done: {self._done}")
            # Only a worker that lived, and could be heard, can have finished after the fault.
            self._could_finish = self._restarted or self._timeline.last("ended") is not None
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

    def _consider(self, pod: Pod, *, gone: bool) -> None:
        run, now = _run(pod), self._timeline.now()
        if gone:
            self._gone.add(pod.uid)
        if run not in self._ruled_out and (_is_running(pod) or _succeeded(pod)):
            # One that is first seen when it has already succeeded may have run for any time.
            self._candidates.setdefault(
                run, _Candidate(pod, now if _is_running(pod) else -math.inf)
            )
        if candidate := self._candidates.get(run):
            candidate.pod = pod
            if candidate.ended_at is None and (gone or not _is_running(pod)):
                candidate.ended_at = now

    def _look_for_busy_sign(self) -> None:
        """A sign on the resource names no worker, so it counts for a new one that is running."""
        running = {run for run, each in self._candidates.items() if each.ended_at is None}
        if self._shows_busy and running & self._followed.keys():
            self._redone = True

    def _may_have_worked_unseen(self) -> Pod | None:
        for run, each in self._candidates.items():
            if self._busy.log:
                unread = (each.ended_at or self._timeline.now()) - each.read_at
                if unread > _TOO_SHORT_FOR_WORK:
                    return each.pod
            elif run not in self._followed or _succeeded(each.pod):
                return each.pod
        return None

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


def _is_running(pod: Pod) -> bool:
    return any(each.state.running for each in pod.status.container_statuses)


def _succeeded(pod: Pod) -> bool:
    ends = [each.state.terminated for each in pod.status.container_statuses]
    return bool(ends) and all(end and end.exit_code == 0 for end in ends)


def _was_leaving(pod: Pod) -> bool:
    return pod.deleting or pod.status.phase in ("Succeeded", "Failed")


def _run(pod: Pod) -> str:
    """A restarted container is another worker, in the same pod."""
    return f"{pod.uid}/{restarts(pod)}" if restarts(pod) else pod.uid


def _as_run(pod: Pod) -> Pod:
    return pod.model_copy(update={"metadata": pod.metadata.model_copy(update={"uid": _run(pod)})})


def _operators_part(resource: Json | None) -> object:
    annotations = dict((resource or {}).get("metadata", {}).get("annotations") or {})
    annotations.pop(REQUESTED_AT, None)
    return (resource or {}).get("status"), annotations
