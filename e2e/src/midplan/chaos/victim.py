"""What a fault is aimed at, and the means to prove that it landed."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from midplan.base.errors import MidplanError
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
    """The worker, busy at that point."""
    controller: Callable[[], Awaitable[Pod]]
    start_call: Callable[[], None]
    """At `upload` the call has not begun. This lets it, and elsewhere does nothing."""
    node: SpareNode | None
    keepalive_time: float
    scale: float
    seed: int
    hang: Callable[[], Awaitable[str]] | None = None
    """For another operator: makes its work hang, and says how."""

    async def prove(self, claim: str, check: Callable[[], Awaitable[object]]) -> str:
        """Returns `claim` once it is true. Raises Missed."""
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
    lines = (json.loads(line) for line in log.splitlines() if '"event": "chaos.fired"' in line)
    return sum(line.get("action") == action for line in lines)
