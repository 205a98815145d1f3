"""The faults that can be injected. To add one, write a class like these and put it in FAULTS."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import ClassVar, Literal

from midplan.base.errors import MidplanError
from midplan.chaos.points import BUSY, IDLE, POINTS, Point
from midplan.chaos.victim import Missed, Victim
from midplan.kube import Key, Node
from midplan.kube.resources import NODES, PODS
from midplan.kube.transport import Request


class Fault:
    """The base class of faults. `midplan list` prints the docstring of each subclass."""

    name: ClassVar[str]
    points: ClassVar[tuple[str, ...]] = tuple(POINTS)
    harmless = False
    """True if a run under a good policy should not even notice the fault."""
    silent = False
    """True if the fault closes no socket.

    It is injected after the call has been quiet for a while, because keepalive pings have been
    known to stop early.
    """
    lasting = False
    """True if the fault lasts until some time after it is noticed.

    A safe controller may wait for it to end.
    """
    run_can_finish = False
    """True if the run can still finish, so the witness releases it after the fault."""
    reaches: Literal["", "worker", "network", "controller"] = ""
    """What the fault needs access to on a node. It is empty if the API server is enough."""
    needs_node = False
    needs_runner = False
    """True if the fault works through our runner or witness, so no other operator can have it."""

    def applies_at(self, point: str) -> bool:
        return point in (*self.points, BUSY.name, IDLE.name)

    def chaos_rules(self, point: Point, scale: float) -> str:
        """Returns the value of MIDPLAN_CHAOS that the victim must start with."""
        return ""

    def inject(self, victim: Victim) -> AsyncIterator[str]:
        """Injects the fault, and yields the proof that it landed.

        The code after the yield ends the fault.
        """
        raise NotImplementedError


class Kill(Fault):
    """SIGKILL, as from the OOM killer."""

    name = "kill"
    reaches = "worker"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        await victim.cluster.signal(victim.pod, signal.SIGKILL)
        yield await victim.prove_process("gone")


class Vanish(Fault):
    """SIGKILL, and the pod and its address never come back, whatever its restartPolicy."""

    name = "vanish"
    reaches = "worker"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        cluster, pod = victim.cluster, victim.pod
        # The pod is deleted before its process is killed, or the kubelet could restart the process.
        # The process is stopped first, or it could act on the kubelet's SIGTERM.
        await cluster.signal(pod, signal.SIGSTOP, everything=True)
        if not await cluster.kube.delete(PODS, pod.key, uid=pod.uid, grace=0):
            raise Missed("the pod had already gone")
        with suppress(MidplanError):  # The kubelet's own SIGKILL may have come first.
            await cluster.signal(pod, signal.SIGKILL, everything=True)
        yield await victim.prove_process("gone") + ", and its pod is deleted"


class Delete(Fault):
    """The pod is deleted, with its grace period."""

    name = "delete"
    grace: int | None = None

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        pod = victim.pod
        if not await victim.cluster.kube.delete(PODS, pod.key, uid=pod.uid, grace=self.grace):
            raise Missed("the pod had already gone")
        yield await victim.prove_process("gone")


class ForceDelete(Delete):
    """The Pod object vanishes at once, before its process does."""

    name = "force-delete"
    grace = 0


class Evict(Fault):
    """The pod is evicted, as by a node drain."""

    name = "evict"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        key = victim.pod.key
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": key._asdict()}
        await victim.cluster.kube.request(
            Request("POST", PODS.path(*key, "eviction"), body=eviction)
        )
        yield await victim.prove_process("gone")


class NodeLoss(Fault):
    """The node and its pods go silent. Then it is deleted, or with an odd seed it comes back."""

    name = "node-loss"
    silent = lasting = needs_node = True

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
    reaches = "worker"
    silent = True

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        await victim.cluster.signal(victim.pod, signal.SIGSTOP, everything=True)
        yield await victim.prove_process("stopped")


class Partition(Fault):
    """Packets to and from the controller are dropped, while the runner goes on working."""

    name = "partition"
    reaches = "network"
    silent = lasting = run_can_finish = True

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        async with victim.cluster.partition(victim.pod, await victim.controller()):
            yield "packets are dropped, and " + await victim.prove_process("running")


class Hang(Fault):
    """The handler never answers, while the transport stays healthy."""

    name = "hang"
    silent = True

    def chaos_rules(self, point: Point, scale: float) -> str:
        # At the other points no rule is needed, because the witness never releases its hold.
        return "Upload:hang" if point.name == "upload" else ""

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        victim.start_call()
        if victim.hang:
            yield f"{await victim.hang()}, and {await victim.prove_process('running')}"
        elif victim.point.name == "upload":
            yield await victim.prove_chaos("hang")
        else:
            yield "the call is held for good, and " + await victim.prove_process("running")


class ControllerKill(Fault):
    """SIGKILL to the controller. The runner lives on."""

    name = "controller-kill"
    reaches = "controller"
    run_can_finish = True

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        controller = await victim.controller()
        await victim.cluster.signal(controller, signal.SIGKILL)
        yield await victim.prove_process("gone", controller)


class Harmless(Fault):
    harmless = run_can_finish = needs_runner = True


class Blip(Harmless):
    """The runner answers UNAVAILABLE twice, or after an Apply drops one reply."""

    name = "blip"

    def chaos_rules(self, point: Point, scale: float) -> str:
        return "Apply:drop" if point.name == "after-apply" else f"{point.call}:unavailable*2"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        victim.start_call()
        if victim.point.name == "after-apply":
            yield await victim.prove_chaos("drop")
        else:
            yield await victim.prove_chaos("unavailable", 2)


class SlowStart(Harmless):
    """The runner's port opens five seconds late."""

    name = "slow-start"

    def chaos_rules(self, point: Point, scale: float) -> str:
        return f"Start:delay@{5 * scale:g}s"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        yield await victim.prove_chaos("delay")


class SlowPlan(Harmless):
    """The call is quiet for eight keepalive periods."""

    name = "slow-plan"
    points = tuple(name for name in POINTS if name != "upload")

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        await asyncio.sleep(8 * victim.keepalive_time)
        yield f"the witness kept the call quiet for {8 * victim.keepalive_time:g}s"


class NoFault(Fault):
    """Nothing is harmed. An operator must finish this run before it can be judged."""

    name = "none"
    harmless = run_can_finish = True

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        yield f"{victim.pod.metadata.name} was left alone"


FAULTS: dict[str, Fault] = {
    fault.name: fault()
    for fault in (
        Kill,
        Vanish,
        Delete,
        ForceDelete,
        Evict,
        NodeLoss,
        Freeze,
        Partition,
        Hang,
        ControllerKill,
        Blip,
        SlowStart,
        SlowPlan,
    )
}
CHOICES: dict[str, Fault] = {NoFault.name: NoFault()} | FAULTS
"""These are the names that `--fault` accepts."""
