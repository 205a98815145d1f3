"""Infers what another operator is doing from its pods and its resource.

The operator's calls and its queue cannot be seen. So it counts as "failed" and "requeued" when it
gives the work to another worker, or counts an error. Whatever fits two verdicts is recorded as
"unclear", and is never guessed.
"""

import math
from dataclasses import dataclass

from midplan.chaos.faults import Fault, Hang, NoFault, Partition
from midplan.kube import Pod
from midplan.runtime import Change
from midplan.testbed.stage.pods import is_running, note_pod, restarts
from midplan.testbed.verdict.entries import Unworked
from midplan.testbed.verdict.judge import MAY_HAVE_FINISHED
from midplan.testbed.verdict.timeline import Timeline

_POD_CONTROLLERS = ("Job", "ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController")
_TOO_SHORT_FOR_WORK = 1.0


@dataclass
class _Candidate:
    """A worker other than the victim that has run, and has not been seen busy."""

    pod: Pod
    read_at: float
    """The time up to which the worker is known to have been idle.

    It is infinite once the worker's whole log has been read.
    """
    ended_at: float | None = None


class Evidence:
    """Turns the changes that it is given into timeline entries. It does no I/O."""

    def __init__(
        self,
        timeline: Timeline,
        fault: Fault,
        busy_log: str | None,
        resource_uid: str,
        *,
        idle: bool = False,
        restart_is_notice: bool = False,
    ) -> None:
        """`restart_is_notice` counts work in a restarted container as a recovery, as version 1 of
        the target file does.
        """
        self.bystanders: dict[str, Pod] = {}
        """The workers that the operator did not start in answer to the fault.

        A worker leaves this dict when it gets busy.
        """
        self._timeline, self._fault, self._busy_log = timeline, fault, busy_log
        self._resource_uid, self._idle = resource_uid, idle
        self._restart_is_notice = restart_is_notice
        self._was_done = self._had_failed = False
        self._followed: dict[str, Pod] = {}
        self._seen: set[str] = set()
        self._victim_owner: str | None = None
        self._replaced = self._restarted = False
        self._errors: float | None = None
        self._candidates: dict[str, _Candidate] = {}
        self._ruled_out: set[str] = set()
        """The runs that cannot redo the work: the victim's, and those that were already ending."""
        self._gone: set[str] = set()
        self._victim = ""
        self._shows_busy = self._redone = self._could_finish = False

    @property
    def fault_injected(self) -> bool:
        return self._timeline.last("injected") is not None

    def set_victim(self, victim: Pod, workers: list[Pod]) -> None:
        owner = victim.controller
        if owner and owner.kind in _POD_CONTROLLERS and owner.uid != self._resource_uid:
            self._victim_owner = owner.uid
        self._victim = run_of(victim)
        self._ruled_out = {self._victim} | {run_of(pod) for pod in workers if _was_leaving(pod)}
        self._follow(victim)
        for pod in workers:
            self.worker_changed(Change(pod.key, None, pod))

    def worker_changed(self, change: Change[Pod]) -> None:
        pod = change.new or change.old
        if pod is None or not self._followed:
            return
        run, new = run_of(pod), pod.uid not in self._seen
        self._seen.add(pod.uid)
        self.bystanders.pop(pod.uid, None)
        self._track_candidate(pod, gone=change.new is None)
        if run in self._followed:
            self._note(self._followed[run], change.new)
        elif change.new is None:
            return
        elif (
            new
            and self.fault_injected
            and not (pod.controller and pod.controller.uid == self._victim_owner)
        ):
            self._record_replacement(pod, f"a new worker, {pod.metadata.name}, was started")
        else:  # Kubernetes restarts and replaces pods whether or not the operator is wedged.
            self.bystanders[pod.uid] = pod
        self._look_for_busy_sign()

    def logs_to_read(self) -> list[Pod]:
        if not (self.fault_injected and self._busy_log) or self._redone:
            return []
        unread = (each.pod for each in self._candidates.values() if each.read_at < math.inf)
        return [pod for pod in unread if pod.uid not in self._gone]

    def log_read(self, pod: Pod, log: str) -> None:
        candidate = self._candidates[run_of(pod)]
        if self._busy_log and self._busy_log in log:
            self._redone = True
            if run_of(pod) not in self._followed:
                self._took_up_the_work(candidate.pod)
            self._timeline.note("pod", "busy", f"{pod.key.name} was seen busy")
        elif is_running(pod):
            # The worker may have logged more, and ended, while this log was being fetched.
            candidate.read_at = min(self._timeline.now(), candidate.ended_at or math.inf)
        else:
            candidate.read_at = math.inf

    def victim_was_busy_again(self) -> None:
        """Records that the victim, which lived through the fault, was given the work again."""
        self._redone = True

    def conclude(self, *, skipping_allowed: bool) -> None:
        """At the end of a trial whose resource is done, decides whether any worker did the work."""
        if self._redone or isinstance(self._fault, NoFault) or not self._timeline.last("ready"):
            return
        victim = self._followed[self._victim]
        if self._fault.run_can_finish:
            if _succeeded(victim) or (self._could_finish and not self._replaced):
                return
            if self._replaced:
                self._unclear(
                    "The resource was done, and its new worker was never seen busy. The first one "
                    "lived on, so it may or may not have finished the work."
                )
            elif isinstance(self._fault, Partition):
                text = "the work was reported done while its worker could not be heard"
                self._timeline.add(Unworked(text=text, allowed=skipping_allowed))
            else:
                self._unclear(MAY_HAVE_FINISHED)
        elif _succeeded(victim):
            self._unclear(MAY_HAVE_FINISHED)
        elif unseen := self._may_have_worked_unseen():
            self._unclear(
                f"The resource was done, and nothing shows whether {unseen.metadata.name} did the "
                "work. Use a log line for busy, and give the worker several seconds of work."
            )
        else:
            text = "the work was killed and then reported done, with no worker busy since"
            self._timeline.add(Unworked(text=text, allowed=skipping_allowed))

    def operator_restarted(self) -> None:
        if self.fault_injected:
            self._restarted = True
            self._noticed("the operator was restarted", requeued=True)

    def error_count_read(self, count: float) -> None:
        """Takes the operator's error count.

        One new error shows that it noticed the fault, but only a second shows that it tried again.
        """
        before, self._errors = self._errors, count
        if self.fault_injected and before is not None and count > before:
            again = count > before + 1 or self._timeline.last("failed") is not None
            self._noticed("the operator counted an error", requeued=again)

    def signs_changed(self, *, busy: bool, done: str, failed: str) -> None:
        """Takes the state of the target file's signs.

        `done` and `failed` each describe their sign if it holds, and are otherwise empty.
        """
        self._shows_busy = busy
        self._look_for_busy_sign()
        if done and not self._was_done:
            if self._idle and not self._busy_log:
                self._credit_a_running_worker()
            self._timeline.note("conditions", "ready", f"done: {done}")
            # Only a worker that lived, and could be heard, can have finished after the fault.
            self._could_finish = self._restarted or self._timeline.last("ended") is not None
        elif self._was_done and not done:
            self._timeline.note("conditions", "not-ready", "no longer done")
        if failed and not self._had_failed:
            self._timeline.note("conditions", "gave-up", failed)
        elif self._had_failed and not failed:
            self._timeline.note("conditions", "tried-again", "no longer failed")
        self._was_done, self._had_failed = bool(done), bool(failed)

    def note_unclear_silence(self, *, may_have_given_up: bool) -> None:
        """Marks a run with no visible reaction as unclear, if a reaction could have been missed."""
        if may_have_given_up:
            self._unclear(
                "The resource changed after the fault, but no other worker took up the work. The "
                "operator may have given up, or be backing off. Give a failed sign, or raise bound."
            )
        elif self.bystanders and not self._busy_log and not self._idle:
            self._unclear(
                "Another worker is there, and the resource cannot show whether it has the work. "
                "Use a log line for busy."
            )

    def _credit_a_running_worker(self) -> None:
        """Assumes that a triggered call reached a running worker, since no log line can show it."""
        for run, each in list(self._candidates.items()):
            if (
                self.fault_injected
                and not self._redone
                and (each.ended_at is None or _succeeded(each.pod))
            ):
                self._redone = True
                if run not in self._followed:
                    self._took_up_the_work(each.pod)

    def _took_up_the_work(self, pod: Pod) -> None:
        self.bystanders.pop(pod.uid, None)
        if pod.uid == self._followed[self._victim].uid and not self._restart_is_notice:
            self._replaced = True
            self._follow(pod)
            self._timeline.note("pod", "resumed", f"{pod.key.name} was restarted, and went to work")
        else:
            self._record_replacement(pod, f"{pod.key.name} took up the work")

    def _track_candidate(self, pod: Pod, *, gone: bool) -> None:
        run, now = run_of(pod), self._timeline.now()
        if gone:
            self._gone.add(pod.uid)
        if run not in self._ruled_out and (is_running(pod) or _succeeded(pod)):
            # A worker that has already succeeded when it is first seen may have been busy at any
            # time.
            self._candidates.setdefault(run, _Candidate(pod, now if is_running(pod) else -math.inf))
        if candidate := self._candidates.get(run):
            candidate.pod = pod
            if candidate.ended_at is None and (gone or not is_running(pod)):
                candidate.ended_at = now

    def _look_for_busy_sign(self) -> None:
        """Credits the busy sign to a new worker that is running, since the sign names no worker."""
        running = {run for run, each in self._candidates.items() if each.ended_at is None}
        if self._shows_busy and running & self._followed.keys():
            self._redone = True

    def _may_have_worked_unseen(self) -> Pod | None:
        if isinstance(self._fault, Hang) and not self._busy_log and not self._replaced:
            return self._followed[self._victim]  # The victim may have been called again.
        for run, each in self._candidates.items():
            if self._busy_log:
                unread = (each.ended_at or self._timeline.now()) - each.read_at
                if unread > _TOO_SHORT_FOR_WORK:
                    return each.pod
            elif run not in self._followed or _succeeded(each.pod):
                return each.pod
        return None

    def _record_replacement(self, pod: Pod, how: str) -> None:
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
            self._followed[run_of(pod)] = pod
            note_pod(self._timeline, Change(pod.key, old and _as_run(old), new and _as_run(new)))

    def _unclear(self, why: str) -> None:
        if not self._timeline.last("unclear"):
            self._timeline.note("fault", "unclear", why)


def _succeeded(pod: Pod) -> bool:
    ends = [each.state.terminated for each in pod.status.container_statuses]
    return bool(ends) and all(end and end.exit_code == 0 for end in ends)


def _was_leaving(pod: Pod) -> bool:
    return pod.deleting or pod.status.phase in ("Succeeded", "Failed")


def run_of(pod: Pod) -> str:
    """Returns an ID for one run of a worker. A restarted container counts as another run."""
    return f"{pod.uid}/{restarts(pod)}" if restarts(pod) else pod.uid


def _as_run(pod: Pod) -> Pod:
    return pod.model_copy(update={"metadata": pod.metadata.model_copy(update={"uid": run_of(pod)})})
