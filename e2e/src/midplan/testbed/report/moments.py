"""Picks the few entries that tell a run's story from the many that were recorded."""

from collections.abc import Sequence

from midplan.testbed.timeline import Entry, Kind, Recording

_ONCE: tuple[Kind, ...] = ("landed", "failed", "requeued", "overdue", "nudged", "nudge-handled")
_ALWAYS: tuple[Kind, ...] = (
    *("injected", "missed", "aborted", "ended", "ready", "not-ready", "lock", "exited", "unworked"),
)
MOST = 20


def origin(run: Recording) -> float:
    """The time that reports count from: the injection, if there was one."""
    return next((entry.t for entry in run.timeline if entry.kind == "injected"), 0.0)


def moments(run: Recording) -> list[Entry]:
    entries = run.timeline
    start = next((i for i, entry in enumerate(entries) if entry.kind == "injected"), len(entries))
    before, after = entries[:start], entries[start:]
    chosen = [
        *_last(before, "aimed"),
        *_last(before, "missed"),
        *(entry for entry in _last(before, "lock") if entry.data["id"]),
        *(entry for entry in _last(before, "call") if entry.data["call"]),
        *(entry for entry in after if entry.kind in _ALWAYS),
        *{entry.kind: entry for entry in reversed(after) if entry.kind in _ONCE}.values(),
    ]
    kinds = {entry.kind for entry in after}
    if "ready" in kinds:
        chosen = _without_routine_locks(chosen)
    else:
        chosen += [*_last(after, "call"), *_last(after, "status")]
        chosen += [] if "failed" in kinds else _last(after, "metrics")
    wanted = {id(entry) for entry in [*chosen, *_pod_news(before, after)]}
    found = [entry for entry in entries if id(entry) in wanted]
    return found if len(found) <= MOST else found[: MOST - 5] + found[-5:]


def _last(entries: Sequence[Entry], kind: Kind) -> list[Entry]:
    return [entry for entry in entries if entry.kind == kind][-1:]


def _without_routine_locks(entries: list[Entry]) -> list[Entry]:
    """The lock that the fault found and its release matter. The next run's locks do not."""
    routine = [entry for entry in entries if entry.kind == "lock"][2:]
    return [entry for entry in entries if entry not in routine]


def _pod_news(before: Sequence[Entry], after: Sequence[Entry]) -> list[Entry]:
    """The first change to each pod that was there, and the start of each that was not."""
    old = {entry.data["uid"] for entry in before if entry.kind == "pod"}
    news = {
        entry.data["uid"]: entry
        for entry in reversed(after)
        if entry.kind == "pod" and (entry.data["uid"] in old or entry.data["state"] == "running")
    }
    return list(news.values())
