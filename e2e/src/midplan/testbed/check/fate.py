"""Did the victim finish its piece of work, or did the fault cut that short?

A worker that has answered and still runs looks just like one that is at work. The best evidence is
its own word, then its exit code, and last how the times compare with those of unharmed runs.
"""

from dataclasses import dataclass

from midplan.chaos.faults import Harm
from midplan.testbed.history import StepSeen
from midplan.testbed.history.entries import Busy, FaultEnded, Worked, latest, select

_MARGIN = 1.0
"""Times that differ by less than this many seconds are never evidence."""
_UNTIL = "Give busy an `until`: the text that the worker logs when it has finished."


@dataclass(frozen=True)
class Fate:
    finished: bool | None
    """None if the facts fit both."""
    text: str = ""
    timed: bool = False


def fate_of(task: Busy, step: StepSeen, usual: list[StepSeen], harm: Harm) -> Fate:
    index = step.busy.index(task)
    peers = [(each, each.busy[index]) for each in usual if len(each.busy) > index]
    if not peers:
        return Fate(None, "No unharmed run has that piece of work.")
    lasts = [_length(*peer) for peer in peers]
    took = _length(step, task)
    waited = harm.silent and took > max(lasts) + max(3 * _MARGIN, max(lasts) / 2)
    gave_in = f"the operator waited {took:.1f}s for work that takes {max(lasts):.1f}s"
    ended = latest(step.entries, FaultEnded)
    came_back = bool(ended and ended.spared and step.done in step.since("ended"))
    exit_code = _exit_code(step, task)

    if all(_said_finished(*peer) for peer in peers):
        if not (finish := _said_finished(step, task)):
            return Fate(False, "the worker never logged that it had finished")
        if finish not in step.since("injected"):
            return Fate(None, "The worker had finished before the fault. Give it more to do.")
        if waited and not came_back and exit_code != 0:
            return Fate(False, f"{gave_in}, and could not hear its answer", timed=True)
        return Fate(True)

    if came_back or _exited_by_itself(step, task):
        return Fate(True)
    exits = all(_exited_by_itself(*peer) for peer in peers)
    if harm is Harm.SHUTDOWN and not (exits and exit_code) and _had_time(step, task, min(lasts)):
        return Fate(True)
    # A pod that is deleted at once may have exited 0 unseen.
    if exits and (exit_code or (exit_code is None and harm is not Harm.SHUTDOWN)):
        return Fate(False, "the worker never exited 0, as it does when it has finished")
    if early := _went_on_early(step, task, peers):
        return Fate(False, early, timed=True)
    if exits and exit_code is None and min(lasts) < _MARGIN:
        return Fate(False, "the worker was never seen to exit 0", timed=True)
    if waited:
        return Fate(False, gave_in, timed=True)
    return Fate(None, f"The worker may have finished before the fault took effect. {_UNTIL}")


def _said_finished(step: StepSeen, task: Busy) -> Worked | None:
    later = step.entries[step.entries.index(task) :]
    return next((each for each in select(later, Worked) if each.uid == task.uid), None)


def _exit_code(step: StepSeen, task: Busy) -> int | None:
    ends = (pod.state for pod in step.states_of(task.uid) if pod.state.startswith("exited "))
    return next((int(state.removeprefix("exited ")) for state in ends), None)


def _exited_by_itself(step: StepSeen, task: Busy) -> bool:
    states = (pod.state for pod in step.states_of(task.uid))
    return next((s for s in states if s not in ("pending", "running")), "") == "exited 0"


def _length(step: StepSeen, task: Busy) -> float:
    """Returns the time until the worker ended, was told to end or was busy again.

    If none of those came first, it is the time until the step was done.
    """
    assert step.done
    ends = [pod.t for pod in step.states_of(task.uid) if pod.state not in ("pending", "running")]
    again = [busy.t for busy in step.busy if busy.uid == task.uid and busy.t > task.t]
    return min([*ends, *again, step.done.t]) - task.t


def _had_time(step: StepSeen, task: Busy, usual: float) -> bool:
    """Returns whether a worker that was asked to end lived about as long as its work takes."""
    gone = step.first("landed")
    return bool(gone and usual >= _MARGIN and gone.t - task.t >= 0.75 * usual)


def _went_on_early(step: StepSeen, task: Busy, peers: list[tuple[StepSeen, Busy]]) -> str:
    """Looks for later work, or the step's end, that came in under half its usual time."""

    def later_times(seen: StepSeen, busy: Busy) -> list[float]:
        assert seen.done
        return [each.t - busy.t for each in [*seen.busy[seen.busy.index(busy) + 1 :], seen.done]]

    for took, *usual in zip(
        later_times(step, task), *(later_times(*p) for p in peers), strict=False
    ):
        if min(usual) >= max(2 * took, took + _MARGIN):
            return (
                f"the operator went on after {took:.1f}s, where it takes {min(usual):.1f}s unharmed"
            )
    return ""
