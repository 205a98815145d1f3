"""What shows, from outside, that an operator noticed a fault: anything beyond an unharmed run."""

from collections.abc import Sequence
from itertools import pairwise

from midplan.testbed.history import History, StepSeen, usual_steps
from midplan.testbed.history.entries import Entry, MetricsSampled, first_of, of_kind, select
from midplan.testbed.history.steps import pod_of

_SAMPLE_LAG = 2.0


def reactions(step: StepSeen, unharmed: Sequence[History]) -> list[Entry]:
    """Returns the entries since the fault that an unharmed run would not have, in order."""
    usual = usual_steps(step.name, unharmed)
    pods = max((len(each.started_by_operator) for each in usual), default=0)
    work = max((len(each.busy) for each in usual), default=0)
    more_work = (busy for busy in step.busy[work:] if busy.own)
    signs = [*_complaints(step, unharmed), *step.started_by_operator[pods:], *more_work]
    wanted = set(map(id, signs))
    return [entry for entry in step.since("injected") if id(entry) in wanted]


def first_notice(step: StepSeen, unharmed: Sequence[History]) -> Entry | None:
    """The reference's failed call is preferred, since its watch may lag that of the new pod."""
    found = reactions(step, unharmed)
    return first_of(found, "failed") or next(iter(found), None)


def took_another_worker(step: StepSeen, unharmed: Sequence[History]) -> bool:
    """Returns whether the step needed more workers than it does unharmed.

    A restarted container counts as another worker only if the operator was seen to notice.
    """
    name = str if _complaints(step, unharmed) else pod_of
    usual = usual_steps(step.name, unharmed)
    if step.victim and any(each.busy for each in usual):
        workers = {name(uid) for uid in [step.victim.uid, *(busy.uid for busy in step.busy)]}
        return all(len(workers) > len({busy.uid for busy in each.busy}) for each in usual)
    # Kubernetes may well replace a worker during a deletion that does not need one.
    runs = step.started_by_operator if step.began.action == "delete" else step.new_runs
    new = [run for run in runs if name(run.uid) == run.uid]
    return len(new) > min((len(each.new_runs) for each in usual), default=1)


def _complaints(step: StepSeen, unharmed: Sequence[History]) -> list[Entry]:
    """Returns the entries since the fault in which the operator itself shows trouble.

    Its error counter is believed only if that stood still before the fault and in unharmed runs.
    """
    found = of_kind(step.since("injected"), "failed", "gave-up", "restarted")
    if not any(map(_counts_other_errors, [step.before_fault, *(run.timeline for run in unharmed)])):
        found += _new_errors([*step.earlier, *step.entries])
    return found


def _counts_other_errors(entries: Sequence[Entry]) -> bool:
    """Errors from before the first work are excused, since a first call often races a start."""
    began = first_of(entries, "busy", "ready")
    return any(began and error.t > began.t + _SAMPLE_LAG for error in _new_errors(entries))


def _new_errors(entries: Sequence[Entry]) -> list[MetricsSampled]:
    samples = select(entries, MetricsSampled)
    return [new for old, new in pairwise(samples) if new.errors > old.errors]
