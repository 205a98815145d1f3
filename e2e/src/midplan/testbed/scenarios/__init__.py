"""The incidents that `midplan run` reproduces.

Each scenario is a module with a function `play(stage)`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from midplan.testbed.stage import Stage

EXPERIMENT = "runner-killed"
SCENARIOS = {
    EXPERIMENT: "A worker pod dies mid-call. One experiment: a policy, a fault and a point.",
    "lost-requeue": "A priority queue merges a timer into an add, and nothing runs again.",
    "blocked-shutdown": "A worker does not stop, and the manager runs out its grace period.",
    "lost-status-write": "A failed status write is dropped, and finished work stays postponed.",
    "stale-pods": "Pods linger as Failed or Unknown after their node comes back.",
}


@dataclass(frozen=True)
class ScenarioResult:
    """The result of one run within a scenario, which shows either the failure or a cure."""

    title: str
    expected: str
    observed: str
    """What happened, in the same few words as `expected`, such as "stalls" or "converges"."""
    evidence: tuple[str, ...] = ()

    @property
    def as_described(self) -> bool:
        return self.observed == self.expected


def load_scenario(name: str) -> Callable[["Stage"], Awaitable[list[ScenarioResult]]]:
    """Returns the `play` of any scenario except EXPERIMENT.

    It shows the failure first, and then the cure.
    """
    return import_module(f"{__name__}.{name.replace('-', '_')}").play  # type: ignore[no-any-return]
