"""The verdict, as a pure function of a recording, so that a saved run can be judged again."""

from dataclasses import replace

from midplan.base.durations import format_duration
from midplan.testbed.verdict.advice import could_hide
from midplan.testbed.verdict.entries import (
    CallSampled,
    Entry,
    FaultMissed,
    Finished,
    Kind,
    PodChanged,
    Probed,
    Sibling,
    StatusChanged,
    Unworked,
    WitnessVisited,
    latest,
    select,
)
from midplan.testbed.verdict.invariants import controller_stays_up, violations
from midplan.testbed.verdict.outcome import GOOD, UNJUDGED, Outcome, Verdict
from midplan.testbed.verdict.timeline import REACTIONS, Recording, Unharmed, first_since_fault
from midplan.testbed.verdict.wedge import sign_of_life, signs_of_a_wedge

NO_FAULT = "none"
MAY_HAVE_FINISHED = (
    "The resource was done with no other worker seen at work, so the work may have "
    "ended before the fault took effect. Give the worker more to do."
)
_MUST_AWAIT_PROOF = ("apply", "after-apply")
_ENDED_BY_A_TIMEOUT = ("node-loss", "freeze", "partition", "hang")

First = dict[Kind, Entry]
"""The first entry of each kind since the injection."""
Decision = tuple[Verdict, list[str]]


def judge(recording: Recording) -> Outcome:
    first = first_since_fault(recording.timeline)
    if unjudged := _unjudged(recording, first):
        return unjudged
    verdict, why = _decide(recording, first)
    if broken := _violations(recording, first):
        verdict, why = "unsafe", [f"Broke {violation}." for violation in broken[:10]]
    injected, ready = first["injected"].t, first.get("ready")
    detect = recover = None
    if ready and verdict in (*GOOD, "late"):
        ended = first.get("ended") if recording.at in _MUST_AWAIT_PROOF else None
        recover = round(ready.t - (ended.t if ended and ended.t < ready.t else injected), 3)
    if recording.fault != NO_FAULT:
        noticed = first.get("failed") or first.get("gave-up")
        detect = round(noticed.t - injected, 3) if noticed else None
        why.insert(0, f"The fault landed: {first['landed'].text}.")
    outcome = Outcome(recording, verdict, tuple(why), detect, recover)
    return (
        replace(outcome, why=(*why, _over_budget_reason(recording)))
        if outcome.over_budget
        else outcome
    )


def as_baseline(unharmed: Outcome) -> Unharmed:
    """Summarises a run with the fault `none`, for other runs to be compared with."""
    if unharmed.verdict in UNJUDGED or not unharmed.entries("ready"):
        return Unharmed(problem=" ".join(unharmed.why))
    entries = unharmed.recording.timeline
    seconds = unharmed.entries("ready")[-1].t - _work_began(unharmed.recording)
    probe, sibling = latest(entries, Probed), latest(entries, Sibling)
    return Unharmed(
        seconds=round(max(seconds, 0), 3),
        leftovers=len(select(entries, Finished)[0].leftovers),
        answers_nudge=probe.answered if probe else None,
        answers_sibling=sibling.answered if sibling else None,
    )


def _unjudged(recording: Recording, first: First) -> Outcome | None:
    """Returns the outcome of a run that did not reach its end, or None for one that did."""
    stop = next((e for e in recording.timeline if e.kind in ("missed", "aborted")), None)
    if isinstance(stop, FaultMissed) and stop.unsupported:
        why = f"Not tested: {stop.text}.", could_hide(recording.fault)
        return Outcome(recording, "skipped", tuple(filter(None, why)))
    if stop and stop.kind == "aborted":
        reason = f"The run was cut short: {stop.text}."
    elif stop and recording.fault == NO_FAULT:
        reason = f"It did not finish unharmed: {stop.text}."
    elif stop:
        reason = f"The fault did not land: {stop.text}."
    elif "landed" in first and "finished" in first:
        return None
    elif recording.unharmed and recording.unharmed.problem:
        reason = f"Not run, since the run with no fault failed. {recording.unharmed.problem}"
    else:
        reason = "Nothing proves that the fault ran its course."
    return Outcome(recording, "inconclusive", (reason,))


def _violations(recording: Recording, first: First) -> list[str]:
    entries, unharmed = recording.timeline, recording.unharmed
    broken = violations(entries)
    visits = {visit.number: visit for visit in select(entries, WitnessVisited)}
    if "ready" in first and visits and (last := visits[max(visits)]).outcome == "hung-up":
        broken.append(
            f"killed_work_is_not_done: it is Ready, but its last {last.gate} was cut short"
        )
    if (unharmed and unharmed.problem) or (recording.fault == NO_FAULT and "ready" not in first):
        # The remaining checks blame the fault, but this operator fails even without one.
        return broken
    broken += controller_stays_up(entries, 1 if recording.fault == "controller-kill" else 0)
    if not unharmed:
        return broken
    unworked = latest(entries, Unworked)
    if unworked and not unworked.allowed and _work_was_cut(recording, first):
        broken.append(
            f"killed_work_is_not_done: {unworked.text}. Unharmed, the work takes "
            f"{unharmed.seconds:.1f}s. If the operator means it, allow skipped-work in its file"
        )
    if len(left := select(entries, Finished)[0].leftovers) > unharmed.leftovers:
        broken.append(
            f"nothing_leaks: it left behind {', '.join(left)}, where its unharmed run leaves "
            f"{unharmed.leftovers}. If the operator means it, allow leftover-pods in its file"
        )
    return broken


def _work_began(recording: Recording) -> float:
    starts = (e.t for e in reversed(recording.timeline) if e.kind in ("aimed", "triggered"))
    return next(starts, first_since_fault(recording.timeline)["injected"].t)


def _work_was_cut(recording: Recording, first: First) -> bool:
    """Returns whether the victim cannot have finished the work, going by the run with no fault.

    That is so if the victim had far too little time, or if the resource was done far too late to be
    the victim's work.
    """
    if not recording.unharmed or "ready" not in first:
        return False
    usual, began = recording.unharmed.seconds, _work_began(recording)
    took = first["ready"].t - began
    if recording.fault in _ENDED_BY_A_TIMEOUT and took >= usual + max(3, usual / 2):
        return True
    # The victim outlives these faults, so its time was not cut short.
    if recording.fault in ("partition", "hang"):
        return False
    had = min(first["landed"].t - began, took)
    return had < 0 or usual >= max(2 * had, had + 1)


def _over_budget_reason(recording: Recording) -> str:
    notice = format_duration(round(recording.notice_seconds or 0, 1))
    return (
        f"But under its own timers it would take {notice} to notice, which is over the budget of "
        f"{format_duration(recording.notice_budget or 0)}. Shorten them, or raise --notice-budget."
    )


def _decide(recording: Recording, first: First) -> Decision:
    lapses = [entry.t for entry in recording.timeline if entry.kind == "not-ready"]
    ready = "ready" in first and all(t <= first["ready"].t for t in lapses)
    if recording.fault == NO_FAULT:
        if ready:
            return "survived", ["With no fault, the object became Ready."]
        pods = select(recording.timeline, Finished)[0].pods
        reason = f"It did not finish unharmed: Ready did not come and stay.\n{pods}"
        return "inconclusive", [reason.strip()]
    if recording.unharmed and (problem := recording.unharmed.problem):
        return "inconclusive", [
            "Its recovery cannot be judged, as it fails with no fault.",
            problem,
        ]
    if "unclear" in first:
        return "inconclusive", [first["unclear"].text]
    if "unworked" in first:
        return _decide_unworked(recording, first, ready)
    unnoticed_hang = recording.fault == "hang" and ready and "failed" not in first
    if unnoticed_hang and not _work_was_cut(recording, first):
        return "inconclusive", ["The work ended in its usual time, so nothing shows that it hung."]
    if "probed" in first and (decision := _decide_overdue(recording, first, ready)):
        return decision
    if not ready and (gave_up := _final_give_up(recording)):
        after = gave_up.t - first["injected"].t
        return "gave-up", [f"After {after:.2f}s the operator gave up, and said so: {gave_up.text}."]
    return _decide_recovery(recording, first, ready)


def _final_give_up(recording: Recording) -> Entry | None:
    changes = [entry for entry in recording.timeline if entry.kind in ("gave-up", "tried-again")]
    return changes[-1] if changes and changes[-1].kind == "gave-up" else None


def _was_replaced(recording: Recording, first: First) -> bool:
    pods = select(recording.timeline, PodChanged)
    earlier = {pod.uid for pod in pods if pod.t <= first["injected"].t}
    return any(pod.uid not in earlier for pod in pods)


def _decide_unworked(recording: Recording, first: First, ready: bool) -> Decision:
    """Judges a resource that was done although no worker was busy after the fault.

    Unless the target file allows that, `_violations` overrides this verdict with `unsafe`.
    """
    if not _work_was_cut(recording, first):
        return "inconclusive", [MAY_HAVE_FINISHED]
    if not ready:
        return "stuck", ["The resource was done, but did not stay so."]
    if first.get("failed", first["ready"]).t > first["landed"].t + recording.bound:
        return "inconclusive", [f"It was done, but after the bound of {recording.bound:g}s."]
    return "recovered", ["It was done with no worker busy since, which the target's file allows."]


def _decide_overdue(recording: Recording, first: First, ready: bool) -> Decision | None:
    """Judges an operator that showed no reaction within the bound.

    It returns None if the usual rules apply.
    """
    entries, bound = recording.timeline, recording.bound
    silent = f"No reaction was seen within the bound of {bound:g}s."
    alive = sign_of_life(entries, bound)
    reactions = [first[kind] for kind in REACTIONS if kind in first]
    if not reactions:
        if signs := signs_of_a_wedge(entries, recording.unharmed, bound):
            return "wedged", [silent, *signs]
        unknown = "Nothing shows whether its reconcile is parked. Give the file a nudge or metrics."
        return "stuck", [silent, alive or unknown, "The work was never taken up again."]
    if not ready and not _final_give_up(recording):
        return None
    if ready and alive and "ended" in first and not _was_replaced(recording, first):
        return "survived", [alive, "The same worker finished once the fault had ended."]
    reaction = min(reactions, key=lambda entry: entry.t)
    after = reaction.t - first["injected"].t
    return "late", [silent, f"After {after:.2f}s, and a change to the object: {reaction.text}."]


def _decide_recovery(recording: Recording, first: First, ready: bool) -> Decision:
    entries, bound = recording.timeline, recording.bound
    failed, replaced = first.get("failed"), _was_replaced(recording, first)
    if ready and not replaced:
        if any(visit.outcome == "hung-up" for visit in select(entries, WitnessVisited)):
            return "inconclusive", ["The same worker finished, but it had to start its run again."]
        return "survived", ["The same worker finished its run, and the object is Ready."]
    if failed is None and "resumed" in first:
        if not ready:
            return "stuck", ["The restarted worker took up the work, but it was never done."]
        return "survived", [
            "Kubernetes restarted the worker in place, and the work was done there.",
            "Nothing shows that the operator noticed: vanish is the same death with no restart.",
        ]
    if failed is None:
        call = latest(entries, CallSampled)
        pending = not call or call.call
        if pending and "nudged" in first and "nudge-handled" not in first and not replaced:
            parked = f" It is parked in {call.text}." if call else ""
            return "wedged", [
                f"No failure was seen within the bound of {bound:g}s.{parked}",
                "A requestedAt nudge was absorbed.",
            ]
        return "inconclusive", ["The call was neither seen to fail nor seen to be pending."]
    if failed.t > first.get("triggered", first["landed"]).t + bound and "probed" not in first:
        late = f"The call did fail, but after the bound of {bound:g}s."
        return "inconclusive", [late, "On a slow cluster, raise MIDPLAN_TIME_SCALE."]
    noticed = f"It was noticed after {failed.t - first['injected'].t:.2f}s: {failed.text}"
    noticed = f"{noticed.rstrip('.')}."
    if "requeued" not in first and "resumed" not in first:
        return "stuck", [noticed, "The key was not requeued."]
    if not ready:
        last = f" Last seen: {status.text}" if (status := latest(entries, StatusChanged)) else ""
        return "stuck", [noticed, f"The key was requeued, but Ready did not come and stay.{last}"]
    worker = "the restarted worker" if "resumed" in first else "a new pod"
    return "recovered", [noticed, f"The key was requeued, and {worker} took the object to Ready."]
