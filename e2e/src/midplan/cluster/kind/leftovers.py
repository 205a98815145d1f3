"""Clears away what a run may have left on a kind cluster, however that run ended."""

from collections.abc import Callable, Sequence

from midplan.cluster.kind import NAME
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.kind.spare import SPARE_NAME, find_spare
from midplan.cluster.namespaces import remove_our_namespaces
from midplan.cluster.placement import undo_placements
from midplan.cluster.waiting import await_api_server, poll
from midplan.kube import Client, Key, Node
from midplan.kube.resources import NODES


async def clear_leftovers(
    nodes: Sequence[NodeContainer], kube: Client, say: Callable[[str], None]
) -> None:
    """On return every node is Ready, and no fault or namespace of midplan's remains."""
    for node in nodes:  # first, since the API server cannot answer while etcd is frozen
        await node.undo_faults()
    await await_api_server(kube)
    by_name = {node.name: node for node in nodes}
    if SPARE_NAME in by_name and not await kube.find(NODES, Key("", SPARE_NAME)):
        # A kubelet registers its Node only when it starts.
        await by_name[SPARE_NAME].docker("kill")
        await by_name[SPARE_NAME].resume()

    async def all_ready() -> bool:
        found = map(Node.model_validate, (await kube.list(NODES)).items)
        return {node.key.name for node in found if node.ready} >= by_name.keys()

    await poll(all_ready, f"the nodes of the kind cluster {NAME} were not all Ready")
    if spare := await find_spare(by_name, kube):
        await spare.reset()
    await undo_placements(kube)
    await remove_our_namespaces(kube, say)
