"""The description of an operator that can be tested. The reference is one Target of many."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from contextlib import AbstractAsyncContextManager

from midplan.base.errors import UsageError, choose
from midplan.chaos.faults import Fault, Need
from midplan.chaos.points import Point, parse_write_point
from midplan.cluster.interface import Cluster
from midplan.testbed.history.entries import Entry
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.timers import Timers


class Target(ABC):
    name: str
    label: str
    """The name under which the target appears in a matrix."""
    command: str
    """The start of the command line that runs an experiment on the target, before `--fault`."""
    timers: Timers
    points: tuple[Point, ...]
    steps: tuple[str, ...] = ("create", "delete")
    default_point: str
    default_fault = "kill"
    preset = False
    """True if the target's verdicts are documented, so that a matrix can check them."""
    notice_budget: float | None = None
    """The longest time to notice that passes, unless the user sets another."""
    not_checked: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    mask: tuple[str, ...] = ()
    has_workers = True
    one_at_a_time = False
    """True if the target's experiments cannot overlap, so a matrix starts one at a time."""
    shares_operator = False
    """True if experiments that overlap use the same pods of the operator."""
    needs_our_images = False
    shows_its_calls = False
    """True if a wedge can be seen directly, so that no unharmed run has to be probed."""

    def point(self, name: str | None) -> Point:
        """Returns the point of that name, or the default one. An unknown name raises UsageError."""
        if name and (point := parse_write_point(name, self.steps[0])):
            choose("step", point.step, self.steps)
            return point
        if name and ":" in name:
            raise UsageError(
                f"{name[:200]!r} names no write. Give VERB:RESOURCE/NAME, such as "
                "create:pods/worker-*. `midplan sweep --dry-run` lists them"
            )
        known = {point.name: point for point in self.points}
        return known[choose("point", name or self.default_point, known)]

    def workload_key(self, point: Point) -> Hashable:
        """Experiments for which this is equal are compared with the same unharmed runs."""
        return self

    def bound(self, fault: Fault, point: Point, scale: float, budget: float | None) -> float:
        """Returns the seconds within which the operator must react to the fault."""
        return self.timers.bound * scale

    def time_to_notice(
        self, fault: Fault, point: Point, scale: float, noticed: Entry | None, took: float
    ) -> float | None:
        """Returns how long the fault would go unnoticed under the target's own timers, if known.

        `took` is how long that took in this run, or else how long the operator stayed wedged.
        """
        return took if noticed else None

    @abstractmethod
    def lacks(self, cluster: Cluster) -> Mapping[Need, str]:
        """Returns what a fault cannot use here, each with the reason that follows its name."""

    @abstractmethod
    def timers_in_force(self, fault: Fault, scale: float) -> dict[str, float]: ...

    @abstractmethod
    def deploy(self, trial: Trial) -> AbstractAsyncContextManager[Operator]:
        """Starts the operator in a sandbox."""
