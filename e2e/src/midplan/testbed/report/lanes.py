"""Turns a timeline into swim lanes: bars for states, marks for events and curves for gauges."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import Literal

from midplan.testbed.history import History
from midplan.testbed.history.entries import (
    ApiCalled,
    CallSampled,
    E,
    Entry,
    Kind,
    LockChanged,
    MetricsSampled,
    PodChanged,
    StatusChanged,
    WitnessVisited,
    of_kind,
    select,
)
from midplan.testbed.report.common import grouped

_MOST_ROWS, _MOST_MARKS = 8, 200

Tone = Literal["plain", "busy", "good", "bad"]
State = tuple[str, Tone] | None
Entries = Sequence[Entry]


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

    name: str = ""
    bars: Sequence[Bar] = ()
    marks: Sequence[float] = ()
    curve: Sequence[tuple[float, float]] = ()
    label: str = ""
    tone: Tone = "plain"


def lanes(run: History) -> dict[str, list[Row]]:
    """Returns the rows of each lane, and leaves out those for which nothing was recorded."""
    entries = run.timeline
    pods = grouped(select(entries, PodChanged), lambda pod: pod.uid).values()
    gates = grouped(select(entries, WitnessVisited), lambda visit: visit.gate)
    found = {
        "Fault": [
            *(Row(marks=[step.began.t], label=step.began.text) for step in run.steps[1:]),
            *(_marks(entries, e.kind, e.text, "bad") for e in of_kind(entries, "injected")[:1]),
            _marks(entries, "missed", "the fault missed", "bad"),
            _marks(entries, "triggered", "triggered"),
            _marks(entries, "nudged", "nudged"),
            _marks(entries, "approved", "plan approved"),
            _marks(entries, "ended", "fault ended"),
        ],
        "Pod": [
            *(Row(f"pod {number}", _bars(pod, _pod)) for number, pod in enumerate(pods, 1)),
            _marks(entries, "busy", "a worker got busy"),
        ],
        "API calls": [*_api_calls(select(entries, ApiCalled), run.zero)],
        "Channel and calls": [
            Row("call", [_pending(bar) for bar in _sampled(entries, _call)]),
            Row("channel", [*_sampled(entries, _channel)]),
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
        "Witness": [Row(gate, [*_visits(visits)]) for gate, visits in gates.items()],
    }
    filled = {
        lane: [row for row in rows if row.bars or row.marks or row.curve]
        for lane, rows in found.items()
    }
    return {lane: rows for lane, rows in filled.items() if rows}


def _bars(changes: Sequence[E], state_of: Callable[[E], State], merge: bool = True) -> list[Bar]:
    """Returns a bar for each state, up to the next change. A state of None leaves a gap."""
    states = [(entry.t, state_of(entry)) for entry in changes]
    if merge:
        states = [next(same) for _, same in groupby(states, lambda each: each[1])]
    spans = zip_longest(states, [t for t, _ in states[1:]])
    return [Bar(start, end, *state) for (start, state), end in spans if state]


def _sampled(entries: Entries, state_of: Callable[[CallSampled], State]) -> Iterator[Bar]:
    """Yields bars for the sampled calls.

    A bar ends at a failure if there is one, because that time is more exact than the next sample's.
    """
    failures = [entry.t for entry in of_kind(entries, "failed")]
    for bar in _bars(select(entries, CallSampled), state_of):
        during = (t for t in failures if bar.end is not None and bar.start < t < bar.end)
        yield replace(bar, end=next(during, bar.end))


def _pending(bar: Bar) -> Bar:
    return replace(bar, label=f"{bar.label}, still pending") if bar.end is None else bar


def _marks(entries: Entries, kind: Kind, label: str, tone: Tone = "plain") -> Row:
    marks = [entry.t for entry in of_kind(entries, kind)]
    if len(marks) > 1:
        label += f", {len(marks)} times"
    return Row(marks=marks, label=label, tone=tone)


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
    return (entry.channel, tones.get(entry.channel, "plain")) if entry.channel else None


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
        return Row()
    peak, last = max(value for _, value in curve), curve[-1][1]
    label = f"{last:.0f}s and climbing" if last == peak > 0 else f"peak {peak:.0f}s"
    return Row("longest running", curve=curve, label=label)


def _visits(at_gate: Sequence[WitnessVisited]) -> Iterator[Bar]:
    for visit in grouped(at_gate, lambda visit: str(visit.number)).values():
        first, last = visit[0], visit[-1]
        if last.outcome == "open":
            yield Bar(first.t, None, first.text, "busy")
        else:
            tone: Tone = "good" if last.outcome == "answered" else "plain"
            yield Bar(first.t, last.t, f"{first.text}, then {last.outcome}", tone)


def _api_calls(calls: Sequence[ApiCalled], since: float) -> Iterator[Row]:
    """Returns a row for the writes that were made, and one for each of the latest failures.

    A failure from before the fault is routine, such as the 404 that precedes a create.
    """
    if made := [call.t for call in calls if call.changed and not call.failed]:
        yield Row("writes", marks=made[:_MOST_MARKS], label=f"{len(made)} made", tone="busy")
    failures = grouped((c for c in calls if c.failed and c.t >= since), lambda call: call.text)
    for text, alike in sorted(failures.items(), key=lambda pair: -pair[1][-1].t)[:_MOST_ROWS][::-1]:
        label = text if len(alike) == 1 else f"{text}, {len(alike)} times"
        name = "by the fault" if alike[0].injected else "refused"
        yield Row(name, marks=[call.t for call in alike[:_MOST_MARKS]], label=label, tone="bad")
