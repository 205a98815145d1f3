"""Does the operator stay up? A restart would cure any wedge, so it must not pass for a recovery."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from midplan.chaos.faults import Harm
from midplan.testbed.check.finding import Finding, broke
from midplan.testbed.history import History
from midplan.testbed.history.entries import CallFailed, Entry, MetricsSampled, of_kind, select


def check(history: History, unharmed: Sequence[History]) -> Iterator[Finding]:
    # An operator that cannot finish with no fault has a plainer problem, which `progress` reports.
    if history.harmed or all(step.done for step in history.steps):
        kills = 1 if history.harm is Harm.RESTART else 0
        for text in controller_stays_up(history.timeline, kills):
            yield broke(controller_stays_up.__name__, text)


def controller_stays_up(entries: Sequence[Entry], kills: int) -> list[str]:
    """The controller exits or loses its lead no more often than the `kills` aimed at it."""
    failures, samples = select(entries, CallFailed), select(entries, MetricsSampled)
    # One exit may show in each of these ways, so the longest list counts and not their sum.
    signs: list[Sequence[Entry]] = [
        of_kind(entries, "exited"),
        [entry for entry in failures if entry.reason == "NewLeader"],
        [new for old, new in pairwise(samples) if old.started != new.started],
    ]
    return [
        f"at {entry.t:.1f}s the controller exited or lost its lead, with no fault aimed at it "
        f"({entry.text})"
        for entry in max(signs, key=len)[kills:]
    ]
