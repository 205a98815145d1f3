"""Faults that end a process."""

import signal
from collections.abc import AsyncIterator
from contextlib import suppress

from midplan.base.errors import MidplanError
from midplan.chaos.faults.base import Fault, Harm
from midplan.chaos.victim import Missed, Victim
from midplan.kube.errors import OverBudget
from midplan.kube.resources import PODS
from midplan.kube.transport import Request


class Kill(Fault):
    """SIGKILL, as from the OOM killer."""

    name = "kill"
    harm = Harm.DEATH
    needs = ("worker", "process")
    bug = "a retry that waits for ever for a dead worker, or killed work that is called done"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        await victim.cluster.signal(victim.pod, signal.SIGKILL)
        yield await victim.prove_process("gone")


class Vanish(Kill):
    """SIGKILL, and the pod and its address never come back, whatever its restartPolicy."""

    name = "vanish"
    bug = "a retry that waits for ever for an address that is gone"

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
    harm = Harm.SHUTDOWN
    bug = "a call that is never failed once its worker has shut down in good order"
    grace: int | None = None

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        pod = victim.pod
        if not await victim.cluster.kube.delete(PODS, pod.key, uid=pod.uid, grace=self.grace):
            raise Missed("the pod had already gone")
        yield await victim.prove_process("gone")


class ForceDelete(Delete):
    """The Pod object vanishes at once, before its process does."""

    name = "force-delete"
    bug = "a second worker that starts while the first one's process still runs"
    grace = 0


class Evict(Delete):
    """The pod is evicted, as by a node drain."""

    name = "evict"
    bug = "work that is never taken up again after a node is drained"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        key = victim.pod.key
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": key._asdict()}
        request = Request("POST", PODS.path(*key, "eviction"), body=eviction)
        try:
            await victim.cluster.kube.request(request)
        except OverBudget as refusal:
            raise Missed(
                f"a PodDisruptionBudget in {key.namespace} refused the eviction of {key.name}, as "
                f"it would refuse a node drain. {str(refusal).rstrip('.')}. Let that budget allow "
                "one disruption, or use the fault `delete`, which no budget stops"
            ) from None
        yield await victim.prove_process("gone")


class ControllerKill(Fault):
    """SIGKILL to the controller. The runner lives on."""

    name = "controller-kill"
    harm = Harm.RESTART
    needs = ("process", "operator")
    bug = "work that is forgotten or repeated when the operator restarts"
    run_can_finish = True

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        controller = await victim.controller()
        await victim.cluster.signal(controller, signal.SIGKILL)
        yield await victim.prove_process("gone", controller)
