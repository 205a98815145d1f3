"""What an experiment needs of an operator. The built-in pair is one Target among others."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from midplan.base.errors import choose
from midplan.chaos.faults import Fault
from midplan.chaos.points import POINTS, Point
from midplan.cluster.interface import Cluster, SpareNode
from midplan.kube import Pod
from midplan.testbed.stage import Stage
from midplan.testbed.timeline import Timeline
from midplan.testbed.timers import Timers


@dataclass(frozen=True)
class Scene:
    stage: Stage
    timeline: Timeline
    fault: Fault
    point: Point
    node: SpareNode | None
    """Where the first worker should run, if the fault needs a node to lose."""


class Subject(ABC):
    """An operator that is running, and is being watched from outside.

    It notes `pod`, `failed`, `requeued`, `nudge-handled`, `ready` and `not-ready` in the timeline.
    """

    @abstractmethod
    async def busy_worker(self) -> Pod:
        """Creates the resource, and returns its worker once that is at the point. Raises Missed."""

    @abstractmethod
    async def controller(self) -> Pod: ...

    @abstractmethod
    async def nudge(self) -> None:
        """Annotates the resource, which a controller that is not wedged would act on."""

    def still_busy(self) -> bool:
        return True

    def start_call(self) -> None:  # noqa: B027
        """Lets a call that is held before its first byte begin."""

    async def release(self) -> None:  # noqa: B027
        """Lets the held run go on."""

    async def sample(self) -> None:  # noqa: B027
        """Notes whatever must be polled for."""

    async def leaks(self) -> list[str]:
        return []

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
    not_checked: tuple[str, ...] = ()
    points: tuple[Point, ...] = tuple(POINTS.values())
    default_point = "plan"

    def point(self, name: str | None) -> Point:
        """Raises UsageError."""
        known = {point.name: point for point in self.points}
        return known[choose("point", name or self.default_point, known)]

    def admit(self, fault: Fault, cluster: Cluster) -> None:  # noqa: B027
        """Raises Unsupported, before anything is started, for a fault that cannot apply."""

    @abstractmethod
    def timers_in_force(self, fault: Fault, scale: float) -> dict[str, float]: ...

    @abstractmethod
    def deploy(self, scene: Scene) -> AbstractAsyncContextManager[Subject]:
        """Starts it in a namespace of its own. Raises Unsupported for a fault that cannot apply."""
