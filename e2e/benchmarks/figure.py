"""A measured figure beside its baseline."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median


@dataclass
class Figure:
    name: str
    baseline_name: str
    unit: str
    target: float | None
    """The upper limit on the ratio of the medians, or on their difference if `additive`."""
    additive: bool = False
    ours: list[float] = field(default_factory=list)
    baseline: list[float] = field(default_factory=list)
    profile: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Samples, in milliseconds, of the steps that make up the figure."""

    def add(self, ours: float, baseline: float) -> None:
        self.ours.append(ours)
        self.baseline.append(baseline)

    def add_parts(self, item: str, by_size: dict[int, dict[str, float]]) -> None:
        """Adds each part's CPU seconds to the profile, for one item at each size."""
        for size, parts in by_size.items():
            for part, seconds in parts.items():
                self.profile[f"CPU per {item}, of {size:,}: {part}"].append(1000 * seconds / size)

    @property
    def result(self) -> float:
        ours, baseline = median(self.ours), median(self.baseline)
        return ours - baseline if self.additive else ours / baseline

    @property
    def met(self) -> bool:
        return self.target is None or self.result <= self.target

    def row(self) -> list[str]:
        shown = f"{{:+.1f}} {self.unit}" if self.additive else "{:.2f}x"
        target = "-" if self.target is None else shown.format(self.target)
        return [
            self.name,
            self._spread(self.ours),
            f"{self.baseline_name}: {self._spread(self.baseline)}",
            shown.format(self.result),
            target + ("" if self.met else ", MISSED"),
        ]

    def profile_rows(self) -> list[list[str]]:
        return [[step, f"{median(samples):.0f}"] for step, samples in self.profile.items()]

    def _spread(self, samples: list[float]) -> str:
        low, middle, high = (
            f"{float(f'{x:.3g}'):g}" for x in (min(samples), median(samples), max(samples))
        )
        return f"{middle} {self.unit}" + (f" ({low} to {high})" if low != high else "")
