"""What must hold whatever the fault. Each is a pure function that yields its violations."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from midplan.testbed.timeline import Entry

_SKEW = 1.0
"""The witness and the API server report by different routes, so their order is good to this."""

Entries = Sequence[Entry]


def applies_never_overlap(entries: Entries) -> Iterator[str]:
    for (_, end), (start, _) in pairwise(_effects(entries)):
        if start < end:
            yield f"at {start:.1f}s an Apply began its side effect while another was still at it"


def live_apply_keeps_its_lock(entries: Entries) -> Iterator[str]:
    for held, released in _lock_releases(entries):
        live = any(start < released < end - _SKEW for start, end in _effects(entries))
        if live and held.data["operation"] == "OperationTypeApply":
            yield f"at {released:.1f}s the lock was taken from an Apply that was still running"


def foreign_lock_is_left_alone(entries: Entries) -> Iterator[str]:
    ours = {owner for e in entries if e.kind == "status" for owner in e.data["lockOwners"]}
    for held, released in _lock_releases(entries):
        if held.data["owner"] not in ours:
            yield f"at {released:.1f}s the lock of {held.data['owner']} was released"


def lost_state_is_reported(entries: Entries) -> Iterator[str]:
    """Unless the world drifted, a side effect is made again only because state lacks the first."""
    reports = [
        entry.t
        for entry in entries
        if entry.kind == "status" and _conditions(entry).get("Apply", {}).get("status") == "False"
    ]
    visits = (e for e in entries if e.kind == "visit" and e.data["outcome"] == "open")
    for first, again in pairwise(visit for visit in visits if visit.data["gate"] == "apply"):
        repeat = first.data.get("world") == again.data.get("world")
        if repeat and not any(first.t < t < again.t + _SKEW for t in reports):
            yield f"at {again.t:.1f}s a side effect was repeated, with no word of the earlier Apply"


def nothing_leaks(entries: Entries) -> Iterator[str]:
    for entry in entries:
        if entry.kind == "finished":
            yield from (f"leaked {leak}" for leak in entry.data.get("leaks", ()))


def conditions_follow_flux(entries: Entries) -> Iterator[str]:
    for entry in entries:
        if entry.kind != "status" or not (conditions := _conditions(entry)):
            continue
        ready, observed = conditions.get("Ready", {}), entry.data["observedGeneration"]
        abnormal = [conditions[kind] for kind in ("Reconciling", "Stalled") if kind in conditions]
        settled = ready.get("status") == "True" or "Stalled" in conditions
        rules = {
            "Ready is missing": not ready,
            "Reconciling and Stalled are both present": len(abnormal) == 2,
            "Reconciling or Stalled is present but not True": any(
                condition["status"] != "True" for condition in abnormal
            ),
            "Ready is True beside Reconciling or Stalled": abnormal
            and ready.get("status") == "True",
            "a condition has no generation": any(
                not condition.get("observedGeneration") for condition in conditions.values()
            ),
            "observedGeneration is ahead of the generation": observed > entry.data["generation"],
            "observedGeneration is not that of Ready": settled
            and observed != ready.get("observedGeneration"),
        }
        yield from (f"at {entry.t:.1f}s {rule}" for rule, broken in rules.items() if broken)


INVARIANTS = (
    applies_never_overlap,
    live_apply_keeps_its_lock,
    foreign_lock_is_left_alone,
    lost_state_is_reported,
    nothing_leaks,
    conditions_follow_flux,
)


def violations(entries: Entries) -> list[str]:
    return [f"{check.__name__}: {found}" for check in INVARIANTS for found in check(entries)]


def controller_stays_up(entries: Entries, kills: int) -> list[str]:
    """The controller exits or loses its lead no more often than the `kills` aimed at it.

    A restart would cure any wedge, so it must not pass for a recovery.
    """
    failures = [entry for entry in entries if entry.kind == "failed"]
    samples = [entry for entry in entries if entry.kind == "metrics"]
    # One death may show in each of these ways, so they are not added up.
    signs = [
        [entry for entry in entries if entry.kind == "exited"],
        [entry for entry in failures if entry.data.get("reason") == "NewLeader"],
        [entry for entry in failures if entry.text == "the operator was restarted"],
        [
            new
            for old, new in pairwise(samples)
            if old.data.get("started") != new.data.get("started")
        ],
    ]
    return [
        f"controller_stays_up: at {entry.t:.1f}s the controller exited or lost its lead, "
        f"with no fault aimed at it ({entry.text})"
        for entry in max(signs, key=len)[kills:]
    ]


def _conditions(entry: Entry) -> dict[str, dict[str, Any]]:
    return {condition["type"]: condition for condition in entry.data["conditions"]}


def _effects(entries: Entries) -> list[tuple[float, float]]:
    """When each side effect started and ended."""
    spans: dict[int, tuple[float, float]] = {}
    for entry in entries:
        if entry.kind == "visit" and entry.data["gate"] == "apply":
            number = entry.data["number"]
            spans[number] = (spans[number][0], entry.t) if number in spans else (entry.t, math.inf)
    return list(spans.values())


def _lock_releases(entries: Entries) -> Iterator[tuple[Entry, float]]:
    """Each lock that was let go, and when. A Lease that passes straight to another counts."""
    for held, after in pairwise(entry for entry in entries if entry.kind == "lock"):
        if held.data["id"]:
            yield held, after.t
