"""What shows, from outside, that an operator went on after a fault, or that it noticed one."""

from collections.abc import Sequence
from itertools import pairwise

from midplan.testbed.history import History, StepSeen, usual_steps
from midplan.testbed.history.entries import Entry, MetricsSampled, select
from midplan.testbed.history.steps import pod_of


def reactions(step: StepSeen, unharmed: Sequence[History]) -> list[Entry]:
    """Returns the entries since the fault that show that the work did not simply stop."""
    after = step.since("injected")
    # At a point before the step, the victim's first work is what the fault is there to disturb.
    disturbed = [busy for busy in step.busy[:1] if step.victim and busy.uid == step.victim.uid]
    signs = [
        *_complaints(step, unharmed),
        *step.started_by_operator,
        *(busy for busy in step.busy if busy.own and busy not in disturbed),
        *(entry for entry in after if entry.kind == "ready"),
    ]
    wanted = set(map(id, signs))
    return [entry for entry in after if id(entry) in wanted]


def first_notice(step: StepSeen, unharmed: Sequence[History]) -> Entry | None:
    """Returns the first entry since the fault that an unharmed run would not have."""
    after = step.since("injected")
    if failed := next((entry for entry in after if entry.kind == "failed"), None):
        return failed
    usual = usual_steps(step.name, unharmed)
    pods = max((len(each.started_by_operator) for each in usual), default=0)
    work = max((len(each.busy) for each in usual), default=0)
    signs = [*_complaints(step, unharmed), *step.started_by_operator[pods:], *step.busy[work:]]
    wanted = set(map(id, signs))
    return next((entry for entry in after if id(entry) in wanted), None)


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
    after = step.since("injected")
    found = [entry for entry in after if entry.kind in ("failed", "gave-up", "restarted")]
    everything = [*step.earlier, *step.entries]
    before = everything[: len(everything) - len(after)]
    if not any(map(_new_errors, [before, *(run.timeline for run in unharmed)])):
        found += _new_errors(everything)
    return found


def _new_errors(entries: Sequence[Entry]) -> list[MetricsSampled]:
    return [
        new for old, new in pairwise(select(entries, MetricsSampled)) if new.errors > old.errors
    ]
