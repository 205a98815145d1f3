"""Picks the few entries that tell a run's story from the many that were recorded."""

from midplan.testbed.history import History
from midplan.testbed.history.entries import (
    ApiCalled,
    CallSampled,
    Entry,
    Kind,
    LockChanged,
    PodChanged,
    first_of,
    of_kind,
    select,
)

_ONCE: tuple[Kind, ...] = ("landed", "failed", "requeued", "overdue", "nudged", "nudge-handled")
_ALWAYS: tuple[Kind, ...] = (
    *("step", "injected", "missed", "aborted", "ended", "ready", "not-ready", "exited"),
    *("triggered", "busy", "gave-up", "tried-again", "sibling", "approved", "restarted"),
    *("unworked", "resumed", "probed"),
)
_MAX_ENTRIES = 20


def key_entries(run: History) -> list[Entry]:
    entries = run.timeline
    start = next((i for i, entry in enumerate(entries) if entry.kind == "injected"), 0)
    before, after = entries[:start], entries[start:]
    held = [lock for lock in select(before, LockChanged)[-1:] if lock.id]
    locks = [*held, *of_kind(after, "lock")]
    # These are the first change to each existing pod after the fault, and each new pod's start.
    old = {pod.uid for pod in select(before, PodChanged)}
    pods = [pod for pod in select(after, PodChanged) if pod.uid in old or pod.state == "running"]
    chosen = [
        *of_kind(before, "aimed")[-1:],
        *(entry for entry in select(before, CallSampled)[-1:] if entry.call),
        *of_kind(after, *_ALWAYS),
        *(first_of(after, kind) for kind in _ONCE),
        *{pod.uid: pod for pod in reversed(pods)}.values(),
    ]
    if run.at_write:  # Each call that changed something or failed is told once.
        calls = (call for call in select(after, ApiCalled) if call.changed or call.failed)
        chosen += {call.text: call for call in reversed([*calls])}.values()
    if first_of(after, "ready"):
        # The lock that was held at the fault and its release matter. The later locks are routine.
        chosen += locks[:2]
    else:
        chosen += [*locks, *of_kind(after, "call")[-1:], *of_kind(after, "status")[-1:]]
        if not first_of(after, "failed"):
            chosen += of_kind(after, "metrics")[-1:]
    wanted = set(map(id, chosen))
    found = [entry for entry in entries if id(entry) in wanted]
    return found if len(found) <= _MAX_ENTRIES else found[: _MAX_ENTRIES - 5] + found[-5:]
