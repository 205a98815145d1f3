"""What an experiment needs of an operator. The reference is one Target among others."""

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
    """Where the first worker should run, if the fault needs a node to lose."""
    unharmed: Unharmed | None = None
    """What the operator did with no fault, if that is known already."""


@dataclass(frozen=True)
class Snapshot:
    """What there is at the last look. It is all deleted soon afterwards."""

    resource: Json | None = None
    pods: tuple[Json, ...] = ()
    error: str = ""
    """The last one in the operator's log."""


class Operator(ABC):
    """A Target that is running, and is being watched from outside.

    It notes `pod`, `failed`, `requeued`, `nudge-handled`, `ready` and `not-ready` in the timeline.
    """

    hang: Callable[[], Awaitable[str]] | None = None
    """Makes the work hang and says how, where the witness does not."""

    @abstractmethod
    async def victim(self) -> Pod:
        """Creates the resource, and returns its worker once that is at the point. Raises Missed."""

    @abstractmethod
    async def controller(self) -> Pod: ...

    @abstractmethod
    async def nudge(self) -> None:
        """Changes the resource, which a controller that is not wedged would act on."""

    def still_at_point(self) -> bool:
        return True

    def start_call(self) -> None:  # noqa: B027
        """Lets a call that is held before its first byte begin."""

    async def trigger(self) -> None:  # noqa: B027
        """Once the fault has landed, makes the operator call a worker that was idle."""

    async def release(self) -> None:  # noqa: B027
        """Lets the held run go on."""

    async def sample(self) -> None:  # noqa: B027
        """Notes whatever must be polled for."""

    async def follow(self) -> None:  # noqa: B027
        """Runs beside the experiment, for what is too brief to be sampled."""

    async def may_be_waiting(self) -> bool:
        """After the nudge: whether it could yet go on by itself, as after a back-off."""
        return False

    async def conclude(self) -> None:  # noqa: B027
        """Notes what can be told only at the last look."""

    async def leaks(self) -> list[str]:
        return []

    async def leftovers(self) -> list[str]:
        """Worker pods that remain, and are leaks only if an unharmed run leaves fewer."""
        return []

    async def snapshot(self) -> Snapshot:
        return Snapshot()

    async def examine(self) -> str:
        """Makes the tests that would have disturbed the run. Returns where it is parked."""
        return ""

    async def describe_pods(self) -> str:
        """Their state and last log lines."""
        return ""

    async def logs(self) -> dict[str, str]:
        return {}


class Target(ABC):
    name: str
    policy: str
    """The row that it has in a matrix."""
    command: str
    """The command line that runs an experiment on it, up to the fault."""
    timers: Timers
    preset: bool = False
    """Its outcomes are documented, so a matrix can hold it to them."""
    notice_budget: float | None = None
    """The longest time to notice that passes, unless the user sets another."""
    not_checked: tuple[str, ...] = ()
    also_passes: tuple[str, ...] = ()
    """Verdicts that pass beside survived and recovered."""
    points: tuple[Point, ...] = tuple(POINTS.values())
    default_point = "plan"
    default_fault = "kill"
    unharmed_first = False
    """An experiment on it needs the unharmed run's findings while it runs."""
    one_at_a_time = False
    """Its experiments would only wait for each other."""
    needs_our_images = True

    def point(self, name: str | None) -> Point:
        """Raises UsageError."""
        known = {point.name: point for point in self.points}
        return known[choose("point", name or self.default_point, known)]

    def unharmed_point(self, point: Point) -> str:
        """The point of the unharmed run with which a run at `point` is compared."""
        return self.default_point

    def admit(self, fault: Fault, cluster: Cluster) -> None:  # noqa: B027
        """Raises Unsupported, before anything is started, for a fault that cannot apply."""

    def extra_bound(self, point: Point) -> float:
        """How much longer than the testbed's bound its timers may take to run out."""
        return 0.0

    def time_to_notice(
        self, fault: Fault, point: Point, scale: float, failed: Entry | None, took: float
    ) -> float | None:
        """Under its own timers. It `took` this long to fail the call, or was wedged for as long."""
        return took if failed else None

    @abstractmethod
    def timers_in_force(self, fault: Fault, scale: float) -> dict[str, float]: ...

    @abstractmethod
    def deploy(self, trial: Trial) -> AbstractAsyncContextManager[Operator]:
        """Starts it in a sandbox. Raises Unsupported for a fault that cannot apply."""
