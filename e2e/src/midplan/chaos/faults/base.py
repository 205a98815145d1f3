"""The one interface of every fault, whether it is aimed at a pod, a node or the API server."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from enum import StrEnum
from typing import Literal

from midplan.chaos.points import Point
from midplan.chaos.victim import Victim

Need = Literal["worker", "operator", "process", "node", "runner", "hang", "proxy"]
"""What a fault works through: a worker's pod, the operator's pod, access to a pod's processes, a
node to lose, midplan's own runner, a way to make the work hang, or the API proxy.
"""


class Harm(StrEnum):
    """What a fault does to the work in progress. A checker knows no more than this of a fault."""

    NONE = "none"
    DEATH = "death"
    """The worker ends at once, and its sockets close."""
    SHUTDOWN = "shutdown"
    """The worker is asked to end, and may finish its work first."""
    SILENCE = "silence"
    """The worker is no longer heard, and no socket closes."""
    HANG = "hang"
    """The work never ends, and the worker is otherwise healthy."""
    RESTART = "restart"
    """The operator ends, and the worker is not touched."""
    DELETION = "deletion"
    """The resource is deleted, so its work need not be finished."""
    STALL = "stall"
    """A call that the operator makes is never answered."""

    @property
    def silent(self) -> bool:
        return self in (Harm.SILENCE, Harm.HANG)


class Fault:
    """`midplan list` prints the docstring of each subclass."""

    name: str
    harm = Harm.NONE
    needs: tuple[Need, ...] = ("worker",)
    bug = ""
    """The bug that the fault looks for. It can go unseen if the fault is not run."""
    lasting = False
    """True if the fault goes on until the testbed ends it. A safe operator may wait for that."""
    run_can_finish = False
    """True if the worker can still finish, so work that was held for the fault is let go."""
    felt_by_all = False
    """True if the other trials that share the operator feel this fault at a write too."""
    patience = 150.0
    """The seconds that an operator has to come through this fault at a write."""

    def why_unavailable(self, lacks: Mapping[Need, str]) -> str:
        """Returns "" unless the fault needs what a target lacks. `lacks` gives each reason."""
        return next((f"{self.name} {lacks[need]}" for need in self.needs if need in lacks), "")

    def applies_at(self, point: Point) -> bool:
        return True

    def chaos_rules(self, point: Point, scale: float) -> str:
        """Returns the value of MIDPLAN_CHAOS that midplan's own runner must start with."""
        return ""

    async def access(self, victim: Victim, seconds: float) -> AbstractAsyncContextManager[None]:
        """Returns a context in which the fault can reach its process, for up to `seconds`."""
        if "process" not in self.needs:
            return nullcontext()
        if "worker" not in self.needs:
            return victim.cluster.reach(await victim.controller(), seconds)
        return victim.cluster.reach(victim.pod, seconds, network="operator" in self.needs)

    def inject(self, victim: Victim) -> AsyncIterator[str]:
        """Injects the fault, and yields the proof that it landed.

        The code after the yield ends the fault.
        """
        raise NotImplementedError
