"""A kind cluster's lifetime: made or reused, given its images, and left clean or deleted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import yaml

from midplan.base.errors import MidplanError
from midplan.cluster.binaries import TOFU_VERSION
from midplan.cluster.kind import NAME, images
from midplan.cluster.kind.cluster import KindCluster
from midplan.cluster.kind.leftovers import clear_leftovers
from midplan.cluster.kind.locks import claim_cluster
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.kind.preflight import KindUnusable, check_machine
from midplan.cluster.kind.route import find_route
from midplan.cluster.tools import ToolFailed, Tools, open_tools
from midplan.kube import Client, connect

OUR_MARK = "/etc/midplan-made"
"""Mounted in the control plane of every cluster that midplan creates, from its first moment."""
KEPT_MARK = "/etc/midplan-kept"
"""Written there once a cluster is ready and is to be kept. One of ours without it is a leftover."""
_DELETE = f"kind delete cluster --name {NAME}"
_CREATE_TIMEOUT, _DELETE_TIMEOUT = 1200.0, 300.0


@asynccontextmanager
async def kind_cluster(
    dockerfiles: Mapping[str, str] = {},
    *,
    tofu_version: str = TOFU_VERSION,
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
        if owner and dockerfiles and tofu_version != TOFU_VERSION:
            # A wrong version should fail before the minutes that it takes to create a cluster.
            await images.pull_tofu(tools, tofu_version)
        deletion = await stack.enter_async_context(AsyncExitStack())
        created = owner and not await _reuse(tools, keep)
        if created:
            deletion.push_async_callback(_to_the_end, delete_cluster, tools)
            try:
                await _create(tools)
            except ToolFailed as error:
                deletion.pop_all()  # kind has tidied up, or someone else has just taken the name
                raise KindUnusable(f"it could not create a cluster.\n{error}") from None
        try:
            nodes = await find_nodes(tools)
            config = await tools.run("kind", "get", "kubeconfig", "--name", NAME)
            tools.kubeconfig.write_text(config)
            kube = await stack.enter_async_context(connect(tools.kubeconfig, timeout=30 * scale))
            if owner:
                await clear_leftovers(nodes, kube, say)
        except MidplanError as error:
            advice = "" if created else f"\nTo start afresh, run: {_DELETE}"
            raise MidplanError(f"{error}{advice}") from None
        route = await find_route(nodes[0])
        if owner:
            if check:
                await check(kube)
            if dockerfiles:
                await images.provide(tools, nodes, dockerfiles, tofu_version)
            if keep:
                await nodes[0].run("touch", KEPT_MARK)
                deletion.pop_all()
            if keep and created:
                stack.callback(say, f"Kept the kind cluster {NAME}. To remove it: {_DELETE}")
            if keep or not created:
                stack.push_async_callback(_to_the_end, clear_leftovers, nodes, kube, say)
        yield KindCluster(tools, nodes, route, kube, created=created)


async def delete_cluster(tools: Tools) -> None:
    tools.say(f"Deleting the kind cluster {NAME}")
    await tools.run(*_DELETE.split(), timeout=_DELETE_TIMEOUT)


async def _reuse(tools: Tools, keep: bool) -> bool:
    """False if there is no cluster, or only one that a killed run left, which it deletes."""
    if not (nodes := await find_nodes(tools)):
        return False
    if not keep and OUR_MARK in await nodes[0].mounts():
        await nodes[0].resume()
        if not await nodes[0].run("sh", "-c", f"test ! -e {KEPT_MARK} || echo kept"):
            tools.say(f"A run that was killed has left the kind cluster {NAME} behind")
            await delete_cluster(tools)
            return False
    tools.say(f"Reusing the kind cluster {NAME}")
    return True


async def _to_the_end(clean_up: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
    """A first Ctrl-C or SIGTERM that arrives during the clean-up waits for it."""
    task = asyncio.create_task(clean_up(*arguments))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


async def _create(tools: Tools) -> None:
    tools.say(f"Creating the kind cluster {NAME}")
    config = yaml.safe_load(images.project_file("kind-config.yaml").read_text())
    path = tools.kubeconfig.with_name("config.yaml")
    mark = {"hostPath": str(path), "containerPath": OUR_MARK}
    config["nodes"][0].setdefault("extraMounts", []).append(mark)
    path.write_text(yaml.safe_dump(config))
    options = "--name", NAME, "--config", path
    await tools.run("kind", "create", "cluster", *options, timeout=_CREATE_TIMEOUT)


async def find_nodes(tools: Tools) -> list[NodeContainer]:
    """The control plane comes first. There are none if the cluster does not exist."""
    names = (await tools.run("kind", "get", "nodes", "--name", NAME)).split()
    # With several control planes, kind lists their load balancer as a node.
    return [NodeContainer(name, tools) for name in sorted(names) if "load-balancer" not in name]
