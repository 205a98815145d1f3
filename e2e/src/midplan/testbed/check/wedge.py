"""Tells a wedge from a wait, for a step that did not end.

Silence alone proves nothing: a back-off is silent too. So each sign here counts only if the same
operator behaves otherwise in an unharmed run, or if its own metrics say so.
"""

from collections.abc import Sequence

from midplan.testbed.history import History, StepSeen
from midplan.testbed.history.entries import (
    ApiCalled,
    CallSampled,
    Entry,
    MetricsSampled,
    Sibling,
    latest,
    select,
)


def signs_of_a_wedge(step: StepSeen, unharmed: Sequence[History], bound: float) -> list[str]:
    """Returns a sentence for each sign that a reconcile is blocked."""
    if not step.first("nudged") or retried_call(step, unharmed):
        return []
    signs, absorbed = [], not answered_nudge(step.entries)
    if (longest := longest_reconcile(step)) > bound:
        signs.append(
            f"One reconcile has run for {longest:.0f}s, by the operator's own "
            "workqueue_longest_running_processor_seconds."
        )
        call = latest(step.entries, CallSampled)
        if call and call.call:
            signs.append(f"It is parked in {call.text}.")
    # An operator that has recorded the failure may ignore a change until its back-off is over.
    if absorbed and answers_nudge(unharmed) and not wrote_since_fault(step):
        signs.append("A change to the object was absorbed, though it is answered unharmed.")
    elif absorbed and signs:
        signs.append("A nudge was absorbed.")
    sibling = latest(step.entries, Sibling)
    if is_stuck_whole(step.entries, unharmed):
        signs.append("A sibling object was ignored, so the whole operator is stuck.")
    elif signs and sibling and sibling.answered:
        signs.append("A sibling object was taken up, so only this object's key is stuck.")
    return signs


def sign_of_life(step: StepSeen, unharmed: Sequence[History]) -> str:
    """Returns a sentence on what shows that no reconcile was blocked."""
    if call := retried_call(step, unharmed):
        return f"The operator is not wedged, but keeps trying {call.text}."
    if answered_nudge(step.entries):
        return "The operator answered a change to the object, so its reconcile is not parked."
    sample = latest(step.entries, MetricsSampled)
    if sample and sample.longest is not None:
        return "By the operator's own metrics, no reconcile is parked."
    if wrote_since_fault(step):
        return "The operator wrote to the resource after the fault."
    return (
        "Nothing shows whether its reconcile is parked. To find out, give the target file a "
        "`nudge` that the operator answers, or set `metrics` and leave out `concurrent`."
    )


def retried_call(step: StepSeen, unharmed: Sequence[History]) -> ApiCalled | None:
    """Returns the call that the API server refused last, if it is still being tried.

    That is so if it was refused before too, and its next try was not long overdue at the end.
    A read that fails unharmed too, as for an optional object, shows nothing.
    """
    calls = select(step.since("injected") or step.entries, ApiCalled)
    usual = {c.text for run in unharmed for c in select(run.timeline, ApiCalled) if not c.is_write}
    refused = [c for c in calls if c.failed and not c.injected and c.text not in usual]
    refused = [call for call in refused if not call.routine]
    times = [call.t for call in refused if call.text == refused[-1].text]
    end = (step.first("nudged") or step.entries[-1]).t
    if len(times) > 1 and end - times[-1] <= 2 * (times[-1] - times[0]) + 1:
        return refused[-1]
    return None


def answered_nudge(entries: Sequence[Entry]) -> bool | None:
    """Returns whether the operator wrote to the object after a nudge, or None if there was none."""
    kinds = [entry.kind for entry in entries if entry.kind in ("nudged", "wrote", "step")]
    if "nudged" not in kinds:
        return None
    return kinds[kinds.index("nudged") + 1 :][:1] == ["wrote"]


def answers_nudge(unharmed: Sequence[History]) -> bool | None:
    answers = (answered_nudge(run.timeline) for run in unharmed)
    return next((answer for answer in answers if answer is not None), None)


def answers_sibling(unharmed: Sequence[History]) -> bool | None:
    siblings = (latest(run.timeline, Sibling) for run in unharmed)
    return next((sibling.answered for sibling in siblings if sibling), None)


def is_stuck_whole(entries: Sequence[Entry], unharmed: Sequence[History]) -> bool:
    """Returns whether the operator ignored a sibling, though it takes one up unharmed."""
    sibling = latest(entries, Sibling)
    return bool(sibling and not sibling.answered and answers_sibling(unharmed))


def wrote_since_fault(step: StepSeen) -> bool:
    """Returns whether the operator wrote to the object between the fault and the nudge."""
    entries = step.since("injected") or step.entries
    kinds = (entry.kind for entry in entries if entry.kind in ("wrote", "nudged"))
    return next(kinds, None) == "wrote"


def longest_reconcile(step: StepSeen) -> float:
    sample = latest(step.entries, MetricsSampled)
    return (sample.longest or 0) if sample else 0
