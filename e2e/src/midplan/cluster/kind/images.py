"""Builds images, and loads into the nodes those that they lack."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from midplan.cluster.kind import NAME
from midplan.cluster.kind.context import assemble_context, project_file
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.tools import ToolFailed, Tools
from midplan.cluster.waiting import poll

_BUILD_TIMEOUT, _LOAD_TIMEOUT = 1200.0, 600.0


async def provide(
    tools: Tools, nodes: Sequence[NodeContainer], dockerfiles: Mapping[str, str]
) -> None:
    """Builds and loads midplan's own images, from the code that is running."""
    with tempfile.TemporaryDirectory(prefix="midplan-build-") as context:
        assemble_context(Path(context))
        # One after another, so that the second finds the layers that it shares with the first.
        for image, dockerfile in dockerfiles.items():
            await build(tools, image, "--file", project_file(dockerfile), context)
    await load(tools, nodes, list(dockerfiles))


async def build(tools: Tools, image: str, *arguments: str | Path) -> None:
    tools.say(f"Building {image}")
    await tools.run("docker", "build", "--tag", image, *arguments, timeout=_BUILD_TIMEOUT)


async def in_docker(tools: Tools, image: str) -> bool:
    try:
        await tools.run("docker", "image", "inspect", "-f", "{{.Id}}", image)
    except ToolFailed:
        return False
    return True


async def load(tools: Tools, nodes: Sequence[NodeContainer], images: Sequence[str]) -> None:
    # The control plane runs none of our pods, unless there is no worker.
    nodes = [node for node in nodes if "control-plane" not in node.name] or nodes
    ids = (await tools.run("docker", "image", "inspect", "-f", "{{.Id}}", *images)).split()

    async def all_running() -> bool:
        return all([await node.status() == "running" for node in nodes])

    # Another experiment may have silenced the spare node for a while.
    await poll(all_running, "the nodes were not all running", every=0.5, within=_LOAD_TIMEOUT)
    listings = [await node.run("ctr", "--namespace", "k8s.io", "images", "list") for node in nodes]
    missing = [
        image
        for image, image_id in zip(images, ids, strict=True)
        if not all(holds(listing, image, image_id) for listing in listings)
    ]
    if missing:  # in one go, so that shared layers travel once
        tools.say(f"Loading {' and '.join(missing)} into the nodes")
        names = ",".join(node.name for node in nodes)
        command = "kind", "load", "docker-image", "--name", NAME, "--nodes", names
        await tools.run(*command, *missing, timeout=_LOAD_TIMEOUT)


def holds(listing: str, image: str, image_id: str) -> bool:
    """Whether the name stands for that very image, in the output of `ctr images list`.

    Docker's ID is a manifest's digest under its containerd image store. Otherwise it is the
    configuration's, which the node keeps as a second name for the image.
    """
    rows = (line.split() for line in listing.splitlines())
    digests = {_short(row[0]): row[2] for row in rows if len(row) > 2}
    found = digests.get(_short(image if ":" in image.rpartition("/")[2] else f"{image}:latest"))
    return found is not None and found in (image_id, digests.get(image_id))


def _short(image: str) -> str:
    return image.removeprefix("docker.io/").removeprefix("library/")
