"""What a trial needs of a running operator, whether it is the reference or a target file's."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from midplan.base.documents import KeyPath
from midplan.base.errors import MidplanError
from midplan.chaos.faults import Fault
from midplan.chaos.points import Point
from midplan.chaos.victim import Victim
from midplan.kube import Json, Pod, Resource
from midplan.testbed.history import History
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage import Sandbox, Stage
from midplan.testbed.trial.timers import Timers
from midplan.testbed.workload import Step, Workload


@dataclass(frozen=True)
class Trial:
    """One run of an experiment."""

    stage: Stage
    timeline: Timeline
    fault: Fault
    point: Point
    timers: Timers
    """These are scaled already."""
    blank: History
    """The trial's history, but for its timeline."""
    unharmed: Sequence[History] = ()
    probed: bool = False
    """True if this unharmed run should show whether the operator answers a nudge and a sibling."""

    def history(self) -> History:
        return self.blank.model_copy(update={"timeline": tuple(self.timeline.entries)})


class Operator(ABC):
    """Only the abstract methods are needed. The others let a target add what it alone knows."""

    sandbox: Sandbox
    workload: Workload
    shared = False
    """True if other trials use the same pods of the operator meanwhile."""

    @abstractmethod
    def pods(self) -> list[Pod]:
        """Returns the operator's own pods."""

    @abstractmethod
    async def controller(self) -> Pod:
        """Returns the pod at which a fault for the operator is aimed."""

    @abstractmethod
    async def resource_of(self, step: Step, manifest: Json) -> Resource:
        """Returns the kind of an object that the workload creates."""

    @abstractmethod
    async def hang(self, victim: Victim) -> str:
        """Makes the work hang, and returns a sentence that says how."""

    @abstractmethod
    async def sample(self) -> None:
        """Records whatever cannot be watched and must be polled."""

    def mistake(self, key: KeyPath, problem: str) -> MidplanError:
        """Returns the error for a part of the workload that cannot work."""
        return MidplanError(problem)

    def refuse_a_blind_kill(self, pod: Pod) -> None:  # noqa: B027
        """Raises Unsupported if the operator's container cannot be told from its sidecars."""

    async def make_room(self) -> None:  # noqa: B027
        """Makes long-lived workers start again, since new pods now go to the spare node."""

    async def prepare(self, step: Step) -> None:  # noqa: B027
        """Creates what must be there before the step's action."""

    async def held_worker(self) -> Pod | None:
        """Waits until a worker is held at the point. With None, a busy worker is looked for."""
        return None

    def still_held(self) -> bool:
        return True

    def start_call(self) -> None:  # noqa: B027
        """Lets the call begin, if it is being held before its first byte."""

    async def release(self) -> None:  # noqa: B027
        """Lets the held work go on."""

    async def follow(self) -> None:  # noqa: B027
        """Runs in the background during the trial."""

    async def leaks(self) -> list[str]:
        """Returns what the operator still holds, and would not hold if it were at rest."""
        return []

    async def stack(self) -> str:
        """Returns the stack in which the operator is blocked, if that is known."""
        return ""

    def lacks_a_worker(self) -> bool:
        """Returns whether the target promises a worker that has not been seen so far."""
        return False

    async def describe(self) -> str:
        """Says what state the pods are in, for an unharmed run that went wrong."""
        return await self.sandbox.describe()
