"""Picks the few entries that tell a run's story from the many that were recorded."""

from collections.abc import Sequence

from midplan.testbed.history import History
from midplan.testbed.history.entries import (
    CallSampled,
    Entry,
    Kind,
    LockChanged,
    PodChanged,
    select,
)

_ONCE: tuple[Kind, ...] = ("landed", "failed", "requeued", "overdue", "nudged", "nudge-handled")
_ALWAYS: tuple[Kind, ...] = (
    *("step", "injected", "missed", "aborted", "ended", "ready", "not-ready", "lock", "exited"),
    *("triggered", "busy", "gave-up", "tried-again", "sibling", "approved", "restarted"),
    *("unworked", "resumed", "probed"),
)
_MAX_ENTRIES = 20


def injection_time(run: History) -> float:
    """Returns the time that reports count from, which is the injection's if there was one."""
    return next((entry.t for entry in run.timeline if entry.kind == "injected"), 0.0)


def key_entries(run: History) -> list[Entry]:
    entries = run.timeline
    start = next((i for i, entry in enumerate(entries) if entry.kind == "injected"), 0)
    before, after = entries[:start], entries[start:]
    chosen = [
        *_last(before, "aimed"),
        *(entry for entry in select(before, LockChanged)[-1:] if entry.id),
        *(entry for entry in select(before, CallSampled)[-1:] if entry.call),
        *(entry for entry in after if entry.kind in _ALWAYS),
        *{entry.kind: entry for entry in reversed(after) if entry.kind in _ONCE}.values(),
    ]
    kinds = {entry.kind for entry in after}
    if "ready" in kinds:
        chosen = _without_routine_locks(chosen)
    else:
        chosen += [*_last(after, "call"), *_last(after, "status")]
        if "failed" not in kinds:
            chosen += _last(after, "metrics")
    wanted = {id(entry) for entry in [*chosen, *_pod_changes(before, after)]}
    found = [entry for entry in entries if id(entry) in wanted]
    return found if len(found) <= _MAX_ENTRIES else found[: _MAX_ENTRIES - 5] + found[-5:]


def _last(entries: Sequence[Entry], kind: Kind) -> list[Entry]:
    return [entry for entry in entries if entry.kind == kind][-1:]


def _without_routine_locks(entries: list[Entry]) -> list[Entry]:
    """Keeps the lock that was held at the fault and its release, and drops the later locks."""
    routine = [entry for entry in entries if entry.kind == "lock"][2:]
    return [entry for entry in entries if entry not in routine]


def _pod_changes(before: Sequence[Entry], after: Sequence[Entry]) -> list[Entry]:
    """Returns the first change to each existing pod after the fault, and each new pod's start."""
    old = {pod.uid for pod in select(before, PodChanged)}
    news = {
        pod.uid: pod
        for pod in reversed(select(after, PodChanged))
        if pod.uid in old or pod.state == "running"
    }
    return list(news.values())
