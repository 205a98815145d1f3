"""A kind cluster's lifetime: made or reused, given its images, and removed if it was made."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from midplan.base.errors import MidplanError
from midplan.cluster.kind import images
from midplan.cluster.kind.cluster import KindCluster
from midplan.cluster.kind.context import project_file
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.kind.route import find_route
from midplan.cluster.kind.tools import ToolFailed, Tools, kind_unavailable
from midplan.cluster.waiting import poll
from midplan.kube import Client, Node, connect
from midplan.kube.resources import NODES

NAME = "midplan"
_DELETE = f"kind delete cluster --name {NAME}"
_CREATE_TIMEOUT, _DELETE_TIMEOUT = 1200.0, 300.0


@asynccontextmanager
async def kind_cluster(
    dockerfiles: Mapping[str, str] = {},
    *,
    keep: bool = False,
    scale: float = 1.0,
    check: Callable[[Client], Awaitable[None]] | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> AsyncIterator[KindCluster]:
    """The ready cluster `midplan`. `dockerfiles` maps each image to its path in the repository.

    `check` may refuse the cluster before anything in it is changed. `say` is told of slow steps.
    """
    if reason := await asyncio.to_thread(kind_unavailable):
        raise MidplanError(
            f"cannot use kind: {reason}. Install and start Docker and kind, "
            "or use the local cluster (MIDPLAN_CLUSTER=local)"
        )
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="midplan-kind-"))
        tools = Tools(Path(folder, "kubeconfig"), scale)
        if NAME in (await tools.run("kind", "get", "clusters")).split():
            say(f"Reusing the kind cluster {NAME}")
        else:
            await stack.enter_async_context(_created(tools, keep, say))
        nodes = await _running_nodes(tools)
        tools.kubeconfig.write_text(await tools.run("kind", "get", "kubeconfig", "--name", NAME))
        kube = await stack.enter_async_context(connect(tools.kubeconfig, timeout=30 * scale))
        await _await_ready(kube, nodes)
        if check:
            await check(kube)
        route = await find_route(nodes[0])
        if dockerfiles:
            await images.build(tools, dockerfiles, say)
            await images.load(tools, NAME, nodes, list(dockerfiles), say)
        yield KindCluster(tools, nodes, route, kube)


@asynccontextmanager
async def _created(tools: Tools, keep: bool, say: Callable[[str], None]) -> AsyncIterator[None]:
    say(f"Creating the kind cluster {NAME}")
    options = "--name", NAME, "--config", project_file("kind-config.yaml")
    ours = True
    try:
        try:
            await tools.run("kind", "create", "cluster", *options, timeout=_CREATE_TIMEOUT)
        except ToolFailed:
            ours = False  # kind has tidied up, or it lost a race for the name to another run
            raise
        yield
    finally:
        if ours and keep:
            say(f"Kept the kind cluster {NAME}. To remove it: {_DELETE}")
        elif ours:
            say(f"Deleting the kind cluster {NAME}")
            await tools.run(*_DELETE.split(), timeout=_DELETE_TIMEOUT)


async def _running_nodes(tools: Tools) -> list[NodeContainer]:
    names = (await tools.run("kind", "get", "nodes", "--name", NAME)).split()
    # With several control planes, kind lists their load balancer as a node.
    nodes = [NodeContainer(name, tools) for name in sorted(names) if "load-balancer" not in name]
    for node in nodes:
        if (status := await node.status()) != "running":
            verb = "unpause" if status == "paused" else "start"
            raise MidplanError(
                f"the kind node {node.name} is {status}. "
                f"Run `docker {verb} {node.name}`, or start afresh after `{_DELETE}`"
            )
    return nodes


async def _await_ready(kube: Client, nodes: list[NodeContainer]) -> None:
    async def all_ready() -> bool:
        found = map(Node.model_validate, (await kube.list(NODES)).items)
        return {node.key.name for node in found if node.ready} >= {node.name for node in nodes}

    await poll(all_ready, f"the nodes of the kind cluster {NAME} were not all Ready")
