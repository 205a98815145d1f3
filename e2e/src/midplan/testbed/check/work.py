"""Was the work that a fault cut short done again?

It counts the times that workers were busy, the same worker included. If the fault cut one piece of
work short, a step needs one piece more than it does unharmed.
"""

from collections.abc import Iterator, Sequence

from midplan.chaos.faults import Harm
from midplan.testbed.check.fate import fate_of
from midplan.testbed.check.finding import Finding, broke
from midplan.testbed.history import History, StepSeen, usual_steps
from midplan.testbed.history.entries import Busy, PodChanged, Unread, select

_INVARIANT = "killed_work_is_not_done"
_WAY_OUT = "If the operator means it, allow skipped-work in its file"


def check(history: History, unharmed: Sequence[History]) -> Iterator[Finding]:
    step = history.harmed_step
    if not (step and step.done and step.victim) or "skipped-work" in history.allow:
        return
    usual = usual_steps(step.name, unharmed)
    if history.harm in (Harm.NONE, Harm.RESTART) or not usual:
        return
    task = _disturbed(step, history.harm)
    if finding := _redone(history, step, task, usual) if task else _begun(history, step, usual):
        yield finding


def _disturbed(step: StepSeen, harm: Harm) -> Busy | None:
    """Returns the piece of work that the fault hit, or None if it hit an idle worker."""
    assert step.victim
    own = [busy for busy in step.busy if busy.uid == step.victim.uid]
    later = step.since("injected")
    if earlier := [busy for busy in own if busy not in later]:
        return earlier[-1]
    return own[0] if own and harm is Harm.HANG else None


def _redone(history: History, step: StepSeen, task: Busy, usual: list[StepSeen]) -> Finding | None:
    count, counts = _count(step), [_count(each) for each in usual]
    if count > max(counts):
        return None
    fate = fate_of(task, step, usual, history.harm)
    if fate.finished and history.harm is Harm.HANG:
        return _unsure("The work ended by itself, so nothing shows that it hung.")
    if fate.finished:
        return None
    if fate.finished is None:
        return _unsure(fate.text)
    if count > min(counts):
        return _unsure(f"Unharmed, workers are busy from {min(counts)} to {max(counts)} times.")
    if doubt := _may_have_worked_unseen(step, task, history.harm):
        return _unsure(doubt)
    text = (
        f"{fate.text}, and the step {step.name} was reported done. Workers were busy {count} "
        f"time(s), and {min(counts)} with no fault. {_WAY_OUT}"
    )
    return broke(_INVARIANT, text, timed=fate.timed, transient=True)


def _begun(history: History, step: StepSeen, usual: list[StepSeen]) -> Finding | None:
    """Judges a step whose worker was harmed before it: some worker must still have done it."""
    if all(each.busy for each in usual):
        if step.busy or step.first("unread") or not usual[0].busy[0].own:
            return None
        text = "no worker was busy in it, as one is with no fault"
    elif history.at == "idle" and history.harm is not Harm.HANG:
        # A trigger makes the operator call a worker, so there must have been one to answer.
        if _others_that_ran(step) or step.done in step.since("ended"):
            return None
        text = "no worker could have answered"
    else:
        return None
    return broke(
        _INVARIANT,
        f"the step {step.name} was reported done, but {text}. {_WAY_OUT}",
        transient=True,
    )


def _count(step: StepSeen) -> int:
    """Counts the pieces of work.

    A sign that names no worker is not credited to one that Kubernetes started after the fault.
    """
    started, later = {pod.uid for pod in step.started_by_operator}, step.since("injected")
    return sum(busy.own or busy.uid in started or busy not in later for busy in step.busy)


def _others_that_ran(step: StepSeen) -> list[PodChanged]:
    """Returns the workers, other than the victim, that could have worked after the fault."""
    later = step.since("injected")
    earlier = [*step.earlier, *step.entries[: len(step.entries) - len(later)]]
    at_fault = {pod.uid: pod for pod in select(earlier, PodChanged)}
    states = [*(p for p in at_fault.values() if p.state == "running"), *select(later, PodChanged)]
    ran = (pod for pod in states if pod.state in ("running", "exited 0"))
    return [pod for pod in ran if step.victim and pod.uid != step.victim.uid]


def _may_have_worked_unseen(step: StepSeen, task: Busy, harm: Harm) -> str:
    if unread := [each for each in select(step.entries, Unread) if each.uid != task.uid]:
        return f"Another worker may have done the work: {unread[0].text}. Give it more to do."
    if not task.own and (harm is Harm.HANG or _others_that_ran(step)):
        return "The sign of busy cannot show which worker did the work. Use a log line for busy."
    return ""


def _unsure(why: str) -> Finding:
    text = f"The step was done with no more work than usual. {why}"
    return Finding("inconclusive", text, transient=True)
