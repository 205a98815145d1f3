"""What a soak measured, and whether that passes."""

from dataclasses import dataclass

MEMORY_GROWTH = 1.15
SPARE_TASKS = 4
SPARE_DESCRIPTORS = 12
"""The descriptor count has some slack, because idle connections to the API server come and go."""


@dataclass(frozen=True)
class Footprint:
    memory_mib: float
    tasks: int
    descriptors: int


@dataclass(frozen=True)
class SoakResult:
    seed: int
    objects: int
    landed: dict[str, int]
    missed: int
    applies: int
    approvals: int
    """The plans that waited for a person, because an Apply may have lost state."""
    wedged: list[str]
    not_ready: list[str]
    violations: list[str]
    before: Footprint
    """The controller's footprint at rest, after each object's first run."""
    midway: Footprint
    """The footprint under load, halfway through. It is of the same process as `after`."""
    after: Footprint

    @property
    def problems(self) -> list[str]:
        before, midway, after = self.before, self.midway, self.after
        growth = {
            "memory": after.memory_mib > midway.memory_mib * MEMORY_GROWTH,
            "tasks": after.tasks > before.tasks + SPARE_TASKS,
            "descriptors": after.descriptors > before.descriptors + SPARE_DESCRIPTORS,
        }
        return [
            *(["no fault landed"] if not self.landed else []),
            *(f"wedged: {worker}" for worker in self.wedged),
            *(f"not Ready: {state}" for state in self.not_ready),
            *self.violations,
            *(f"the controller's {name} grew" for name, grew in growth.items() if grew),
        ]
