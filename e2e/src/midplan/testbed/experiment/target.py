"""The interfaces between an experiment and an operator. The reference is one Target of many."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from midplan.base.errors import choose
from midplan.chaos.faults import Fault
from midplan.chaos.points import POINTS, Point
from midplan.cluster.interface import Cluster, SpareNode
from midplan.kube import Json, Pod
from midplan.testbed.experiment.timers import Timers
from midplan.testbed.stage import Stage
from midplan.testbed.verdict.entries import Entry
from midplan.testbed.verdict.timeline import Timeline, Unharmed


@dataclass(frozen=True)
class Trial:
    """One run of an experiment."""

    stage: Stage
    timeline: Timeline
    fault: Fault
    point: Point
    node: SpareNode | None
    """The node for the first worker, if the fault needs a node to take down."""
    unharmed: Unharmed | None = None
    """What the operator did with no fault, if that is known already."""


@dataclass(frozen=True)
class Snapshot:
    """The objects as they are at the end of a trial, just before the sandbox is deleted."""

    resource: Json | None = None
    pods: tuple[Json, ...] = ()
    error: str = ""
    """The last error in the operator's log."""


class Operator(ABC):
    """A Target that is running, and is being watched from outside.

    It notes `pod`, `failed`, `requeued`, `nudge-handled`, `ready` and `not-ready` in the timeline.
    """

    hang: Callable[[], Awaitable[str]] | None = None
    """Makes the work hang, and returns how. It is None if the witness causes the hang."""

    @abstractmethod
    async def victim(self) -> Pod:
        """Creates the resource, and returns its worker pod once that has reached the point.

        It raises Missed if no worker does.
        """

    @abstractmethod
    async def controller(self) -> Pod: ...

    @abstractmethod
    async def nudge(self) -> None:
        """Changes the resource, which a controller that is not wedged would act on."""

    def still_at_point(self) -> bool:
        return True

    def start_call(self) -> None:  # noqa: B027
        """Lets the call begin, if it is being held before its first byte."""

    async def trigger(self) -> None:  # noqa: B027
        """Once the fault has landed, makes the operator call a worker that was idle."""

    async def release(self) -> None:  # noqa: B027
        """Lets the held run go on."""

    async def sample(self) -> None:  # noqa: B027
        """Records in the timeline whatever cannot be watched and must be polled."""

    async def follow(self) -> None:  # noqa: B027
        """Runs in the background during the trial, to catch what is too brief for `sample`."""

    async def may_be_waiting(self) -> bool:
        """Returns whether, after the nudge, the operator could still go on by itself.

        It could if it is only backing off, for example.
        """
        return False

    async def conclude(self) -> None:  # noqa: B027
        """Records the conclusions that can be drawn only at the end of the trial."""

    async def leaks(self) -> list[str]:
        return []

    async def leftovers(self) -> list[str]:
        """Returns the worker pods that remain.

        They are leaks only if a run with no fault leaves fewer.
        """
        return []

    async def snapshot(self) -> Snapshot:
        return Snapshot()

    async def run_final_probes(self) -> str:
        """Runs the probes that would have disturbed the trial if they had come earlier.

        It returns the stack in which the operator is blocked, if that is known.
        """
        return ""

    async def describe_pods(self) -> str:
        """Returns the state and the last log lines of the trial's pods."""
        return ""

    async def logs(self) -> dict[str, str]:
        return {}


class Target(ABC):
    """Describes an operator that can be tested, and knows how to deploy it."""

    name: str
    policy: str
    """The name under which the target appears in a matrix."""
    command: str
    """The start of the command line that runs an experiment on the target, before `--fault`."""
    timers: Timers
    preset: bool = False
    """True if the target's verdicts are documented, so that a matrix can check them."""
    notice_budget: float | None = None
    """The longest time to notice that passes, unless the user sets another."""
    not_checked: tuple[str, ...] = ()
    also_passes: tuple[str, ...] = ()
    """The verdicts that pass in addition to survived and recovered."""
    points: tuple[Point, ...] = tuple(POINTS.values())
    default_point = "plan"
    default_fault = "kill"
    unharmed_first = False
    """True if the run with no fault must come first, because a trial uses its results."""
    one_at_a_time = False
    """True if the target's experiments cannot overlap, so a matrix starts one at a time."""
    needs_our_images = True

    def point(self, name: str | None) -> Point:
        """Returns the point of that name, or the default one. An unknown name raises UsageError."""
        known = {point.name: point for point in self.points}
        return known[choose("point", name or self.default_point, known)]

    def unharmed_point(self, point: Point) -> str:
        """Returns the point of the run with no fault that a run at `point` is compared with."""
        return self.default_point

    def check_supported(self, fault: Fault, cluster: Cluster) -> None:  # noqa: B027
        """Raises Unsupported, before anything is started, for a fault that cannot apply."""

    def extra_bound(self, point: Point) -> float:
        """Returns how far beyond the testbed's bound the target's own timers may run."""
        return 0.0

    def time_to_notice(
        self, fault: Fault, point: Point, scale: float, failed: Entry | None, took: float
    ) -> float | None:
        """Returns how long the fault would go unnoticed under the target's own timers, if known.

        `took` is how long the call took to fail in this run, or else how long it stayed wedged.
        """
        return took if failed else None

    @abstractmethod
    def timers_in_force(self, fault: Fault, scale: float) -> dict[str, float]: ...

    @abstractmethod
    def deploy(self, trial: Trial) -> AbstractAsyncContextManager[Operator]:
        """Starts the operator in a sandbox. It raises Unsupported if the fault cannot apply."""
