"""The incidents that `midplan run` reproduces."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TYPE_CHECKING

from midplan.testbed.scenarios.result import ScenarioResult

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


def script(name: str) -> Callable[["Stage"], Awaitable[list[ScenarioResult]]]:
    """Any scenario but the experiment: it shows the failure first, and then the cure."""
    return import_module(f"{__name__}.{name.replace('-', '_')}").play  # type: ignore[no-any-return]
