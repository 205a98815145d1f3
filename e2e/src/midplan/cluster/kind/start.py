"""Creates or reuses the kind cluster, gives it its images, and cleans or deletes it at the end."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import yaml

from midplan.base.errors import MidplanError
from midplan.cluster.binaries import TOFU_VERSION
from midplan.cluster.kind import NAME, images
from midplan.cluster.kind.cluster import KindCluster
from midplan.cluster.kind.locks import claim_cluster
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.kind.preflight import KindUnusable, check_machine, find_route
from midplan.cluster.kind.spare import SPARE_NAME, find_spare
from midplan.cluster.namespaces import remove_our_namespaces
from midplan.cluster.placement import undo_placements
from midplan.cluster.tools import ToolFailed, Tools, open_tools
from midplan.cluster.waiting import await_api_server, poll
from midplan.kube import Client, Key, Node, connect
from midplan.kube.resources import NODES

CREATED_MARK = "/etc/midplan-made"
"""midplan mounts an empty file here, in the control plane of every cluster that it creates."""
KEPT_MARK = "/etc/midplan-kept"
"""midplan writes this file there once a cluster that is to be kept is ready.

A cluster that has CREATED_MARK and lacks this file was left by a killed run.
"""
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
    """Yields the kind cluster `midplan`, once it is ready. Raises KindUnusable.

    `dockerfiles` maps each image to its Dockerfile's path in the repository. `check` may refuse the
    cluster before it is given images. `say` is called before each slow step.

    The run that holds the cluster's lock owns it. A process that the owner started only connects to
    the cluster, and uses the owner's images.
    """
    async with AsyncExitStack() as stack:
        tools = stack.enter_context(open_tools(scale, say))
        await check_machine(tools)
        owner = stack.enter_context(claim_cluster(NAME))
        if owner and dockerfiles and tofu_version != TOFU_VERSION:
            # A wrong version should fail before the minutes that it takes to create a cluster.
            await images.pull_tofu(tools, tofu_version)
        deletion = await stack.enter_async_context(AsyncExitStack())
        nodes = await find_nodes(tools)
        created = owner and not await _reuse(tools, nodes, keep)
        if created:
            deletion.push_async_callback(lambda: _run_shielded(delete_cluster(tools)))
            try:
                await _create(tools)
            except ToolFailed as error:
                # kind has cleaned up already, or the cluster of that name is someone else's.
                deletion.pop_all()
                raise KindUnusable(f"it could not create a cluster.\n{error}") from None
            nodes = await find_nodes(tools)
        try:
            config = await tools.run("kind", "get", "kubeconfig", "--name", NAME)
            tools.kubeconfig.write_text(config)
            kube = await stack.enter_async_context(connect(tools.kubeconfig, timeout=30 * scale))
            if owner:
                # A target's namespaces may have fixed names, unlike the reference's. So only a run
                # of the reference can start while earlier ones are still terminating.
                await clear_leftovers(nodes, kube, say, always_wait=not dockerfiles)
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

            async def clean_up(error: type[BaseException] | None, *_: object) -> None:
                await _run_shielded(clear_leftovers(nodes, kube, say, always_wait=bool(error)))

            if keep or not created:
                stack.push_async_exit(clean_up)
        yield KindCluster(tools, nodes, route, kube, created=created, exclusive=owner)


async def delete_cluster(tools: Tools) -> None:
    tools.say(f"Deleting the kind cluster {NAME}")
    await tools.run(*_DELETE.split(), timeout=_DELETE_TIMEOUT)


async def _reuse(tools: Tools, nodes: Sequence[NodeContainer], keep: bool) -> bool:
    """Whether there is a cluster to reuse. One that a killed run left is deleted instead."""
    if not nodes:
        return False
    if not keep and CREATED_MARK in await nodes[0].mounts():
        await nodes[0].resume()
        if not await nodes[0].run("sh", "-c", f"test ! -e {KEPT_MARK} || echo kept"):
            tools.say(f"A run that was killed has left the kind cluster {NAME} behind")
            await delete_cluster(tools)
            return False
    tools.say(f"Reusing the kind cluster {NAME}")
    return True


async def _run_shielded(clean_up: Coroutine[Any, Any, None]) -> None:
    """Runs the clean-up to its end, even if a first Ctrl-C or SIGTERM arrives meanwhile."""
    task = asyncio.create_task(clean_up)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


async def _create(tools: Tools) -> None:
    tools.say(f"Creating the kind cluster {NAME}")
    config = yaml.safe_load(images.project_file("kind-config.yaml").read_text())
    path = tools.kubeconfig.with_name("config.yaml")
    # Docker mounts it again whenever the node starts, so it must outlast this run and a reboot.
    mark = {"hostPath": "/dev/null", "containerPath": CREATED_MARK}
    config["nodes"][0].setdefault("extraMounts", []).append(mark)
    path.write_text(yaml.safe_dump(config))
    options = "--name", NAME, "--config", path
    await tools.run("kind", "create", "cluster", *options, timeout=_CREATE_TIMEOUT)


async def find_nodes(tools: Tools) -> list[NodeContainer]:
    """Lists the nodes, with the control plane first. A cluster that does not exist has none."""
    names = (await tools.run("kind", "get", "nodes", "--name", NAME)).split()
    # With several control planes, kind lists their load balancer as a node.
    return [NodeContainer(name, tools) for name in sorted(names) if "load-balancer" not in name]


async def clear_leftovers(
    nodes: Sequence[NodeContainer], kube: Client, say: Callable[[str], None], *, always_wait: bool
) -> None:
    """Undoes every fault, waits for the nodes to be Ready, and removes midplan's namespaces."""
    # The faults are undone first, since the API server cannot answer while etcd is frozen.
    for node in nodes:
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
    await remove_our_namespaces(kube, say, always_wait=always_wait)
