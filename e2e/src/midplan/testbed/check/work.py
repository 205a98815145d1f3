"""Was the work that a fault cut short done again?

It counts the times that workers were busy, the same worker included. If the fault cut one piece of
work short, a step needs one piece more than it does unharmed.
"""

from collections.abc import Iterator, Sequence

from midplan.chaos.faults import Harm
from midplan.testbed.check.fate import Fate, fate_of
from midplan.testbed.check.finding import Finding, broke
from midplan.testbed.history import History, StepSeen, usual_steps
from midplan.testbed.history.entries import Busy, PodChanged, Unread, select


def check(history: History, unharmed: Sequence[History]) -> Iterator[Finding]:
    step = history.harmed_step
    if not (step and step.done) or "skipped-work" in history.allow:
        return
    if not (usual := usual_steps(step.name, unharmed)):
        return
    if not step.victim:
        seen = history.at_write and history.harm is not Harm.DELETION and not step.first("unread")
        count, least = len(step.busy), min(len(each.busy) for each in usual)
        # A sign that names no worker may come and go between two looks.
        if seen and count < least and all(b.own for each in usual for b in each.busy):
            yield _skipped(step, f"workers were busy {count} time(s), and {least} with no fault")
        return
    task = _disturbed(step, history.harm)
    if finding := _redone(history, step, task, usual) if task else _begun(history, step, usual):
        yield finding


def _disturbed(step: StepSeen, harm: Harm) -> Busy | None:
    """Returns the piece of work that the fault hit, or None if it hit an idle worker."""
    assert step.victim
    own = [busy for busy in step.busy if busy.uid == step.victim.uid]
    if earlier := [busy for busy in own if not step.follows(busy, "injected")]:
        return earlier[-1]
    return own[0] if own and harm is Harm.HANG else None


def _redone(history: History, step: StepSeen, task: Busy, usual: list[StepSeen]) -> Finding | None:
    count, counts = _count(step), [_count(each) for each in usual]
    if count > max(counts):
        return None
    if count < min(counts):
        fate = Fate(False, "some of the work was never begun")
    elif history.harm in (Harm.NONE, Harm.RESTART):
        return None
    else:
        fate = fate_of(task, step, usual, history.harm)
    if fate.finished:
        hung = history.harm is Harm.HANG
        return _unsure("The work ended by itself, so nothing shows that it hung.") if hung else None
    if fate.finished is None:
        return _unsure(fate.text)
    if count > min(counts):
        return _unsure(f"Unharmed, workers are busy from {min(counts)} to {max(counts)} times.")
    if doubt := _may_have_worked_unseen(step, task, history.harm):
        return _unsure(doubt)
    text = f"{fate.text}. Workers were busy {count} time(s), and {min(counts)} with no fault"
    return _skipped(step, text, timed=fate.timed)


def _begun(history: History, step: StepSeen, usual: list[StepSeen]) -> Finding | None:
    """Judges a step whose worker was harmed before it: some worker must still have done it."""
    if all(each.busy for each in usual):
        if not (step.busy or step.first("unread")) and usual[0].busy[0].own:
            return _skipped(step, "no worker was busy in it, as one is with no fault")
    # A trigger makes the operator call a worker, so there must have been one to answer.
    elif history.at == "idle" and history.harm in (Harm.DEATH, Harm.SHUTDOWN, Harm.SILENCE):
        answered = _others_ran(step) or step.follows(step.done, "ended")
        return None if answered else _skipped(step, "no worker could have answered")
    return None


def _count(step: StepSeen) -> int:
    """Counts the pieces of work by workers that began before the step was done.

    A sign that names no worker is not credited to one that Kubernetes started after the fault.
    """
    started = {pod.uid for pod in step.started_by_operator}
    too_late = {run.uid for run in step.new_runs if step.done and run.t > step.done.t}
    in_time = (busy for busy in step.busy if busy.uid not in too_late)
    return sum(b.own or b.uid in started or not step.follows(b, "injected") for b in in_time)


def _others_ran(step: StepSeen) -> bool:
    """Returns whether a worker other than the victim could have worked after the fault."""
    assert step.victim
    at_fault = {pod.uid: pod.state for pod in select(step.before_fault, PodChanged)}
    later = select(step.since("injected"), PodChanged)
    ran = {uid for uid, state in at_fault.items() if state == "running"}
    ran |= {pod.uid for pod in later if pod.state in ("running", "exited 0")}
    return bool(ran - {step.victim.uid})


def _may_have_worked_unseen(step: StepSeen, task: Busy, harm: Harm) -> str:
    if unread := [each for each in select(step.entries, Unread) if each.uid != task.uid]:
        return f"Another worker may have done the work: {unread[0].text}. Give it more to do."
    if not task.own and (harm is Harm.HANG or _others_ran(step)):
        return "The sign of busy cannot show which worker did the work. Use a log line for busy."
    if len(step.busy) > _count(step):
        return "Another worker was busy, but was first seen after the step was done."
    return ""


def _skipped(step: StepSeen, why: str, *, timed: bool = False) -> Finding:
    text = (
        f"the step {step.name} was reported done, but {why}. "
        "If the operator means it, allow skipped-work in its file"
    )
    return broke("killed_work_is_not_done", text, timed=timed, transient=True)


def _unsure(why: str) -> Finding:
    text = f"The step was done with no more work than usual. {why}"
    return Finding("inconclusive", text, transient=True)
