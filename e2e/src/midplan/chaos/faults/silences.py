"""Faults that close no socket."""

import signal
from collections.abc import AsyncIterator

from midplan.chaos.faults.base import Fault, Harm
from midplan.chaos.points import Point
from midplan.chaos.victim import Missed, Victim
from midplan.kube import Key, Node
from midplan.kube.resources import NODES


class NodeLoss(Fault):
    """The node and its pods go silent. Then it is deleted, or with an odd seed it comes back."""

    name = "node-loss"
    harm = Harm.SILENCE
    needs = ("worker", "node")
    bug = "a wait for a pod that stays Terminating, since no kubelet confirms its end"
    lasting = True

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        node, kube = victim.node, victim.cluster.kube
        if node is None or victim.pod.spec.node_name != node.name:
            raise Missed("the worker is not on the node that was to be lost")

        async def noticed() -> bool:
            return not Node.model_validate(await kube.get(NODES, Key("", node.name))).ready

        # The node is cordoned, or the replacement pod could be scheduled there before the node is
        # known to be lost.
        await kube.patch(NODES, Key("", node.name), {"spec": {"unschedulable": True}})
        await node.silence()
        await victim.prove_process("stopped")
        victim.start_call()
        yield await victim.prove(f"the node controller finds {node.name} not Ready", noticed)
        await (node.restore() if victim.seed % 2 else node.destroy())


class Freeze(Fault):
    """SIGSTOP to every process in the pod. Its sockets stay open."""

    name = "freeze"
    harm = Harm.SILENCE
    needs = ("worker", "process")
    bug = "a call with no keepalive or deadline, which waits for ever on a silent worker"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        await victim.cluster.signal(victim.pod, signal.SIGSTOP, everything=True)
        yield await victim.prove_process("stopped")


class Partition(Fault):
    """Packets to and from the controller are dropped, while the runner goes on working."""

    name = "partition"
    harm = Harm.SILENCE
    needs = ("worker", "process", "operator")
    bug = "a call that waits for ever on dropped packets, or work that is done twice"
    lasting = True
    run_can_finish = True

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        async with victim.cluster.partition(victim.pod, await victim.controller()):
            yield "packets are dropped, and " + await victim.prove_process("running")


class Hang(Fault):
    """The handler never answers, while the transport stays healthy."""

    name = "hang"
    harm = Harm.HANG
    needs = ("worker", "hang")
    bug = "a call with no deadline, which waits for ever on a stuck handler that answers pings"

    def chaos_rules(self, point: Point, scale: float) -> str:
        # At the other points no rule is needed, because the witness never releases its hold.
        return "Upload:hang" if point.name == "upload" else ""

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        assert victim.hang
        victim.start_call()
        yield f"{await victim.hang(victim)}, and {await victim.prove_process('running')}"
