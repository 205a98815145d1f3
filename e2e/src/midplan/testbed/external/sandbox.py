"""Another operator's sandbox. It creates the objects, classifies the pods, and cleans up."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from midplan.base.errors import MidplanError
from midplan.chaos.faults import Fault
from midplan.cluster.discovery import find_kind
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.namespaces import MANAGED_BY_LABEL
from midplan.kube import ApiError, Json, Key, NotFound, Pod, Resource, Selection
from midplan.kube.resources import CRDS, NAMESPACES, PODS, SERVICE_ACCOUNTS
from midplan.runtime import Informer
from midplan.testbed.external import commands
from midplan.testbed.external.containers import doubt_about_main, with_main_first
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.file.signs import Pods, selects
from midplan.testbed.external.install import Installation
from midplan.testbed.external.leader import release_leases
from midplan.testbed.external.metrics import reader_objects, reader_token
from midplan.testbed.external.shared import SHARED, Shared
from midplan.testbed.stage import Sandbox, Stage, watching
from midplan.testbed.workload.objects import (
    CRD,
    NAMESPACE,
    WORKLOADS,
    filled_in,
    is_rolled_out,
    moved,
    title,
)

_TIDY_TIMEOUT = 10.0


class ExternalSandbox(Sandbox):
    """`open_sandbox` creates this. It watches the workers' and the operator's namespaces too."""

    def __init__(
        self, stage: Stage, file: TargetFile, namespace: str, installation: Installation | None
    ) -> None:
        super().__init__(stage, namespace)
        self.file, self.installation = file, installation
        self.finalizer_timeout = file.keys.bound
        self.workers_namespace = self._namespace_of(file.keys.workers) or namespace
        others = {self.workers_namespace, self._namespace_of(file.keys.operator)}
        if installation:
            others |= {Key.of(each).namespace for each in installation.objects}
        self.informers += [
            Informer(self.kube, PODS, self.decode_pod, Selection(name))
            for name in others - {"", namespace}
        ]
        self._on_existing_cluster = isinstance(self.cluster, ExistingCluster)
        self._made: list[tuple[Resource, Key]] = []

    def decode_pod(self, raw: Json) -> Pod:
        pod = Pod.model_validate(raw)
        return with_main_first(pod, self._container_of(pod))

    def doubt_about(self, pod: Pod) -> str:
        return doubt_about_main(pod, self._container_of(pod))

    def watched(self) -> list[Pod]:
        """Returns every pod in the watched namespaces, whoever it belongs to."""
        return [pod for informer in self.informers for pod in informer.values()]

    def all_pods(self) -> list[Pod]:
        operator = self.file.keys.operator
        return [
            pod
            for pod in self.watched()
            if self._is_ours(pod) or self.is_worker(pod) or self._is_among(operator, pod)
        ]

    def is_worker(self, pod: Pod) -> bool:
        there = pod.key.namespace == self.workers_namespace and pod.key.name != commands.NAME
        return there and self._is_among(self.file.keys.workers, pod)

    def operator_pods(self) -> list[Pod]:
        """Returns the operator's own pods.

        Call it before the resource is created, while every pod that is not a worker is the
        operator's.
        """
        pods = [pod for pod in self.all_pods() if not self.is_worker(pod) and not pod.deleting]
        if self.file.starts_operator:  # The selector may also match someone else's pods.
            pods = [pod for pod in pods if self._is_ours(pod)]
        named = self.file.keys.operator
        return [pod for pod in pods if not named or self._is_among(named, pod)]

    async def restart_operator(self) -> None:
        """Deletes the operator's pods, except bare ones, which nothing would create again."""
        pods = [pod for pod in self.operator_pods() if pod.controller]
        await self.replace_pods(pods, self.file.keys.wait)
        await release_leases(self.kube, pods)

    async def apply_manifests(self) -> None:
        file, keys = self.file, self.file.keys
        await self._await_account(self.namespace)
        objects = [each for each in file.manifests if each["kind"] not in (CRD, "Namespace")]
        if keys.command:
            objects += commands.operator_objects(
                keys.command, file.folder, confined=keys.concurrent
            )
        accounts = [o["metadata"]["name"] for o in objects if o["kind"] == "ServiceAccount"]
        objects = [moved(each, self.namespace, ["default", *accounts]) for each in objects]
        for each in [*file.crds, *sorted(objects, key=lambda o: o["kind"] != "ServiceAccount")]:
            await self._put("manifests", each)

    async def metrics_token(self, path: str) -> str:
        """Returns a token that is good for nothing but to get that path."""
        if self._on_existing_cluster:
            problem = "https needs a ClusterRole, which midplan will not make on --context"
            raise self.file.document.error(("metrics",), f"{problem}. Remove the key, or use kind")
        for each in reader_objects(path):
            await self._put("metrics", moved(each, self.namespace))
        return await reader_token(self.kube, self.namespace)

    async def make_namespaces(self) -> None:
        """Creates the namespaces that the file's `setup` lists."""
        for each in (each for each in self.file.setup if each["kind"] == "Namespace"):
            metadata = filled_in(each, self.namespace)["metadata"]
            if not await self.kube.find(NAMESPACES, key := Key("", metadata["name"])):
                self._made.append((NAMESPACES, key))
                labels = (metadata.get("labels") or {}) | MANAGED_BY_LABEL
                await self.kube.create(NAMESPACES, {"metadata": metadata | {"labels": labels}})
                await self._await_account(key.name)
        if not self._may_disturb_workers():
            raise self.file.document.error(
                ("workers",),
                f"midplan did not make the namespace {self.workers_namespace}, so on --context "
                "the selector must hold $(NAMESPACE), which keeps it to this experiment's pods",
            )

    async def set_up(self) -> None:
        """Creates the other objects in `setup`, and waits for its workloads.

        An object moves to the experiment's namespace with the resource, unless it names a namespace
        other than the resource's.
        """
        home, earlier = Key.of(self.file.resource).namespace, len(self._made)
        for each in (each for each in self.file.setup if each["kind"] != "Namespace"):
            stays = Key.of(each).namespace not in ("", home)
            manifest = filled_in(each, self.namespace) if stays else moved(each, self.namespace)
            await self._put("setup", manifest)
        workloads = [place for place in self._made[earlier:] if place[0].kind in WORKLOADS]

        async def ready() -> bool:
            return all([is_rolled_out(await self.kube.find(*place)) for place in workloads])

        await self.stage.eventually("the workloads in setup", ready, self.file.keys.wait, every=0.3)

    async def replace_pods(self, pods: list[Pod], within: float) -> None:
        """Deletes the pods with a grace period of one second, and waits until they are gone."""

        def gone() -> bool:
            return not {pod.uid for pod in pods} & {pod.uid for pod in self.all_pods()}

        for pod in pods:
            self.allow_deletion(pod)
            await self.kube.delete(PODS, pod.key, grace=1)
        await self.stage.eventually("the pods to go", gone, within)

    async def tear_down(self) -> None:
        """Removes what the experiment made, since the next may need the same ports or the whole
        cluster.
        """
        for step in (self._remove_resources, self._remove_made, self._remove_pods):
            # An error here must not hide the one that ended the experiment.
            with suppress(MidplanError):
                await step()

    def _container_of(self, pod: Pod) -> str | None:
        keys = self.file.keys
        named = keys.workers if self.is_worker(pod) else keys.operator
        return named.container if named and self._is_among(named, pod) else None

    def _namespace_of(self, named: Pods | None) -> str:
        return (named.namespace or "").replace(NAMESPACE, self.namespace) if named else ""

    def _is_among(self, named: Pods | None, pod: Pod) -> bool:
        if not named or self._namespace_of(named) not in ("", pod.key.namespace):
            return False
        return selects(named.selector.replace(NAMESPACE, self.namespace), pod)

    def _is_ours(self, pod: Pod) -> bool:
        if self.installation and self.installation.owns(pod):
            return True
        return pod.key.namespace == self.namespace and not self.file.keys.namespace

    def _may_disturb_workers(self) -> bool:
        """On --context, pods in someone else's namespace may be someone else's workers."""
        workers = self.file.keys.workers
        if not (workers and isinstance(self.cluster, ExistingCluster)):
            return True
        told_apart = NAMESPACE in workers.selector and not self.file.keys.namespace
        return told_apart or self.cluster.made(self.workers_namespace)

    async def _await_account(self, namespace: str) -> None:
        # The API server refuses pods until this ServiceAccount exists.
        await self.stage.eventually(
            f"the default ServiceAccount of {namespace}",
            lambda: self.kube.find(SERVICE_ACCOUNTS, Key(namespace, "default")),
        )

    async def _put(self, key: str, manifest: Json) -> None:
        try:
            problem = await self._apply(manifest)
        except ApiError as error:
            raise self.refusal(key, manifest, error) from None
        if problem:
            raise self.file.document.error((key,), f"{title(manifest)} {problem}")

    async def _apply(self, manifest: Json) -> str | None:
        """Applies the manifest, or returns why that cannot be done here."""
        if manifest["kind"] == CRD:
            if not self._on_existing_cluster:
                await self.cluster.apply([manifest])
            elif not await self.kube.find(CRDS, Key("", Key.of(manifest).name)):
                return "is not installed, and midplan will not on --context. Apply it"
            return None
        if not (served := await find_kind(self.kube, manifest["apiVersion"], manifest["kind"])):
            return "is of a kind that the cluster lacks. Is a CRD missing?"
        if not served.namespaced:
            del manifest["metadata"]["namespace"]
            if self._on_existing_cluster:
                return "is cluster-scoped, and --context allows none. Apply it, and list it no more"
        if not await self.kube.find(served.resource, Key.of(manifest)):
            self._made.append((served.resource, Key.of(manifest)))
            if not served.namespaced:
                manifest = await self.stage.owned_by(self.namespace, manifest)
        await self.kube.apply(served.resource, manifest)
        return None

    async def _remove_resources(self) -> None:
        """Deletes the resources, and gives the operator time to finalize them.

        It then removes their finalizers, because a wedged operator never would.
        """

        async def gone() -> bool:
            return not any([await self.kube.find(*place) for place in self.created])

        for place in self.created:
            await self.kube.delete(*place)
        with suppress(MidplanError):
            await self.stage.eventually("its finalizers", gone, self.finalizer_timeout)
            return
        for place in self.created:
            with suppress(NotFound):
                await self.kube.patch(*place, {"metadata": {"finalizers": None}})

    async def _remove_made(self) -> None:
        """The next experiment may need a cluster-scoped name again, so those are waited for."""
        for resource, key in reversed(self._made):
            await self.kube.delete(resource, key)
        wide = [place for place in self._made if not place[1].namespace and place[0] != NAMESPACES]

        async def gone() -> bool:
            return not any([await self.kube.find(*place) for place in wide])

        await self.stage.eventually("its cluster-scoped objects", gone, self.file.keys.bound)

    async def _remove_pods(self) -> None:
        """Deletes even a long-lived worker, since it may be frozen. Its owner makes a new one."""
        if not self._may_disturb_workers():
            return
        pods = self.workers()
        if not self._on_existing_cluster and not self.file.keys.namespace:
            pods += [pod for pod in self.pods.values() if not self.is_worker(pod)]
        await self.replace_pods(pods, _TIDY_TIMEOUT)

    def refusal(self, key: str, manifest: Json, error: ApiError) -> MidplanError:
        if not error.status:
            return error
        return self.file.document.error((key,), f"the cluster refused {title(manifest)}: {error}")


@asynccontextmanager
async def open_sandbox(
    stage: Stage, file: TargetFile, fault: Fault
) -> AsyncIterator[ExternalSandbox]:
    async with AsyncExitStack() as stack:
        cluster, namespace = stage.cluster, file.keys.namespace
        shared = SHARED.setdefault(cluster, Shared())
        installation = await stack.enter_async_context(shared.reserve(stage, file, fault))
        if not namespace:
            # Pod Security is relaxed, because the test is not of how hardened the operator's pods
            # are.
            level = None if isinstance(cluster, ExistingCluster) else "privileged"
            namespace = await stack.enter_async_context(
                stage.namespace(f"midplan-{fault.name}", level)
            )
            if installation:
                installation.namespaces_used.add(namespace)
        elif isinstance(cluster, ExistingCluster) and not cluster.made(namespace):
            problem = "on --context it must be one that install makes. Install into a new one"
            raise file.document.error(("namespace",), problem)
        sandbox = ExternalSandbox(stage, file, namespace, installation)
        await stack.enter_async_context(watching(stage, sandbox.informers))
        stack.push_async_callback(sandbox.tear_down)
        if installation:
            await stack.enter_async_context(installation.in_use(sandbox.restart_operator))
        await sandbox.apply_manifests()
        yield sandbox
