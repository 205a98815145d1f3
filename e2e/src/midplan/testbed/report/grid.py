"""Arranges runs as a matrix for each point: faults down, policies across."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from midplan.testbed.verdict.outcome import Outcome


@dataclass(frozen=True)
class Grid:
    at: str
    policies: list[str]
    rows: list[tuple[str, list[int | None]]]
    """Each fault, and under each policy the index of its outcome."""


def grids(outcomes: Sequence[Outcome]) -> list[Grid]:
    """In the order first met. A repeated experiment gets a further row, so that none is hidden."""
    points: dict[str, dict[tuple[str, int], dict[str, int]]] = {}
    repeats: Counter[tuple[str, str, str]] = Counter()
    for index, run in enumerate(outcome.recording for outcome in outcomes):
        repeats[cell := (run.at, run.fault, run.policy)] += 1
        points.setdefault(run.at, {}).setdefault((run.fault, repeats[cell]), {})[run.policy] = index
    found = []
    for at, faults in points.items():
        policies = list(dict.fromkeys(policy for point, _, policy in repeats if point == at))
        rows = [
            (fault if nth == 1 else f"{fault} ({nth})", [cells.get(name) for name in policies])
            for (fault, nth), cells in faults.items()
        ]
        found.append(Grid(at, policies, rows))
    return found
