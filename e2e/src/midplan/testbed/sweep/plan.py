"""Turns the writes of the unharmed runs into points, and those into a sweep's cells.

Two runs make their writes in different orders, so a point is a kind of write and not a position.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from midplan.chaos.api_proxy.writes import NO_CHANGE
from midplan.chaos.faults import WRITE_FAULTS, Harm
from midplan.chaos.faults.writes import WriteFault
from midplan.chaos.points import ANNOTATIONS, Point, Write, write_point
from midplan.testbed.history import History, StepSeen
from midplan.testbed.history.entries import ApiCalled, select
from midplan.testbed.history.names import Names

USUAL_FAULTS = tuple(name for name in WRITE_FAULTS if name != "api-stall")


@dataclass
class Plan:
    points: list[Point] = field(default_factory=list)
    in_deletion: set[str] = field(default_factory=set)
    """The names of the points at which the resource is being deleted already."""
    left_out: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    """Maps each reason to the writes that were left out for it."""

    def cells(self, faults: Sequence[str], at: Sequence[str] = ()) -> list[tuple[str, Point]]:
        """Returns the most telling first. Each of `at` is a part of a name, and may have `*`."""
        points = [p for p in self.points if not at or any(_is_part(each, p, self) for each in at)]
        # A framework's own notes are the least likely to show a bug of the operator's.
        points.sort(key=lambda point: bool(point.write and ANNOTATIONS in point.write.changes))
        chosen = (fault for fault in WRITE_FAULTS.values() if fault.name in faults)
        return [(f.name, point) for f in chosen for point in points if self._applies(f, point)]

    @property
    def omissions(self) -> list[str]:
        return [f"{reason}: {', '.join(writes)}" for reason, writes in self.left_out.items()]

    def _applies(self, fault: WriteFault, point: Point) -> bool:
        assert point.write
        if fault.harm is Harm.DELETION:
            return point.name not in self.in_deletion
        return point.write.guarded or not fault.needs_version


def plan_of(unharmed: Sequence[History]) -> Plan:
    plan = Plan()
    for steps in zip(*(run.steps for run in unharmed), strict=False):
        step, first = steps[0], unharmed[0].steps[0].name
        for write in _kinds(steps, unharmed, plan):
            plan.points.append(point := write_point(write, step.name, first))
            if step is unharmed[0].steps[-1]:
                plan.in_deletion.add(point.name)
    return plan


def _kinds(steps: Sequence[StepSeen], unharmed: Sequence[History], plan: Plan) -> Iterator[Write]:
    """Yields a pattern for each kind of write that this step has in every run.

    A write is known by the first of its changes that no earlier write to its object had. So the
    first write to match the pattern is that very one.
    """
    names = Names(unharmed)
    runs = [[(_place(call, names), call) for call in _writes(step)] for step in steps]
    changes: list[dict[Write, set[str]]] = [defaultdict(set) for _ in runs]
    for run, known in zip(runs, changes, strict=True):
        for place, call in run:
            if call.changed:
                known[place] |= set(call.changes)
    earlier: dict[Write, set[str]] = {}
    for place, call in runs[0]:
        steady = (c for c in call.changes if all(c in each.get(place, ()) for each in changes))
        new = next((change for change in steady if change not in earlier.get(place, ())), None)
        if not call.changed:
            plan.left_out[call.left_out or NO_CHANGE][str(place)] = None
            continue
        if not all(place in each for each in changes):
            plan.left_out["writes that only one unharmed run made"][str(place)] = None
        elif place in earlier and not new:
            plan.left_out["repeats of one kind of write"][str(place)] = None
        else:
            yield replace(place, changes=(new,) if new else (), guarded=call.guarded)
        earlier.setdefault(place, set()).update(call.changes)


def _writes(step: StepSeen) -> list[ApiCalled]:
    return [call for call in select(step.entries, ApiCalled) if call.is_write]


def _place(call: ApiCalled, names: Names) -> Write:
    return Write(call.verb, call.resource, names.steady(call.name), call.subresource)


def _is_part(text: str, point: Point, plan: Plan) -> bool:
    """A point's whole name picks that point alone."""
    if any(each.name == text for each in plan.points):
        return point.name == text
    return fnmatchcase(point.name.lower(), f"*{text.strip().lower()}*")
