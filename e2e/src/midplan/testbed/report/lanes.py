"""Turns a timeline into swim lanes: bars for states, marks for events and curves for gauges."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Literal, TypeVar

from midplan.testbed.history import History
from midplan.testbed.history.entries import (
    CallSampled,
    Entry,
    Kind,
    LockChanged,
    MetricsSampled,
    PodChanged,
    StatusChanged,
    WitnessVisited,
    select,
)

Tone = Literal["plain", "busy", "good", "bad"]
State = tuple[str, Tone] | None
Entries = Sequence[Entry]
E = TypeVar("E", bound=Entry)


@dataclass(frozen=True)
class Bar:
    start: float
    end: float | None
    """None if the state still held at the end of the run."""
    label: str
    tone: Tone


@dataclass(frozen=True)
class Row:
    """One row of a lane. It holds either bars, marks or a curve."""

    name: str
    bars: Sequence[Bar] = ()
    marks: Sequence[float] = ()
    curve: Sequence[tuple[float, float]] = ()
    label: str = ""
    tone: Tone = "plain"


def lanes(run: History) -> dict[str, list[Row]]:
    """Returns the rows of each lane, and leaves out those for which nothing was recorded."""
    entries = run.timeline
    found = {
        "Fault": [*_fault(entries)],
        "Pod": [*_pods(entries), _marks(entries, "busy", "a worker got busy")],
        "Channel and calls": [
            Row("call", [_pending(bar) for bar in _sampled(entries, _call)]),
            Row("channel", _sampled(entries, _channel)),
            _marks(entries, "failed", "call failed", "bad"),
        ],
        "Queue": [
            _longest_running(entries),
            _marks(entries, "requeued", "key requeued", "good"),
            _marks(entries, "nudge-handled", "nudge acted on", "good"),
            _marks(entries, "exited", "controller exited", "bad"),
        ],
        "Lock": [Row("state lock", _bars(select(entries, LockChanged), _lock, merge=False))],
        "Conditions": [
            Row("Ready", _bars(select(entries, StatusChanged), _ready)),
            _marks(entries, "ready", "done", "good"),
            _marks(entries, "not-ready", "no longer done", "bad"),
            _marks(entries, "gave-up", "gave up", "bad"),
        ],
        "Witness": [*_visits(entries)],
    }
    filled = {
        lane: [row for row in rows if row.bars or row.marks or row.curve]
        for lane, rows in found.items()
    }
    return {lane: rows for lane, rows in filled.items() if rows}


def _of(entries: Entries, kind: Kind) -> list[Entry]:
    return [entry for entry in entries if entry.kind == kind]


def _by(entries: Sequence[E], key: Callable[[E], object]) -> Iterable[list[E]]:
    groups: dict[object, list[E]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return groups.values()


def _bars(changes: Sequence[E], state_of: Callable[[E], State], merge: bool = True) -> list[Bar]:
    """Returns a bar for each state, up to the next change. A state of None leaves a gap."""
    bars: list[Bar] = []
    previous: State = None
    for entry, following in zip_longest(changes, changes[1:]):
        state, end = state_of(entry), following.t if following else None
        if state and merge and state == previous:
            bars[-1] = replace(bars[-1], end=end)
        elif state:
            bars.append(Bar(entry.t, end, *state))
        previous = state
    return bars


def _sampled(entries: Entries, state_of: Callable[[CallSampled], State]) -> list[Bar]:
    """Returns bars for the sampled calls.

    A bar ends at a failure if there is one, because that time is more exact than the next sample's.
    """
    failures = [entry.t for entry in _of(entries, "failed")]
    return [
        replace(bar, end=next((t for t in failures if bar.start < t < bar.end), bar.end))
        if bar.end is not None
        else bar
        for bar in _bars(select(entries, CallSampled), state_of)
    ]


def _pending(bar: Bar) -> Bar:
    return replace(bar, label=f"{bar.label}, still pending") if bar.end is None else bar


def _marks(entries: Entries, kind: Kind, label: str, tone: Tone = "plain") -> Row:
    marks = [entry.t for entry in _of(entries, kind)]
    if len(marks) > 1:
        label += f", {len(marks)} times"
    return Row("", marks=marks, label=label, tone=tone)


def _fault(entries: Entries) -> Iterator[Row]:
    for entry in _of(entries, "step")[1:]:
        yield Row("", marks=[entry.t], label=entry.text)
    for entry in _of(entries, "injected")[:1]:
        yield _marks(entries, "injected", entry.text, "bad")
    yield _marks(entries, "missed", "the fault missed", "bad")
    yield _marks(entries, "triggered", "triggered")
    yield _marks(entries, "nudged", "nudged")
    yield _marks(entries, "approved", "plan approved")
    yield _marks(entries, "ended", "fault ended")


def _pods(entries: Entries) -> Iterator[Row]:
    for number, changes in enumerate(_by(select(entries, PodChanged), lambda pod: pod.uid), 1):
        yield Row(f"pod {number}", _bars(changes, _pod))


def _pod(entry: PodChanged) -> State:
    state = entry.state
    if state == "gone":
        return None
    if state == "running":
        return state, "busy"
    return state, "plain" if state in ("pending", "terminating", "succeeded", "exited 0") else "bad"


def _call(entry: CallSampled) -> State:
    return (entry.call, "busy") if entry.call else None


def _channel(entry: CallSampled) -> State:
    tones: dict[str, Tone] = {"READY": "good", "TRANSIENT_FAILURE": "bad"}
    channel = entry.channel
    return (channel, tones.get(channel, "plain")) if channel else None


def _lock(entry: LockChanged) -> State:
    return (entry.text, "busy") if entry.id else None


def _ready(entry: StatusChanged) -> State:
    tones: dict[str, Tone] = {"True": "good", "False": "bad"}
    if ready := entry.condition("Ready"):
        return f"{ready.status} {ready.reason}".strip(), tones.get(ready.status, "plain")
    return None


def _longest_running(entries: Entries) -> Row:
    curve: list[tuple[float, float]] = []
    for entry in select(entries, MetricsSampled):
        if (value := entry.longest) is None:
            continue
        # The gauge drops to 0 at once when a reconcile ends, so the curve must not slope down.
        if curve and value < curve[-1][1]:
            drop = max(curve[-1][0], entry.t - value)
            curve += [(drop, curve[-1][1]), (drop, 0.0)]
        curve.append((entry.t, value))
    if not curve:
        return Row("")
    peak, last = max(value for _, value in curve), curve[-1][1]
    label = f"{last:.0f}s and climbing" if last == peak > 0 else f"peak {peak:.0f}s"
    return Row("longest running", curve=curve, label=label)


def _visits(entries: Entries) -> Iterator[Row]:
    for at_gate in _by(select(entries, WitnessVisited), lambda visit: visit.gate):
        bars = []
        for visit in _by(at_gate, lambda visit: visit.number):
            first, last = visit[0], visit[-1]
            if (outcome := last.outcome) == "open":
                bars.append(Bar(first.t, None, first.text, "busy"))
            else:
                tone: Tone = "good" if outcome == "answered" else "plain"
                bars.append(Bar(first.t, last.t, f"{first.text}, then {outcome}", tone))
        yield Row(at_gate[0].gate, bars)
