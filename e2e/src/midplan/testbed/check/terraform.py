"""The reference's own invariants, which are read from the witness, the lock and the status."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from midplan.testbed.check.finding import Finding, broke
from midplan.testbed.history import History
from midplan.testbed.history.entries import (
    Aimed,
    Entry,
    LockChanged,
    Settled,
    StateSaved,
    StatusChanged,
    StepBegan,
    WitnessVisited,
    latest,
    select,
)

_SKEW = 1.0
"""The witness and the API server report by different routes, so the order of their entries is only
accurate to this many seconds.
"""

Entries = Sequence[Entry]


def applies_never_overlap(entries: Entries) -> Iterator[str]:
    for (_, end), (start, _) in pairwise(_effects(entries)):
        if start < end:
            yield f"at {start:.1f}s an Apply began its side effect while another was still at it"


def live_apply_keeps_its_lock(entries: Entries) -> Iterator[str]:
    effects = _effects(entries)
    for held, released in _lock_releases(entries):
        live = any(start < released < end - _SKEW for start, end in effects)
        if live and held.operation == "OperationTypeApply":
            yield f"at {released:.1f}s the lock was taken from an Apply that was still running"


def foreign_lock_is_left_alone(entries: Entries) -> Iterator[str]:
    ours = {owner for status in select(entries, StatusChanged) for owner in status.lock_owners}
    for held, released in _lock_releases(entries):
        if held.owner not in ours:
            yield f"at {released:.1f}s the lock of {held.owner} was released"


def lost_state_is_reported(entries: Entries) -> Iterator[str]:
    """A side effect that is repeated with no drift means lost state, which status must report."""
    reports = [
        status.t
        for status in select(entries, StatusChanged)
        if (apply := status.condition("Apply")) and apply.status == "False"
    ]
    visits = (visit for visit in select(entries, WitnessVisited) if visit.outcome == "open")
    for first, again in pairwise(visit for visit in visits if visit.gate == "apply"):
        if first.world == again.world and not any(first.t < t < again.t + _SKEW for t in reports):
            yield f"at {again.t:.1f}s a side effect was repeated, with no word of the earlier Apply"


def finished_apply_is_recorded(entries: Entries) -> Iterator[str]:
    """If the fault was aimed at no runner, an Apply that ran to its end must not be called lost."""
    aimed = latest(entries, Aimed)
    last = [visit for visit in select(entries, WitnessVisited) if visit.gate == "apply"][-1:]
    if not (aimed and not aimed.uid and last and last[0].outcome == "answered"):
        return
    for before, status in pairwise(select(entries, StatusChanged)):
        was, now = (each.condition("Apply") for each in (before, status))
        begins = now and now.status == "False" and not (was and was.status == "False")
        if begins and status.t > last[0].t + _SKEW:
            yield f"at {status.t:.1f}s an Apply that had finished was called lost"


def repeats_are_approved(entries: Entries) -> Iterator[str]:
    """After a side effect that no state recorded, the next one needs a person's approval.

    One that was recorded, even as tainted, is replaced and so is not made twice.
    """
    approvals = [entry.t for entry in entries if entry.kind == "approved"]
    saved = {resource for state in select(entries, StateSaved) for resource in state.resources}
    visits = (visit for visit in select(entries, WitnessVisited) if visit.outcome == "open")
    for first, again in pairwise(visit for visit in visits if visit.gate == "apply"):
        unrecorded = first.resource and first.resource not in saved
        if unrecorded and not any(first.t < t < again.t + _SKEW for t in approvals):
            yield f"at {again.t:.1f}s a side effect was made a second time, and nobody approved it"


def nothing_leaks(entries: Entries) -> Iterator[str]:
    if settled := latest(entries, Settled):
        yield from (f"leaked {leak}" for leak in settled.leaks)


def killed_work_is_not_done(entries: Entries) -> Iterator[str]:
    visits = select(entries, WitnessVisited)
    number = max((visit.number for visit in visits), default=None)
    last = [visit for visit in visits if visit.number == number]
    # A deletion is done too, and may well cut work short.
    work = takewhile(lambda e: not (isinstance(e, StepBegan) and e.action == "delete"), entries)
    ready = last and any(entry.kind == "ready" and entry.t > last[0].t for entry in work)
    if ready and last[-1].outcome == "hung-up":
        yield f"it is Ready, but its last {last[-1].gate} was cut short"


def conditions_follow_flux(entries: Entries) -> Iterator[str]:
    for status in select(entries, StatusChanged):
        if not status.conditions:
            continue
        ready, stalled = status.condition("Ready"), status.condition("Stalled")
        abnormal = [each for each in (status.condition("Reconciling"), stalled) if each]
        is_ready, observed = ready and ready.status == "True", status.observed_generation
        rules = {
            "Ready is missing": not ready,
            "Reconciling and Stalled are both present": len(abnormal) == 2,
            "Reconciling or Stalled is present but not True": any(
                condition.status != "True" for condition in abnormal
            ),
            "Ready is True beside Reconciling or Stalled": abnormal and is_ready,
            "a condition has no generation": any(
                not condition.observed_generation for condition in status.conditions
            ),
            "observedGeneration is ahead of the generation": observed > status.generation,
            "observedGeneration is not that of Ready": (is_ready or stalled)
            and observed != (ready and ready.observed_generation),
        }
        yield from (f"at {status.t:.1f}s {rule}" for rule, broken in rules.items() if broken)


INVARIANTS = (
    applies_never_overlap,
    live_apply_keeps_its_lock,
    foreign_lock_is_left_alone,
    lost_state_is_reported,
    finished_apply_is_recorded,
    repeats_are_approved,
    nothing_leaks,
    killed_work_is_not_done,
    conditions_follow_flux,
)


def check(history: History, unharmed: Sequence[History]) -> Iterator[Finding]:
    for invariant in INVARIANTS:
        for text in invariant(history.timeline):
            yield broke(invariant.__name__, text, transient=invariant is nothing_leaks)


def _effects(entries: Entries) -> list[tuple[float, float]]:
    """Returns when each side effect started and ended."""
    spans: dict[int, tuple[float, float]] = {}
    for visit in select(entries, WitnessVisited):
        if visit.gate == "apply":
            number = visit.number
            spans[number] = (spans[number][0], visit.t) if number in spans else (visit.t, math.inf)
    return list(spans.values())


def _lock_releases(entries: Entries) -> Iterator[tuple[LockChanged, float]]:
    """Yields each lock that was released, and when.

    A Lease that passes straight to another holder counts as released.
    """
    for held, after in pairwise(select(entries, LockChanged)):
        if held.id:
            yield held, after.t
