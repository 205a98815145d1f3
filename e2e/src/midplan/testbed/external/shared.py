"""Manages what experiments on one cluster share: prepared folders, images and operators.

Each experiment holds a claim on the cluster while it runs, and waits for any that conflicts.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from midplan.chaos.faults import Fault, Harm
from midplan.cluster.interface import Cluster, Image
from midplan.cluster.tools import ToolFailed
from midplan.testbed.external import commands
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.install import Installation
from midplan.testbed.external.render import TIMEOUT
from midplan.testbed.stage import Stage, together


@dataclass
class _Shared:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Waiting for this lock needs no deadline, because all that its holder does has one."""
    prepared: set[str] = field(default_factory=set)
    images: dict[str, Image] = field(default_factory=dict)
    installations: dict[str, Installation] = field(default_factory=dict)


_shared_by_cluster: WeakKeyDictionary[Cluster, _Shared] = WeakKeyDictionary()


@asynccontextmanager
async def reserve_cluster(
    stage: Stage, file: TargetFile, fault: Fault
) -> AsyncIterator[Installation | None]:
    """Waits until no other experiment conflicts, and provides the images and the operator."""
    shared, images = _shared_by_cluster.setdefault(stage.cluster, _Shared()), _images(file)
    async with shared.lock:
        await _prepare(stage, file, shared)
        installation = await _installation(stage, file, shared)
    claim = _claim(file, fault, images, installation)
    async with hold_claim(stage.cluster, claim):
        async with shared.lock:
            if missing := [image for image in images if shared.images.get(image.name) != image]:
                await _provide(stage, file, missing)
                shared.images |= {image.name: image for image in missing}
            for other in shared.installations.values():
                if definitions_conflict(other.definitions, claim.definitions):
                    await other.uninstall()
            if installation:
                await installation.install()
        yield installation


@dataclass(frozen=True)
class Claim:
    """What an experiment needs of the cluster, so that no other experiment disturbs it."""

    exclusive: bool
    definitions: Mapping[str, object]
    """What each cluster-wide name, such as an image's or a CRD's, must refer to meanwhile."""
    released: asyncio.Event = field(default_factory=asyncio.Event)

    def conflicts_with(self, other: "Claim") -> bool:
        return (
            self.exclusive
            or other.exclusive
            or definitions_conflict(self.definitions, other.definitions)
        )


def definitions_conflict(one: Mapping[str, object], other: Mapping[str, object]) -> bool:
    return any(one[name] != other[name] for name in one.keys() & other.keys())


_held: WeakKeyDictionary[Cluster, list[Claim]] = WeakKeyDictionary()


@asynccontextmanager
async def hold_claim(cluster: Cluster, claim: Claim) -> AsyncIterator[None]:
    """Holds the claim, once no other conflicts with it.

    The wait needs no deadline, because every experiment ahead has its own.
    """
    held = _held.setdefault(cluster, [])
    while conflicting := next((other for other in held if claim.conflicts_with(other)), None):
        await conflicting.released.wait()
    held.append(claim)
    try:
        yield
    finally:
        held.remove(claim)
        claim.released.set()


async def _prepare(stage: Stage, file: TargetFile, shared: _Shared) -> None:
    command = file.keys.prepare
    key = f"{file.folder} {command}"
    if command and key not in shared.prepared:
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
    definitions: dict[str, object] = {f"image {image.name}": image for image in images}
    definitions |= {f"CRD {crd['metadata']['name']}": crd.get("spec") for crd in file.crds}
    # Cluster-wide objects make a claim exclusive, because each experiment would bind the same name
    # to its own namespace.
    wide = any(each["kind"].startswith("Cluster") for each in [*file.manifests, *file.setup])
    workers = file.keys.workers
    # A node fault sends every new pod in the workers' namespace to the node that it takes down.
    steers_others = "node" in fault.needs and bool(workers and not workers.have_own_namespace)
    if not installation:
        return Claim(wide or steers_others or not file.keys.concurrent, definitions)
    overlaps = file.keys.concurrent and fault.harm is not Harm.RESTART and not steers_others
    # A new object() equals nothing else, so it gives the experiment the operator to itself.
    definitions[f"operator {id(installation)}"] = "shared" if overlaps else object()
    return Claim(wide, definitions | installation.definitions)
