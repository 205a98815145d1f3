"""One experiment's namespace: what is put in it for another operator, and taking that away."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.local.cluster import LocalCluster
from midplan.kube import ApiError, Json, Key, NotFound, Pod, Resource, Selection
from midplan.kube.resources import CRDS, PODS, SERVICE_ACCOUNTS
from midplan.kube.transport import Request
from midplan.runtime import Informer
from midplan.testbed.external import commands
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.objects import CRD, moved
from midplan.testbed.external.signs import selects
from midplan.testbed.external.turns import Claim, turn
from midplan.testbed.stage import Stage, running

_TIDY_TIMEOUT = 10.0


class Site:
    """Made by `open_site`."""

    def __init__(self, stage: Stage, file: TargetFile, namespace: str) -> None:
        self.stage, self.file, self.namespace = stage, file, namespace
        self.cluster, self.kube = stage.cluster, stage.cluster.kube
        self.pods = Informer(self.kube, PODS, Pod.model_validate, Selection(namespace))
        self.key = Key.of(moved(file.resource, namespace))
        self._borrowed = isinstance(self.cluster, ExistingCluster)
        self._made: list[tuple[Resource, Key]] = []
        self._resource: Resource | None = None

    def workers(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if self.is_worker(pod)]

    def is_worker(self, pod: Pod) -> bool:
        return pod.metadata.name != commands.NAME and selects(self.file.keys.workers, pod)

    async def install(self) -> None:
        file, keys = self.file, self.file.keys
        if isinstance(self.cluster, LocalCluster):
            for image, command in _images(file).items():
                self.cluster.add_image(image, command)
        await self.stage.eventually(  # until it exists, pods are refused
            "the namespace's default ServiceAccount",
            lambda: self.kube.find(SERVICE_ACCOUNTS, Key(self.namespace, "default")),
        )
        objects = [each for each in file.manifests if each["kind"] not in (CRD, "Namespace")]
        if keys.command:
            objects += commands.operator_objects(
                keys.command, file.folder, confined=keys.concurrent
            )
        accounts = [o["metadata"]["name"] for o in objects if o["kind"] == "ServiceAccount"]
        objects = [moved(each, self.namespace, ["default", *accounts]) for each in objects]
        for each in [*file.crds, *sorted(objects, key=lambda o: o["kind"] != "ServiceAccount")]:
            try:
                await (self._define(each) if each["kind"] == CRD else self._put(each))
            except ApiError as error:
                raise self._refusal("manifests", each, error) from None

    async def discover(self, manifest: Json) -> tuple[Resource, bool] | None:
        """Its kind's resource, and whether that is namespaced. None if it is not served."""
        version, kind = manifest["apiVersion"], manifest["kind"]
        with suppress(NotFound):
            group = await self.kube.request(Request("GET", Resource(version, kind, "").path()))
            for each in group.get("resources", ()):
                if each["kind"] == kind and "/" not in each["name"]:
                    return Resource(version, kind, each["name"]), each["namespaced"]
        return None

    async def create(self, resource: Resource) -> Json:
        self._resource = resource
        try:
            return await self.kube.create(resource, moved(self.file.resource, self.namespace))
        except ApiError as error:
            raise self._refusal("resource", self.file.resource, error) from None

    async def dismantle(self) -> None:
        """The next experiment may need the ports, or the cluster, to itself."""
        for step in (self._remove_resource, self._remove_made, self._remove_pods):
            with suppress(MidplanError):  # the error that ended the experiment matters more
                await step()

    async def _define(self, crd: Json) -> None:
        if not self._borrowed:
            await self.cluster.apply([crd])
        elif not await self.kube.find(CRDS, Key("", crd["metadata"]["name"])):
            raise self._mistake(
                crd, "is not installed, and midplan will not on --context. Apply it"
            )

    async def _put(self, manifest: Json) -> None:
        if not (found := await self.discover(manifest)):
            raise self._mistake(manifest, "is of a kind that the cluster lacks. Is a CRD missing?")
        resource, namespaced = found
        if not namespaced:
            del manifest["metadata"]["namespace"]
            if self._borrowed:
                why = "is cluster-scoped, and --context allows none. Apply it, and list it no more"
                raise self._mistake(manifest, why)
        if not await self.kube.find(resource, Key.of(manifest)):
            self._made.append((resource, Key.of(manifest)))
            if not namespaced:
                manifest = await self.stage.owned_by(self.namespace, manifest)
        await self.kube.apply(resource, manifest)

    async def _remove_resource(self) -> None:
        """Its operator gets time to finalize it. A wedged one would hold the namespace for ever."""
        if (resource := self._resource) is None:
            return

        async def gone() -> bool:
            return not await self.kube.find(resource, self.key)

        await self.kube.delete(resource, self.key)
        with suppress(MidplanError):
            await self.stage.eventually("its finalizers", gone, self.file.keys.bound)
            return
        await self.kube.patch(resource, self.key, {"metadata": {"finalizers": None}})

    async def _remove_made(self) -> None:
        for resource, key in reversed(self._made):
            await self.kube.delete(resource, key)

    async def _remove_pods(self) -> None:
        async def gone() -> bool:
            pods = self.workers() if self._borrowed else self.pods.values()
            for pod in (pod for pod in pods if pod.uid not in hurried):
                hurried.add(pod.uid)
                await self.kube.delete(PODS, pod.key, grace=1)
            return not self.pods.values()

        hurried: set[str] = set()
        await self.stage.eventually("the pods to go", gone, _TIDY_TIMEOUT)

    def _mistake(self, manifest: Json, problem: str) -> UsageError:
        return self.file.document.error(("manifests",), f"{_title(manifest)} {problem}")

    def _refusal(self, key: str, manifest: Json, error: ApiError) -> MidplanError:
        if not error.status:
            return error
        return self.file.document.error((key,), f"the cluster refused {_title(manifest)}: {error}")


@asynccontextmanager
async def open_site(stage: Stage, file: TargetFile, prefix: str) -> AsyncIterator[Site]:
    claim = _claim(file, isinstance(stage.cluster, LocalCluster))
    # Whether another operator's pods are hardened is not what is being tested.
    level = None if isinstance(stage.cluster, ExistingCluster) else "privileged"
    async with turn(stage.cluster, claim), stage.namespace(prefix, level) as namespace:
        site = Site(stage, file, namespace)
        async with running(site.pods.run()):
            try:
                await site.install()
                yield site
            finally:
                await site.dismantle()


def _claim(file: TargetFile, maps_images: bool) -> Claim:
    crds = {f"CRD {crd['metadata']['name']}": crd.get("spec") for crd in file.crds}
    # Each experiment would bind the same cluster-wide name to a namespace of its own.
    wide = any(each["kind"].startswith("Cluster") for each in file.manifests)
    images = _images(file) if maps_images else {}
    return Claim(alone=wide or not file.keys.concurrent, meanings=images | crds)


def _images(file: TargetFile) -> dict[str, list[str]]:
    images = file.keys.images.items()
    mapped = {image: commands.in_folder(command, file.folder) for image, command in images}
    return mapped | {commands.IMAGE: []}


def _title(manifest: Json) -> str:
    return f"{manifest['kind']} {manifest['metadata']['name']}"
