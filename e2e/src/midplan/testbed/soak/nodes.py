"""The soak's node faults. Each borrows a spare node, moves a run there, and loses it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from midplan.chaos.faults import Fault, NodeLoss, Partition
from midplan.chaos.victim import Missed, Victim
from midplan.chaos.witness import Gate
from midplan.cluster.interface import SPARE, SpareNode
from midplan.kube import Key
from midplan.kube.resources import NODES
from midplan.testbed.reference.sandbox import ReferenceSandbox


class NodeDeletion(Fault):
    """The Node is deleted while its runner, cut off from the controller, goes on working."""

    name = "node-deletion"
    silent = lasting = needs_node = True

    async def strike(self, victim: Victim) -> AsyncIterator[str]:
        assert victim.node
        async with asynccontextmanager(Partition().strike)(victim):
            await victim.cluster.kube.delete(NODES, Key("", victim.node.name))
            yield "the Node is gone, and " + await victim.prove_process("running")
        await victim.node.destroy()


NODE_STRIKES = {fault.name: fault for fault in (NodeLoss(), NodeDeletion())}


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
            await sandbox.edit(name, runnerPodTemplate={"spec": there})
            await sandbox.reached(hold)
        finally:
            await sandbox.edit(name, runnerPodTemplate=None)
        if not hold.holding:
            raise Missed("another fault ended the run first")
        yield
    finally:
        hold.release()  # a machine that is switched off never hangs up
