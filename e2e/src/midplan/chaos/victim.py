"""The victim is the pod that a fault is aimed at. Its methods prove that the fault landed."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from midplan.base.errors import MidplanError
from midplan.chaos.api_proxy import ApiProxy
from midplan.chaos.api_proxy.trap import Trap
from midplan.chaos.points import Point
from midplan.cluster.interface import Cluster, SpareNode
from midplan.cluster.waiting import poll
from midplan.kube import Pod

PROOF_TIMEOUT = 60.0


class Missed(MidplanError):
    """The fault did not land where it was aimed."""


@dataclass(frozen=True)
class Victim:
    cluster: Cluster
    point: Point
    pod: Pod
    """The worker that has reached the point, or the operator's pod if there are no workers."""
    controller: Callable[[], Awaitable[Pod]]
    keepalive_time: float
    scale: float
    seed: int
    node: SpareNode | None = None
    proxy: ApiProxy | None = None
    hang: Callable[["Victim"], Awaitable[str]] | None = None
    """Makes the work hang, and returns a sentence that says how."""
    start_call: Callable[[], None] = lambda: None
    """Lets the call begin at the point `upload`, where it is held."""
    trap: Trap | None = None
    """Holds the operator's write, if the point is one."""
    shared: bool = False
    """True if other trials use this operator too."""
    delete_resource: Callable[[], Awaitable[None]] | None = None

    async def prove(self, claim: str, check: Callable[[], Awaitable[object]]) -> str:
        """Polls `check` until it is true, and returns `claim`.

        It raises Missed if time runs out.
        """
        await poll(
            check,
            Missed(f"it never became true that {claim}"),
            within=PROOF_TIMEOUT * self.scale,
            every=0.05 * self.scale,
            back_off_to=0.4 * self.scale,  # On kind, each check costs a `docker exec`.
            retry_api_errors=False,
        )
        return claim

    async def prove_process(self, state: str, pod: Pod | None = None) -> str:
        target = pod or self.pod

        async def reached() -> bool:
            return await self.cluster.process_state(target) == state

        claim = f"the process of {target.metadata.name} is {state}"
        if not self.cluster.sees_processes_of(target):
            claim = f"the API server reports {target.metadata.name} {state}"
        return await self.prove(claim, reached)

    async def prove_chaos(self, action: str, times: int = 1) -> str:
        async def fired() -> bool:
            return chaos_firings(await self.cluster.logs(self.pod), action) >= times

        return await self.prove(f"the runner logged {times} x {action}", fired)


def chaos_firings(log: str, action: str) -> int:
    """Counts how often a runner's log says that a chaos rule with this action fired."""
    lines = (json.loads(line) for line in log.splitlines() if '"event": "chaos.fired"' in line)
    return sum(line.get("action") == action for line in lines)
