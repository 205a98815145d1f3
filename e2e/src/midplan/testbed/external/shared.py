"""What the experiments on one cluster share: prepared folders, images and installed operators."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from midplan.chaos.faults import Fault
from midplan.cluster.interface import Cluster, Image
from midplan.cluster.tools import ToolFailed
from midplan.testbed.external import commands
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.install import Installation
from midplan.testbed.external.render import TIMEOUT
from midplan.testbed.external.turns import Claim, disagree, turn
from midplan.testbed.stage import Stage, together


@dataclass
class _Shared:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Whoever holds it runs only commands and waits that have deadlines."""
    prepared: set[str] = field(default_factory=set)
    images: dict[str, Image] = field(default_factory=dict)
    installations: dict[str, Installation] = field(default_factory=dict)


_on: WeakKeyDictionary[Cluster, _Shared] = WeakKeyDictionary()


@asynccontextmanager
async def share_of_cluster(
    stage: Stage, file: TargetFile, fault: Fault
) -> AsyncIterator[Installation | None]:
    """Waits for the experiment's turn, and sees that its images and its operator are there."""
    shared, images = _on.setdefault(stage.cluster, _Shared()), _images(file)
    async with shared.lock:
        await _prepare(stage, file, shared)
        installation = await _installation(stage, file, shared)
    claim = _claim(file, fault, images, installation)
    async with turn(stage.cluster, claim):
        async with shared.lock:
            if missing := [image for image in images if shared.images.get(image.name) != image]:
                await _provide(stage, file, missing)
                shared.images |= {image.name: image for image in missing}
            for other in shared.installations.values():
                if disagree(other.meanings, claim.meanings):
                    await other.uninstall()
            if installation:
                await installation.install()
        yield installation


async def _prepare(stage: Stage, file: TargetFile, shared: _Shared) -> None:
    if (command := file.keys.prepare) and (
        key := f"{file.folder} {command}"
    ) not in shared.prepared:
        stage.say(f"Preparing {file.path}")
        words = commands.with_program_found(command)
        try:
            await stage.cluster.tools().run(*words, timeout=TIMEOUT, folder=file.folder)
        except ToolFailed as error:
            raise file.document.error(("prepare",), str(error)) from None
        shared.prepared.add(key)


async def _provide(stage: Stage, file: TargetFile, images: list[Image]) -> None:
    try:
        await stage.cluster.provide(images)
    except ToolFailed as error:
        raise file.document.error(("images",), str(error)) from None


async def _installation(stage: Stage, file: TargetFile, shared: _Shared) -> Installation | None:
    """Files in one folder share an installation if they describe the same one."""
    if not file.keys.install:
        return None
    key = json.dumps([str(file.folder), file.keys.model_dump(include={"install", "images"})])
    if key not in shared.installations:
        shared.installations[key] = await Installation.load(stage, file)
        stage.cleanup.push_async_callback(_uninstall_all, shared)
    return shared.installations[key]


async def _uninstall_all(shared: _Shared) -> None:
    installations, shared.installations = shared.installations.values(), {}
    await together(*(each.uninstall() for each in installations))


def _images(file: TargetFile) -> list[Image]:
    images = [Image(commands.IMAGE, command=())] if file.keys.command else []
    for name, keys in file.keys.images.items():
        build = []
        if keys.dockerfile:
            build.append(f"--file={file.folder / keys.dockerfile}")
        if keys.target:
            build.append(f"--target={keys.target}")
        if keys.build:
            build.append(str((file.folder / keys.build).resolve()))
        command = tuple(commands.in_folder(keys.command, file.folder)) if keys.command else None
        images.append(Image(name, tuple(build), command))
    return images


def _claim(
    file: TargetFile, fault: Fault, images: list[Image], installation: Installation | None
) -> Claim:
    meanings: dict[str, object] = {f"image {image.name}": image for image in images}
    meanings |= {f"CRD {crd['metadata']['name']}": crd.get("spec") for crd in file.crds}
    # Each experiment would bind the same cluster-wide name to a namespace of its own.
    wide = any(each["kind"].startswith("Cluster") for each in [*file.manifests, *file.setup])
    # Every new pod in the workers' namespace is sent to the node that is to be lost.
    steers_others = fault.needs_node and not file.keys.workers.have_own_namespace
    if not installation:
        return Claim(wide or steers_others or not file.keys.concurrent, meanings)
    overlaps = file.keys.concurrent and fault.reaches != "controller" and not steers_others
    # No two new objects are equal, so an experiment that claims one has the operator to itself.
    meanings[f"operator {id(installation)}"] = "shared" if overlaps else object()
    return Claim(wide, meanings | installation.meanings)
