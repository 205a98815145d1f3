"""Installs an operator as it ships, with the real `kubectl` and `helm`, and takes it away again."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.discovery import await_served, find_kind
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.namespaces import MANAGED_BY_LABEL, remove_namespaces
from midplan.cluster.tools import ToolFailed
from midplan.cluster.waiting import poll
from midplan.kube import Json, Key, NotFound, Object, Pod, Resource, Selection
from midplan.kube.resources import NAMESPACES, PODS
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.file.keys import InstallStep
from midplan.testbed.external.render import helm_arguments, json_file, release_name, run_tool
from midplan.testbed.stage import Stage, WaitTimeout
from midplan.testbed.stage.pods import describe, restarts
from midplan.testbed.workload.objects import CRD, WORKLOADS, is_rolled_out, title

_CRASH_LOOP = 3
"""This many restarts count as a crash loop.

Some operators exit once on purpose, when they have made their certificates.
"""


class Installation:
    """An operator's `install` steps, as `render` gives them. It can be installed several times."""

    def __init__(self, stage: Stage, file: TargetFile, steps: list[list[Json]]) -> None:
        self.objects = [each for step in steps for each in step]
        self.definitions: dict[str, object] = {
            _claimed_name(each): self for each in self.objects if each["kind"] != "Namespace"
        }
        """Two operators cannot be installed together if they share an object or a CRD."""
        self.namespaces_used: set[str] = set()
        self._stage, self._file, self._steps = stage, file, steps
        self._cluster = cluster = stage.cluster
        self._kube = cluster.unrestricted if isinstance(cluster, ExistingCluster) else cluster.kube
        self._workloads = [each for each in self.objects if each["kind"] in WORKLOADS]
        self._used = False
        self._users = 0
        self._restarting = asyncio.Lock()
        self._undo: AsyncExitStack | None = None

    def owns(self, pod: Pod) -> bool:
        for each in self.objects:
            if each["kind"] == "Pod" and Key.of(each) == pod.key:
                return True
            if each["kind"] in WORKLOADS and Key.of(each).namespace == pod.key.namespace:
                labels = each["spec"]["template"].get("metadata", {}).get("labels") or {}
                if labels and labels.items() <= pod.metadata.labels.items():
                    return True
        return False

    async def install(self) -> None:
        """Installs the operator, unless it is installed already."""
        if self._undo:
            return
        self._stage.say(f"Installing the operator of {self._file.path}")
        async with AsyncExitStack() as undo:
            new = [each for each in self.objects if await self._is_new(each)]
            made: list[str] = []
            undo.push_async_callback(remove_namespaces, self._cluster.kube, made)
            owner = await self._make_namespaces(made)
            undo.push_async_callback(self._delete, new)
            for index, step in enumerate(self._file.keys.install):
                try:
                    if step.helm:
                        await self._install_chart(step, self._steps[index], undo)
                    else:
                        await self._apply(self._steps[index])
                except ToolFailed as error:
                    raise self._file.document.error(("install", index), str(error)) from None
            await self._set_owner(new, made, owner)
            self._undo, self._used = undo.pop_all(), False

    async def uninstall(self) -> None:
        if not (undo := self._undo):
            return
        self._stage.say(f"Removing the operator of {self._file.path}")
        self._undo = None
        try:
            # The experiments' namespaces go first, while the operator can still finalize their
            # objects.
            async with undo:
                await remove_namespaces(self._cluster.kube, self.namespaces_used)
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
            if self._used and not self._users:
                await restart()
            self._used = True
            await self.await_ready()
            self._users += 1
        try:
            yield
        finally:
            self._users -= 1

    async def await_ready(self) -> None:
        """Waits for the rollout, or raises WaitTimeout with the logs of the unready pods."""

        async def ready() -> bool:
            if any(restarts(pod) >= _CRASH_LOOP for pod in await self._unready_pods()):
                raise WaitTimeout("it keeps exiting")
            return all([await self._is_rolled_out(each) for each in self._workloads])

        try:
            await self._stage.eventually("it", ready, self._file.keys.wait, every=0.5)
        except WaitTimeout as error:
            seen = await describe(self._cluster, await self._unready_pods())
            raise WaitTimeout(f"the installed operator is not ready: {error}. {seen}") from None

    async def _unready_pods(self) -> list[Pod]:
        namespaces = {Key.of(each).namespace for each in self._workloads}
        listings = [await self._kube.list(PODS, Selection(name)) for name in namespaces]
        pods = (Pod.model_validate(raw) for listing in listings for raw in listing.items)
        return [pod for pod in pods if self.owns(pod) and not pod.ready and not pod.deleting]

    async def _is_rolled_out(self, workload: Json) -> bool:
        found = await self._locate(workload)
        return is_rolled_out(await self._kube.find(*found) if found else None)

    async def _locate(self, manifest: Json) -> tuple[Resource, Key] | None:
        if not (served := await find_kind(self._kube, manifest["apiVersion"], manifest["kind"])):
            return None
        key = Key.of(manifest)
        return served.resource, key if served.namespaced else Key("", key.name)

    async def _is_new(self, manifest: Json) -> bool:
        """Returns whether the install will create this object.

        An object that exists already is an error, unless it is a CRD and the cluster is not a
        --context.
        """
        found = await self._locate(manifest)
        if not (found and await self._kube.find(*found)):
            # Namespaces are created and removed separately.
            return bool(manifest["kind"] != "Namespace")
        if manifest["kind"] == CRD and not isinstance(self._cluster, ExistingCluster):
            return False
        raise self._already_exists(title(manifest))

    def _already_exists(self, what: str) -> UsageError:
        return self._file.document.error(
            ("install",),
            f"the cluster has {what} already, and midplan will not replace it. "
            "Uninstall that operator, or remove this key to test it as it is",
        )

    async def _make_namespaces(self, made: list[str]) -> Json:
        """Creates the missing namespaces, and one more that will own every object outside them.

        It returns an owner reference to that one.
        """
        names = {Key.of(each).name for each in self.objects if each["kind"] == "Namespace"}
        names |= {Key.of(each).namespace for each in self.objects} - {""}
        kube = self._cluster.kube
        for name in [*sorted(names), f"midplan-install-{secrets.token_hex(3)}"]:
            if not await kube.find(NAMESPACES, Key("", name)):
                made.append(name)
                last = await kube.create(
                    NAMESPACES, {"metadata": {"name": name, "labels": MANAGED_BY_LABEL}}
                )
        return Object.model_validate(last).as_owner(NAMESPACES) | {"controller": False}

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
        async def helm(*words: str) -> None:
            await run_tool(self._cluster, self._file, await self._cluster.helm_command(*words))

        release, where = release_name(step), f"--namespace={step.namespace}"
        with suppress(ToolFailed):
            await helm("status", release, where)
            raise self._already_exists(f"the Helm release {release}")
        undo.push_async_callback(helm, "uninstall", release, where, "--ignore-not-found")
        # midplan has made the namespaces already, so a chart that lists one must adopt it.
        adopts = any(each["kind"] == "Namespace" for each in objects)
        with helm_arguments(self._file, step) as arguments:
            await helm("install", *arguments, *(["--take-ownership"] if adopts else []))

    async def _set_owner(self, new: list[Json], made: list[str], owner: Json) -> None:
        """Gives an owner to the objects outside our namespaces.

        If midplan is killed, deleting its namespaces then deletes these objects too.
        """
        places = [await self._locate(each) for each in new]
        places += [(NAMESPACES, Key("", name)) for name in made if name != owner["name"]]
        for resource, key in filter(None, places):
            if key.namespace not in made:
                with suppress(NotFound):
                    await self._kube.patch(
                        resource, key, {"metadata": {"ownerReferences": [owner]}}
                    )

    async def _delete(self, objects: list[Json]) -> None:
        places = [place for each in reversed(objects) if (place := await self._locate(each))]

        async def gone() -> bool:
            places[:] = [place for place in places if await self._kube.delete(*place)]
            return not places

        await poll(gone, "the operator's objects were not gone", every=0.5)


def _claimed_name(manifest: Json) -> str:
    if manifest["kind"] == CRD:
        return f"CRD {Key.of(manifest).name}"
    wide = manifest["kind"].startswith("Cluster")
    return title(manifest) if wide else f"{manifest['kind']} {Key.of(manifest)}"
