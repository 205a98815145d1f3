"""A kind cluster's lifetime: made or reused, given its images, and left clean or deleted."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

import yaml

from midplan.cluster.kind import images
from midplan.cluster.kind.cluster import KindCluster
from midplan.cluster.kind.context import project_file
from midplan.cluster.kind.leftovers import clear_leftovers
from midplan.cluster.kind.locks import claim_cluster
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.kind.preflight import KindUnusable, check_machine
from midplan.cluster.kind.route import find_route
from midplan.cluster.kind.tools import NAME, ToolFailed, Tools, open_tools
from midplan.kube import Client, connect

DISPOSABLE = "/etc/midplan-disposable"
"""A mount that marks a cluster as one to delete, even if the run that made it is killed."""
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

    `check` may refuse the cluster before it is given images. `say` is told of slow steps.
    A process that the cluster's owner started only connects to it. Raises KindUnusable.
    """
    async with AsyncExitStack() as stack:
        tools = stack.enter_context(open_tools(scale, say))
        await check_machine(tools)
        owner = stack.enter_context(claim_cluster(NAME))
        created = owner and await stack.enter_async_context(_found_or_created(tools, keep))
        nodes = await find_nodes(tools)
        tools.kubeconfig.write_text(await tools.run("kind", "get", "kubeconfig", "--name", NAME))
        kube = await stack.enter_async_context(connect(tools.kubeconfig, timeout=30 * scale))
        if owner:
            await clear_leftovers(nodes, kube, say)
            if keep or not created:
                stack.push_async_callback(clear_leftovers, nodes, kube, say)
        route = await find_route(nodes[0])
        if owner and check:
            await check(kube)
        if owner and dockerfiles:
            await images.provide(tools, nodes, dockerfiles)
        yield KindCluster(tools, nodes, route, kube, created=created)


async def delete_cluster(tools: Tools) -> None:
    tools.say(f"Deleting the kind cluster {NAME}")
    await tools.run(*_DELETE.split(), timeout=_DELETE_TIMEOUT)


@asynccontextmanager
async def _found_or_created(tools: Tools, keep: bool) -> AsyncIterator[bool]:
    """Yields whether it created the cluster."""
    nodes = await find_nodes(tools)
    if nodes and not keep and DISPOSABLE in await nodes[0].mounts():
        tools.say(f"A run that was killed has left the kind cluster {NAME} behind")
        await delete_cluster(tools)
    elif nodes:
        tools.say(f"Reusing the kind cluster {NAME}")
        yield False
        return
    delete = True
    try:
        try:
            await _create(tools, keep)
        except ToolFailed as error:
            delete = False  # kind has tidied up, or someone else has just taken the name
            raise KindUnusable(f"it could not create a cluster.\n{error}") from None
        delete = not keep
        yield True
    finally:
        if delete:
            await delete_cluster(tools)
    if keep:
        tools.say(f"Kept the kind cluster {NAME}. To remove it: {_DELETE}")


async def _create(tools: Tools, keep: bool) -> None:
    tools.say(f"Creating the kind cluster {NAME}")
    config = yaml.safe_load(project_file("kind-config.yaml").read_text())
    path = tools.kubeconfig.with_name("config.yaml")
    if not keep:
        mark = {"hostPath": str(path), "containerPath": DISPOSABLE}
        config["nodes"][0].setdefault("extraMounts", []).append(mark)
    path.write_text(yaml.safe_dump(config))
    options = "--name", NAME, "--config", path
    await tools.run("kind", "create", "cluster", *options, timeout=_CREATE_TIMEOUT)


async def find_nodes(tools: Tools) -> list[NodeContainer]:
    """The control plane comes first. There are none if the cluster does not exist."""
    names = (await tools.run("kind", "get", "nodes", "--name", NAME)).split()
    # With several control planes, kind lists their load balancer as a node.
    return [NodeContainer(name, tools) for name in sorted(names) if "load-balancer" not in name]
