"""The faults of a soak, and their schedule.

A seed replays the schedule, but not the exact moment of a run that each fault hits.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from midplan.chaos.api_proxy import ApiFault, Call
from midplan.chaos.faults import FAULTS, Fault
from midplan.chaos.faults.silences import NodeLoss, Partition
from midplan.chaos.victim import Missed, Victim
from midplan.chaos.witness import Gate
from midplan.cluster.interface import SPARE, SpareNode
from midplan.kube import Key
from midplan.kube.resources import NODES
from midplan.testbed.reference.sandbox import ReferenceSandbox

RATE = 1.0
"""The default number of faults a second, on average."""
NODE_GAP = 30.0
"""The seconds between node faults. It ignores the rate, because each has to wait for a node."""
RUNNER_FAULTS = {"kill": 6, "delete": 3, "force-delete": 3, "evict": 3, "freeze": 1, "partition": 1}
API_FAULTS = {
    "throttle": 1,
    "plain-503": 1,
    "rpc-unavailable": 1,
    "etcd-timeout": 1,
    "reset": 1,
    "commit-then-fail": 2,
    "fail-then-commit": 2,
    "close-watches": 1,
}
CONTROLLER_FAULT = "controller-kill"
_API_FAULT_LASTS = 3.0
_ON_WRITES = (ApiFault.COMMIT_THEN_FAIL, ApiFault.FAIL_THEN_COMMIT)


class ApiFailure(Fault):
    """The next one to three calls, as the seed says, fail in one of the proxy's ways."""

    needs = ("proxy",)
    run_can_finish = True

    def __init__(self, how: ApiFault) -> None:
        self.name = how.value
        self._how = how

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        assert victim.proxy
        injection = victim.proxy.inject(self._how, self._hits, 1 + victim.seed % 3)

        async def hit() -> int:
            return injection.hits

        try:
            yield await victim.prove(f"a call met {self.name}", hit)
            # A write that was held back lands only after its caller has gone on.
            await asyncio.sleep(_API_FAULT_LASTS * victim.scale)
        finally:
            injection.clear()
        await injection.commit()

    def _hits(self, call: Call) -> bool:
        return call.method != "GET" or self._how not in _ON_WRITES


class NodeDeletion(NodeLoss):
    """The Node is deleted while its runner, cut off from the controller, goes on working."""

    name = "node-deletion"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        assert victim.node
        async with asynccontextmanager(Partition().inject)(victim):
            await victim.cluster.kube.delete(NODES, Key("", victim.node.name))
            yield "the Node is gone, and " + await victim.prove_process("running")
        await victim.node.destroy()


NODE_FAULTS = {fault.name: fault for fault in (NodeLoss(), NodeDeletion())}
EVERY_FAULT: dict[str, Fault] = (
    FAULTS | NODE_FAULTS | {name: ApiFailure(ApiFault(name)) for name in API_FAULTS}
)


@asynccontextmanager
async def held_on(
    sandbox: ReferenceSandbox, node: SpareNode, name: str, gate: Gate
) -> AsyncIterator[None]:
    """Holds the object's next run at `gate` on the node. Its later runs go elsewhere."""
    there = {
        "nodeSelector": {SPARE: node.name},
        "tolerations": [{"key": SPARE, "operator": "Exists"}],
    }
    hold = sandbox.witness.hold(name, gate)
    try:
        try:
            sandbox.witness.drift(name)
            await sandbox.edit(name, approvePlan="auto", runnerPodTemplate={"spec": there})
            await sandbox.reached(hold)
        finally:
            await sandbox.edit(name, runnerPodTemplate=None)
        if not hold.holding:
            raise Missed("another fault ended the run first")
        yield
    finally:
        # The hold is released here, because a machine that is switched off never hangs up.
        hold.release()


@dataclass(frozen=True)
class Step:
    at: float
    fault: str
    pick: int
    """A random number that chooses among the live runners, or chooses how a node fault goes."""


def schedule(seed: int, duration: float, rate: float = RATE) -> list[Step]:
    """Returns the steps in order of time.

    The controller is killed only in the first third, because a fresh process would hide any leak.
    """
    rng = random.Random(seed)
    weights = RUNNER_FAULTS | API_FAULTS
    # There are at most three kills, because a kubelet doubles its back-off with each restart.
    kills = range(min(max(1, round(duration / 100)), 3))
    steps = [
        Step(duration / 3 * (n + rng.random()) / len(kills), CONTROLLER_FAULT, 0) for n in kills
    ]
    at = 0.0
    while (at := at + rng.expovariate(rate)) < duration:
        (fault,) = rng.choices(list(weights), list(weights.values()))
        steps.append(Step(at, fault, rng.randrange(1000)))
    for n in range(int(duration / NODE_GAP)):
        fault = list(NODE_FAULTS)[(seed + n) % len(NODE_FAULTS)]
        steps.append(Step(NODE_GAP * (n + rng.random() / 4), fault, rng.randrange(1000)))
    return sorted(steps, key=lambda step: step.at)
