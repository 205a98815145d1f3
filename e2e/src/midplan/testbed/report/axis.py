"""Places times across a chart. Positions are percentages, so a page needs no script to resize."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from midplan.testbed.verdict.moments import origin
from midplan.testbed.verdict.timeline import Recording

_MOST_TICKS = 8


@dataclass(frozen=True)
class Axis:
    start: float
    end: float
    zero: float
    injected: float | None
    bound: float | None

    @classmethod
    def of(cls, run: Recording) -> "Axis":
        times = [entry.t for entry in run.timeline] or [0.0]
        first = {entry.kind: entry.t for entry in reversed(run.timeline)}
        bound = first["landed"] + run.bound if "landed" in first else None
        end = max(times[-1], times[0] + 1)
        return cls(times[0], end, origin(run), first.get("injected"), bound)

    def x(self, t: float | None) -> float:
        """None is the right edge."""
        share = 1 if t is None else (t - self.start) / (self.end - self.start)
        return round(100 * min(max(share, 0), 1), 2)

    def since(self, t: float) -> str:
        return f"{t - self.zero:+.2f}s"

    def ticks(self) -> list[tuple[float, str]]:
        least = (self.end - self.start) / _MOST_TICKS
        power = 10 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        first, last = (self.start - self.zero) / step, (self.end - self.zero) / step
        return [
            (self.x(self.zero + n * step), f"{n * step:+g}s" if n else "0")
            for n in range(math.ceil(first), math.floor(last) + 1)
        ]

    def area(self, curve: Sequence[tuple[float, float]]) -> str:
        """The points of an SVG polygon under the curve, in a box of 100 by 100."""
        peak = max(value for _, value in curve) or 1
        closed = [(curve[0][0], 0), *curve, (curve[-1][0], 0)]
        return " ".join(f"{self.x(t)},{100 - 100 * value / peak:.1f}" for t, value in closed)
