"""Manages what experiments on one cluster share: prepared folders, images and operators.

Each experiment holds a claim on the cluster while it runs, and waits for any that conflicts.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from midplan.chaos.faults import Fault, Harm
from midplan.cluster.discovery import cluster_scoped
from midplan.cluster.interface import Cluster, Image
from midplan.cluster.tools import ToolFailed
from midplan.testbed.external import commands
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.install import Installation
from midplan.testbed.external.render import run_tool
from midplan.testbed.stage import Stage, together
from midplan.testbed.workload.objects import CRD, NAMESPACE

Claim = Mapping[str, object]
"""What each cluster-wide name, such as an image's or a CRD's, must refer to in an experiment."""


def access(*, exclusive: bool) -> object:
    """Returns a value for a claim. A new object() equals nothing else, so it shares with nobody."""
    return object() if exclusive else "shared"


class Shared:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        """Waiting for this lock needs no deadline, because all that its holder does has one."""
        self._prepared: set[str] = set()
        self._images: dict[str, Image] = {}
        self._installations: dict[str, Installation] = {}
        self._held: dict[asyncio.Event, Claim] = {}
        """Each claim is under the event that is set when it is released."""

    @asynccontextmanager
    async def reserve(
        self, stage: Stage, file: TargetFile, fault: Fault
    ) -> AsyncIterator[Installation | None]:
        """Waits until no other experiment conflicts, and provides the images and the operator."""
        images = _images(file)
        async with self._lock:
            await self._prepare(stage, file)
            installation = await self._installation(stage, file) if file.keys.install else None
            wide = await _makes_cluster_wide_objects(stage, file, installation)
        claim = _claim(file, fault, images, installation, wide=wide)
        async with self.hold(claim):
            async with self._lock:
                await self._provide(stage, file, images)
                for other in self._installations.values():
                    if _conflict(other.definitions, claim):
                        await other.uninstall()
                if installation:
                    await installation.install()
            yield installation

    @asynccontextmanager
    async def hold(self, claim: Claim) -> AsyncIterator[None]:
        """Holds the claim, once no other conflicts with it.

        The wait needs no deadline, because every experiment ahead has its own.
        """
        while ahead := [event for event, other in self._held.items() if _conflict(claim, other)]:
            await ahead[0].wait()
        released = asyncio.Event()
        self._held[released] = claim
        try:
            yield
        finally:
            del self._held[released]
            released.set()

    async def _prepare(self, stage: Stage, file: TargetFile) -> None:
        command = file.keys.prepare
        key = f"{file.folder} {command}"
        if command and key not in self._prepared:
            stage.say(f"Preparing {file.path}")
            try:
                await run_tool(stage.cluster, file, commands.with_program_found(command))
            except ToolFailed as error:
                raise file.document.error(("prepare",), str(error)) from None
            self._prepared.add(key)

    async def _provide(self, stage: Stage, file: TargetFile, images: list[Image]) -> None:
        if missing := [image for image in images if self._images.get(image.name) != image]:
            try:
                await stage.cluster.provide(missing)
            except ToolFailed as error:
                raise file.document.error(("images",), str(error)) from None
            self._images |= {image.name: image for image in missing}

    async def _installation(self, stage: Stage, file: TargetFile) -> Installation:
        """Files in one folder share an installation if they describe the same one."""
        key = json.dumps([str(file.folder), file.keys.model_dump(include={"install", "images"})])
        if key not in self._installations:
            self._installations[key] = await Installation.plan(stage, file)
            stage.cleanup.push_async_callback(self._uninstall_all)
        return self._installations[key]

    async def _uninstall_all(self) -> None:
        installations, self._installations = self._installations.values(), {}
        await together(*(each.uninstall() for each in installations))


SHARED: WeakKeyDictionary[Cluster, Shared] = WeakKeyDictionary()


def _conflict(one: Claim, other: Claim) -> bool:
    return any(one[name] != other[name] for name in one.keys() & other.keys())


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


async def _makes_cluster_wide_objects(
    stage: Stage, file: TargetFile, installation: Installation | None
) -> bool:
    """Whether each experiment would create, and then delete, something that all of them see."""
    objects = [
        each for each in [*file.manifests, *file.setup] if each["kind"] not in (CRD, "Namespace")
    ]
    namespaces = [each["metadata"]["name"] for each in file.setup if each["kind"] == "Namespace"]
    if any(NAMESPACE not in name for name in namespaces):
        return True
    crds = [*file.crds, *file.setup, *(installation.objects if installation else ())]
    return bool(await cluster_scoped(stage.cluster.kube, objects, crds))


def _claim(
    file: TargetFile,
    fault: Fault,
    images: list[Image],
    installation: Installation | None,
    *,
    wide: bool,
) -> Claim:
    claim: dict[str, object] = {f"image {image.name}": image for image in images}
    claim |= {f"CRD {crd['metadata']['name']}": crd.get("spec") for crd in file.crds}
    workers = file.keys.workers
    # A node fault sends every new pod in the workers' namespace to the node that it takes down.
    steers_others = "node" in fault.needs and bool(workers and not workers.have_own_namespace)
    alone = steers_others or not file.keys.concurrent
    if not installation:
        return claim | {"cluster": access(exclusive=wide or alone)}
    # A sweep keeps its own restarts apart from the trials that they would spoil.
    restarts = fault.harm is Harm.RESTART and "proxy" not in fault.needs
    claim[f"operator {id(installation)}"] = access(exclusive=alone or restarts)
    return claim | {"cluster": access(exclusive=wide)} | installation.definitions
