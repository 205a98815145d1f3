"""Installs an operator as it ships, with the real `kubectl` and `helm`, and takes it away again."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Self

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.discovery import await_served, cluster_scoped, find_kind
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.namespaces import MANAGED_BY_LABEL, remove_namespaces
from midplan.cluster.tools import ToolFailed
from midplan.cluster.waiting import poll
from midplan.kube import Json, Key, NotFound, Object, Pod, Resource
from midplan.kube.resources import NAMESPACES
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.file.keys import InstallStep
from midplan.testbed.external.readiness import Readiness, makes_pod
from midplan.testbed.external.render import (
    helm_arguments,
    json_file,
    release_name,
    released_objects,
    render,
    render_step,
    run_tool,
)
from midplan.testbed.external.webhooks import all_registrations, find_registrations, unregister
from midplan.testbed.stage import Stage
from midplan.testbed.workload.objects import CRD, title


class Installation:
    """An operator's `install` steps. `plan` makes one, and it can be installed several times."""

    def __init__(self, stage: Stage, file: TargetFile, steps: list[list[Json]]) -> None:
        self.definitions: dict[str, object] = {}
        """Two operators cannot be installed together if they share an object or a CRD."""
        self.namespaces_used: set[str] = set()
        self._stage, self._file, self._steps = stage, file, steps
        self._cluster = cluster = stage.cluster
        self._kube = cluster.unrestricted if isinstance(cluster, ExistingCluster) else cluster.kube
        self._used = False
        self._users = 0
        self._free = asyncio.Event()
        self._free.set()
        self.spoiled = False
        """Set this if the whole operator is stuck. No experiment joins it until it is restarted."""
        self._restarting = asyncio.Lock()
        self._undo: AsyncExitStack | None = None
        self._readiness: Readiness | None = None
        self._made: list[str] = []
        """The namespaces that this install has created."""
        self._is_new: dict[str, bool] = {}
        """Whether the cluster lacked each object before the install, by `_identity`."""

    @classmethod
    async def plan(cls, stage: Stage, file: TargetFile) -> Self:
        self = cls(stage, file, await render(stage.cluster, file))
        await self._define()
        return self

    @property
    def objects(self) -> list[Json]:
        return [each for step in self._steps for each in step]

    def owns(self, pod: Pod) -> bool:
        return any(makes_pod(each, pod) for each in self.objects)

    async def install(self) -> None:
        """Installs the operator, unless it is installed already. Each step is ready in turn."""
        if self._undo:
            return
        self._stage.say(f"Installing the operator of {self._file.path}")
        self._made, self._is_new = [], {}
        await self._check_new(self.objects)
        foreign = {each.raw["metadata"]["uid"] for each in await all_registrations(self._kube)}
        applied: list[Json] = []

        async def unregister_all() -> None:
            for each in await find_registrations(self._kube, applied):
                if each.raw["metadata"]["uid"] not in foreign:
                    await unregister(self._kube, each)

        async with AsyncExitStack() as undo:
            undo.push_async_callback(remove_namespaces, self._cluster.kube, self._made)
            # An operator that registers itself may do so again until its pods have gone.
            undo.push_async_callback(unregister_all)
            home = await self._make_namespace(f"midplan-install-{secrets.token_hex(3)}")
            owner = Object.model_validate(home).as_owner(NAMESPACES) | {"controller": False}
            self._readiness = Readiness(self._stage, self._kube, owner, self._file.keys.wait)
            try:
                for index in range(len(self._steps)):
                    await self._install_step(index, owner, undo, applied)
                    await self._readiness.wait(applied)
                await self._define()
            finally:
                # The experiments' namespaces go before the operator, which may have to finalize
                # their objects. Its webhooks go first of all, since they may no longer answer.
                undo.push_async_callback(
                    remove_namespaces, self._cluster.kube, self.namespaces_used
                )
                undo.push_async_callback(unregister_all)
            self._undo, self._used = undo.pop_all(), False
        self._stage.say("The operator is ready, and the runs begin")

    async def uninstall(self) -> None:
        if not (undo := self._undo):
            return
        self._stage.say(f"Removing the operator of {self._file.path}")
        self._undo = self._readiness = None
        try:
            await undo.aclose()
        except MidplanError as error:
            # A failed clean-up is only reported, so that the verdicts are not lost.
            self._stage.say(f"Some of it may be left: {error}")

    @asynccontextmanager
    async def in_use(self, restart: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """Marks the operator as in use.

        If it has been used before and is free now, it is restarted first, so that no experiment
        inherits a wedge.
        """
        async with self._restarting:
            if self.spoiled:  # The wait needs no deadline, because each user has its own.
                await self._free.wait()
            if self._used and not self._users:
                await restart()
            self._used, self.spoiled = True, False
            await self.await_ready()
            self._users += 1
            self._free.clear()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._free.set()

    async def await_ready(self) -> None:
        """Waits for the installed pods and webhooks, or raises WaitTimeout with the cause."""
        assert self._readiness, "the operator is not installed"
        await self._readiness.wait(self.objects)

    async def _define(self) -> None:
        objects = [each for each in self.objects if each["kind"] != "Namespace"]
        wide = set(map(_identity, await cluster_scoped(self._kube, objects, objects)))
        for each in objects:
            key = Key.of(each)
            kind = "CRD" if each["kind"] == CRD else each["kind"]
            self.definitions[f"{kind} {key.name if _identity(each) in wide else key}"] = self

    async def _install_step(
        self, index: int, owner: Json, undo: AsyncExitStack, applied: list[Json]
    ) -> None:
        """Installs one step, and adds its objects to `applied` even if that fails part-way."""
        step = self._file.keys.install[index]
        if step.helm and index:
            self._steps[index] = await render_step(self._cluster, self._file, index)
            await self._check_new(self._steps[index])
        objects = self._steps[index]
        await self._make_namespaces(objects, owner)
        undo.push_async_callback(self._delete, objects)
        earlier = len(applied)
        applied += objects
        try:
            if step.helm:
                await self._install_chart(step, objects, undo)
                applied[earlier:] = objects
            else:
                await self._apply(objects)
        except ToolFailed as error:
            raise self._file.document.error(("install", index), str(error)) from None
        finally:
            # A Namespace among the objects may have replaced the label by which ours are known.
            await self._patch_namespaces(objects, {"labels": MANAGED_BY_LABEL})
        await self._set_owner(objects, owner)

    async def _locate(self, manifest: Json) -> tuple[Resource, Key] | None:
        if not (served := await find_kind(self._kube, manifest["apiVersion"], manifest["kind"])):
            return None
        key = Key.of(manifest)
        return served.resource, key if served.namespaced else Key("", key.name)

    async def _check_new(self, objects: list[Json]) -> None:
        """Records which objects the install will create.

        An object that exists already is an error, unless it is a CRD and the cluster is not a
        --context.
        """
        for each in (each for each in objects if _identity(each) not in self._is_new):
            if each["kind"] == "Namespace" and Key.of(each).name in self._made:
                continue
            found = await self._locate(each)
            exists = found and await self._kube.find(*found)
            if exists and (each["kind"] != CRD or isinstance(self._cluster, ExistingCluster)):
                raise self._already_exists(title(each))
            self._is_new[_identity(each)] = not exists

    async def _new_places(self, objects: list[Json]) -> list[tuple[Resource, Key]]:
        """Locates the objects that this install created, apart from namespaces.

        One that was never checked is a chart's, and Helm creates only what does not exist.
        """
        new = [each for each in objects if self._is_new.get(_identity(each), True)]
        places = [await self._locate(each) for each in new if each["kind"] != "Namespace"]
        return [place for place in places if place]

    def _already_exists(self, what: str) -> UsageError:
        return self._file.document.error(
            ("install",),
            f"the cluster has {what} already, and midplan will not replace it. "
            "Uninstall that operator, or remove this key to test it as it is",
        )

    async def _make_namespaces(self, objects: list[Json], owner: Json) -> None:
        names = {Key.of(each).name for each in objects if each["kind"] == "Namespace"}
        names |= {Key.of(each).namespace for each in objects} - {""}
        for name in sorted(names):
            if not await self._kube.find(NAMESPACES, Key("", name)):
                await self._make_namespace(name, owner)

    async def _make_namespace(self, name: str, *owners: Json) -> Json:
        self._made.append(name)
        metadata = {"name": name, "labels": MANAGED_BY_LABEL, "ownerReferences": list(owners)}
        return await self._cluster.kube.create(NAMESPACES, {"metadata": metadata})

    async def _patch_namespaces(self, objects: list[Json], metadata: Json) -> None:
        for each in objects:
            if each["kind"] == "Namespace" and (name := Key.of(each).name) in self._made:
                await self._kube.patch(NAMESPACES, Key("", name), {"metadata": metadata})

    async def _apply(self, objects: list[Json]) -> None:
        crds = [each for each in objects if each["kind"] == CRD]
        await self._kubectl_apply(crds)
        for crd in crds:
            await await_served(self._kube, Key.of(crd).name)
        await self._kubectl_apply([each for each in objects if each["kind"] != CRD])

    async def _kubectl_apply(self, objects: list[Json]) -> None:
        if not objects:
            return
        with json_file({"apiVersion": "v1", "kind": "List", "items": objects}) as path:
            flags = "--server-side", "--force-conflicts", "--filename", path
            words = await self._cluster.kubectl_command("apply", *flags)
            await run_tool(self._cluster, self._file, words)

    async def _install_chart(
        self, step: InstallStep, objects: list[Json], undo: AsyncExitStack
    ) -> None:
        """Installs the chart, and corrects `objects` to what Helm has really made."""

        async def helm(*words: str) -> None:
            await run_tool(self._cluster, self._file, await self._cluster.helm_command(*words))

        release, where = release_name(step), f"--namespace={step.namespace}"
        with suppress(ToolFailed):
            await helm("status", release, where)
            raise self._already_exists(f"the Helm release {release}")
        undo.push_async_callback(helm, "uninstall", release, where, "--ignore-not-found")
        # midplan has made the chart's namespaces already. With these marks, Helm adopts them.
        marks = {
            "meta.helm.sh/release-name": release,
            "meta.helm.sh/release-namespace": step.namespace,
        }
        labels = {"app.kubernetes.io/managed-by": "Helm"}
        await self._patch_namespaces(objects, {"labels": labels, "annotations": marks})
        with helm_arguments(self._file, step) as arguments:
            await helm("install", *arguments)
        crds = [each for each in objects if each["kind"] == CRD]
        made = [*crds, *await released_objects(self._cluster, self._file, step)]
        objects[:] = {_identity(each): each for each in made}.values()
        for crd in (each for each in objects if each["kind"] == CRD):
            await await_served(self._kube, Key.of(crd).name)

    async def _set_owner(self, objects: list[Json], owner: Json) -> None:
        """Gives an owner to the objects outside our namespaces.

        If midplan is killed, deleting its namespaces then deletes these objects too.
        """
        for resource, key in await self._new_places(objects):
            if key.namespace not in self._made:
                with suppress(NotFound):
                    await self._kube.patch(
                        resource, key, {"metadata": {"ownerReferences": [owner]}}
                    )

    async def _delete(self, objects: list[Json]) -> None:
        places = await self._new_places(objects[::-1])

        async def gone() -> bool:
            places[:] = [place for place in places if await self._kube.delete(*place)]
            return not places

        await poll(gone, "the operator's objects were not gone", every=0.5)


def _identity(manifest: Json) -> str:
    group = manifest["apiVersion"].rpartition("/")[0]
    return f"{manifest['kind']}.{group} {Key.of(manifest)}"
