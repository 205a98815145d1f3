"""What a scenario returns. Each scenario is a module whose `play(stage)` gives a list of these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScenarioResult:
    """One run within a scenario: the failure, or a cure."""

    title: str
    expected: str
    observed: str
    """What was measured, in the same few words as `expected`: "stalls", "converges"."""
    evidence: tuple[str, ...] = ()

    @property
    def as_described(self) -> bool:
        return self.observed == self.expected
