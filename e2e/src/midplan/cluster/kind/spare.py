"""Lends out the worker that kind-config.yaml sets aside, and puts it back as it was."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from midplan.base.errors import MidplanError
from midplan.cluster.interface import SPARE, SpareNode, Unsupported
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.waiting import poll
from midplan.kube import Client, Conflict, Key, Node, Pod, Selection
from midplan.kube.resources import LEASES, NODES, PODS

_LONGEST_WAIT = 3600.0  # a matrix may queue many experiments for the one node


class KindSpare(SpareNode):
    def __init__(self, container: NodeContainer, kube: Client) -> None:
        self.name = container.name
        self._container, self._kube, self._key = container, kube, Key("", container.name)

    async def silence(self) -> None:
        await self._container.docker("pause")

    async def restore(self) -> None:
        await self._container.docker("unpause")

    async def reboot(self) -> None:
        await self._container.docker("kill")
        await self._start("start")

    async def destroy(self) -> None:
        await self._container.docker("kill")
        await self._kube.delete(NODES, self._key)

    async def reset(self) -> None:
        """From any state to Ready and empty. A kubelet that starts registers its Node anew."""
        here = Selection(fields=f"spec.nodeName={self.name}")
        for pod in map(Pod.model_validate, (await self._kube.list(PODS, here)).items):
            if pod.key.namespace != "kube-system":
                with suppress(Conflict):
                    await self._kube.delete(PODS, pod.key, uid=pod.uid, grace=0)
        if (status := await self._container.status()) != "running":
            await self._start("unpause" if status == "paused" else "start")
        await self._kube.patch(NODES, self._key, {"spec": {"unschedulable": None}})
        await poll(self._is_usable, f"{self.name} was not Ready again")

    async def _start(self, verb: str) -> None:
        """Waits for a new heartbeat, since the Node may still say Ready from before."""
        last = await self._heartbeat()
        await self._container.docker(verb)

        async def back() -> bool:
            renewed = await self._heartbeat() not in (last, None)
            return renewed and Node.model_validate(await self._kube.get(NODES, self._key)).ready

        await poll(back, f"the kubelet of {self.name} did not come back")

    async def _heartbeat(self) -> object:
        lease = await self._kube.find(LEASES, Key("kube-node-lease", self.name))
        return lease and lease["spec"].get("renewTime")

    async def _is_usable(self) -> bool:
        node = Node.model_validate(await self._kube.get(NODES, self._key))
        return node.ready and [taint.key for taint in node.spec.taints] == [SPARE]


class Lender:
    """One borrower at a time. The others wait their turn."""

    def __init__(self, nodes: Mapping[str, NodeContainer], kube: Client) -> None:
        self._nodes, self._kube = nodes, kube
        self._turn = asyncio.Lock()
        self._borrower: object = None

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[SpareNode]:
        if self._borrower is asyncio.current_task():  # it would wait for itself
            raise Unsupported("kind has one spare node, and this needs two. Use the local cluster")
        try:
            await asyncio.wait_for(self._turn.acquire(), _LONGEST_WAIT)
        except TimeoutError:
            raise MidplanError(f"the spare node was not free in {_LONGEST_WAIT:.0f} s") from None
        try:
            self._borrower = asyncio.current_task()
            spare = await self._find()
            try:
                yield spare
            finally:
                await spare.reset()
        finally:
            self._borrower = None
            self._turn.release()

    async def _find(self) -> KindSpare:
        """Never an ordinary worker: losing one would take other people's pods with it."""
        for node in map(Node.model_validate, (await self._kube.list(NODES)).items):
            name, tainted = node.key.name, any(taint.key == SPARE for taint in node.spec.taints)
            if tainted and node.metadata.labels.get(SPARE) == name and name in self._nodes:
                return KindSpare(self._nodes[name], self._kube)
        raise Unsupported(
            f"this kind cluster has no spare worker (labelled and tainted {SPARE}). "
            "One made from kind-config.yaml has"
        )
