"""Lends an experiment the worker that kind-config.yaml sets aside, and restores it afterwards."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from midplan.cluster.interface import SPARE, SpareNode, Unsupported
from midplan.cluster.kind import NAME
from midplan.cluster.kind.locks import named_lock
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.tools import ToolFailed
from midplan.cluster.waiting import poll
from midplan.kube import Client, Conflict, Json, Key, Node, Pod, Selection
from midplan.kube.resources import LEASES, NODES, PODS

SPARE_NAME = f"{NAME}-worker2"
_KEY = Key("", SPARE_NAME)
_TAINT = {"key": SPARE, "value": SPARE_NAME, "effect": "NoSchedule"}


class KindSpare(SpareNode):
    name = SPARE_NAME

    def __init__(self, nodes: Mapping[str, NodeContainer], kube: Client, node: Json) -> None:
        self._nodes, self._container, self._kube = nodes, nodes[SPARE_NAME], kube
        # A Node that its kubelet registers anew gets other pod addresses, and the CNI on every
        # node would be out of date for a while. So a deleted Node is restored from this copy.
        metadata = {"name": SPARE_NAME, "labels": node["metadata"]["labels"]}
        self._copy = {"metadata": metadata, "spec": node["spec"]}

    async def silence(self) -> None:
        await self._container.pause()

    async def restore(self) -> None:
        await self._container.docker("unpause")

    async def power_off(self) -> None:
        await self._container.docker("kill")

    @asynccontextmanager
    async def frozen_kubelet(self) -> AsyncIterator[None]:
        try:
            await self._container.run("systemctl", "kill", "--signal=STOP", "kubelet")
            yield
        finally:
            await self._container.run("systemctl", "kill", "--signal=CONT", "kubelet")

    async def reboot(self) -> None:
        await self.power_off()
        await self._resume()

    async def destroy(self) -> None:
        await self.power_off()
        await self._kube.delete(NODES, _KEY)

    async def reset(self) -> None:
        """Makes the node Ready, empty and schedulable, with no taint but its own."""
        here = Selection(fields=f"spec.nodeName={SPARE_NAME}")
        for pod in map(Pod.model_validate, (await self._kube.list(PODS, here)).items):
            if pod.key.namespace != "kube-system":
                with suppress(Conflict):
                    await self._kube.delete(PODS, pod.key, uid=pod.uid, grace=0)
        if not await self._kube.find(NODES, _KEY):
            await self._kube.create(NODES, self._copy)
        if await self._container.status() != "running":
            await self._resume()
        await self._kube.patch(NODES, _KEY, {"spec": {"unschedulable": None, "taints": [_TAINT]}})
        await poll(self._is_usable, f"{SPARE_NAME} was not Ready again", every=0.3)

    async def _resume(self) -> None:
        """Waits for a new heartbeat, since the Node may still say Ready from before."""
        last = await self._heartbeat()
        await self._container.resume()

        async def back() -> bool:
            renewed = await self._heartbeat() not in (last, None)
            return renewed and Node.model_validate(await self._kube.get(NODES, _KEY)).ready

        await poll(back, f"the kubelet of {SPARE_NAME} did not come back", every=0.3)

    async def _heartbeat(self) -> object:
        lease = await self._kube.find(LEASES, Key("kube-node-lease", SPARE_NAME))
        return lease and lease["spec"].get("renewTime")

    async def _is_usable(self) -> bool:
        node = Node.model_validate(await self._kube.get(NODES, _KEY))
        untainted = [taint.key for taint in node.spec.taints] == [SPARE]
        return node.ready and untainted and await self._is_routed()

    async def _is_routed(self) -> bool:
        """A Node is Ready before its pods can reach the others: kindnet adds routes every 10 s."""
        listing = await self._kube.list(NODES)
        ranges = {Key.of(node).name: node["spec"].get("podCIDR") for node in listing.items}
        for name, container in self._nodes.items():
            try:
                routes = (await container.run("ip", "route")).split()
            except ToolFailed:
                return False
            if any(pods not in routes for other, pods in ranges.items() if other != name):
                return False
        return True


async def find_spare(nodes: Mapping[str, NodeContainer], kube: Client) -> KindSpare | None:
    """Returns only a node that is labelled as spare. Any other may hold other people's pods."""
    node = await kube.find(NODES, _KEY) if SPARE_NAME in nodes else None
    if node and node["metadata"]["labels"].get(SPARE) == SPARE_NAME:
        return KindSpare(nodes, kube, node)
    return None


@asynccontextmanager
async def lend_spare(nodes: Mapping[str, NodeContainer], kube: Client) -> AsyncIterator[SpareNode]:
    """Lends the spare node to one caller at a time. The others wait."""
    async with named_lock(SPARE_NAME):
        if not (spare := await find_spare(nodes, kube)):
            raise Unsupported(
                f"this kind cluster has no spare worker (labelled and tainted {SPARE}). "
                "One made from kind-config.yaml has"
            )
        try:
            yield spare
        finally:
            await spare.reset()
