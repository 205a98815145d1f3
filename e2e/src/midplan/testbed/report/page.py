"""The report as one web page, with no script and nothing to fetch."""

import math
from collections import Counter
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from midplan.chaos.points import POINTS
from midplan.testbed.history import History
from midplan.testbed.report import common, findings, sweep
from midplan.testbed.report.lanes import lanes
from midplan.testbed.verdict.key_entries import key_entries
from midplan.testbed.verdict.outcome import Outcome

_MAX_TICKS = 8


def to_html(outcomes: Sequence[Outcome]) -> str:
    environment = Environment(
        loader=PackageLoader("midplan.testbed.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(common=common, axis_of=Axis, lanes=lanes, key_entries=key_entries)
    places = {id(outcome): index for index, outcome in enumerate(outcomes)}
    environment.globals.update(sweep=sweep, findings=findings, index_of=lambda e: places[id(e)])
    counts = Counter(each.verdict for each in outcomes if each.verdict != "skipped")
    page = environment.get_template("page.html")
    return common.printable(page.render(outcomes=outcomes, counts=counts, points=POINTS))


class Axis:
    """The time axis of a chart. Positions are percentages, so the page resizes with no script."""

    def __init__(self, run: History) -> None:
        times = [entry.t for entry in run.timeline] or [0.0]
        first = {entry.kind: entry.t for entry in reversed(run.timeline)}
        self.start, self.end = times[0], max(times[-1], times[0] + 1)
        self.zero, self.injected = run.zero, first.get("injected")
        self.bound = first["landed"] + run.bound if "landed" in first else None

    def x(self, t: float | None) -> float:
        """Returns the position of a time, in percent. None means the right edge."""
        share = 1 if t is None else (t - self.start) / (self.end - self.start)
        return round(100 * min(max(share, 0), 1), 2)

    def since(self, t: float) -> str:
        return f"{t - self.zero:+.2f}s"

    def ticks(self) -> list[tuple[float, str]]:
        least = (self.end - self.start) / _MAX_TICKS
        power = 10 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        first, last = (self.start - self.zero) / step, (self.end - self.zero) / step
        return [
            (self.x(self.zero + n * step), f"{n * step:+g}s" if n else "0")
            for n in range(math.ceil(first), math.floor(last) + 1)
        ]

    def area(self, curve: Sequence[tuple[float, float]]) -> str:
        """Returns the points of an SVG polygon under the curve, in a box of 100 by 100."""
        peak = max(value for _, value in curve) or 1
        closed = [(curve[0][0], 0), *curve, (curve[-1][0], 0)]
        return " ".join(f"{self.x(t)},{100 - 100 * value / peak:.1f}" for t, value in closed)
