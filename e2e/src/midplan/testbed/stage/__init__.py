"""The stage is the cluster in use. Each experiment or scenario has a sandbox on it."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from midplan.base.errors import MidplanError
from midplan.chaos.api_proxy import ApiProxy
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.interface import Cluster, Unsupported
from midplan.cluster.namespaces import MANAGED_BY_LABEL, new_namespace
from midplan.cluster.waiting import poll
from midplan.kube import Json, Key, Object, Pod, Resource, Selection
from midplan.kube.resources import CRDS, NAMESPACES, PODS
from midplan.runtime import Change, Informer
from midplan.testbed.history import History
from midplan.testbed.stage.diagnostics import Diagnostics
from midplan.testbed.stage.pods import describe, read_log
from midplan.testbed.workload.objects import moved

T = TypeVar("T")


class WaitTimeout(MidplanError):
    """What the testbed was waiting for did not happen in time."""


@dataclass
class UnharmedRuns:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Waiting for this lock needs no deadline, because its holder's trials have theirs."""
    histories: Sequence[History] = ()


@dataclass(frozen=True)
class Stage:
    cluster: Cluster
    scale: float = 1.0
    """This is MIDPLAN_TIME_SCALE, by which every timer of the testbed is multiplied."""
    diagnostics: Diagnostics | None = None
    say: Callable[[str], None] = lambda line: None
    """This is called with a line about each slow step, such as installing an operator."""
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)
    """Holds the clean-up of whatever outlives an experiment.

    Whoever opens the stage closes this stack before the cluster.
    """
    proxy: ApiProxy | None = None
    """The pods' API calls go through this, on a stage that `routed` made."""
    hold: Callable[..., Awaitable[None]] | None = None
    """This gets each trial's history, the unharmed ones and the operator, before any clean-up."""
    unharmed: dict[Hashable, UnharmedRuns] = field(
        default_factory=lambda: defaultdict(UnharmedRuns)
    )

    @asynccontextmanager
    async def namespace(
        self, prefix: str, pod_security: str | None = "restricted"
    ) -> AsyncIterator[str]:
        """Makes a new namespace, and records its logs for a failing test to save."""
        async with (
            new_namespace(self.cluster.kube, prefix, pod_security) as name,
            self.diagnostics.recording(name) if self.diagnostics else nullcontext(),
        ):
            yield name

    async def owned_by(self, namespace: str, manifest: Json) -> Json:
        """Returns a copy of a cluster-scoped manifest that the namespace owns.

        The object is then deleted with the namespace.
        """
        owner = Object.model_validate(await self.cluster.kube.get(NAMESPACES, Key("", namespace)))
        metadata = manifest["metadata"] | {"ownerReferences": [owner.as_owner(NAMESPACES)]}
        return manifest | {"metadata": metadata}

    async def install_stub_crd(self, resource: Resource) -> None:
        """Installs a CRD that accepts any spec and status, but never replaces a real CRD."""
        crd = _loose_crd(resource)
        found = await self.cluster.kube.find(CRDS, Key.of(crd))
        if found and not MANAGED_BY_LABEL.items() <= found["metadata"].get("labels", {}).items():
            raise Unsupported(f"the cluster has a real {resource.kind}, which we would overwrite")
        await self.cluster.apply([crd])

    @overload
    async def eventually(
        self,
        what: str,
        probe: Callable[[], Awaitable[T | None]],
        within: float = ...,
        *,
        every: float = ...,
    ) -> T: ...

    @overload
    async def eventually(
        self, what: str, probe: Callable[[], T | None], within: float = ..., *, every: float = ...
    ) -> T: ...

    async def eventually(
        self, what: str, probe: Callable[[], object], within: float = 60.0, *, every: float = 0.1
    ) -> Any:
        """Calls `poll` with its times multiplied by the scale. API errors are not retried."""
        limit = within * self.scale
        timeout = WaitTimeout(f"waited {limit:g}s in vain for {what}")
        return await poll(
            probe, timeout, within=limit, every=every * self.scale, retry_api_errors=False
        )


class Sandbox:
    """An experiment's share of the stage: a namespace, and a view of the experiment's pods."""

    def __init__(self, stage: Stage, namespace: str) -> None:
        self.stage, self.namespace = stage, namespace
        self.cluster, self.kube = stage.cluster, stage.cluster.kube
        self.here = Selection(namespace)
        self.pods = Informer(self.kube, PODS, self.decode_pod, self.here)
        self.informers = [self.pods]
        self.workers_namespace = namespace
        self.created: list[tuple[Resource, Key]] = []
        """The objects that the operator was given to work on."""

    def key(self, name: str) -> Key:
        return Key(self.namespace, name)

    def decode_pod(self, raw: Json) -> Pod:
        return Pod.model_validate(raw)

    def all_pods(self) -> list[Pod]:
        return self.pods.values()

    def is_worker(self, pod: Pod) -> bool:
        return False

    def workers(self) -> list[Pod]:
        return [pod for pod in self.all_pods() if self.is_worker(pod)]

    def on_pod_change(self, handler: Callable[[Change[Pod]], None]) -> None:
        for informer in self.informers:
            informer.on_change(handler)

    def allow_deletion(self, pod: Pod) -> None:
        """Lets this pod be deleted on --context, whatever its namespace."""
        if isinstance(self.cluster, ExistingCluster):
            self.cluster.admit_pod(pod)

    async def create_work(self, resource: Resource, manifest: Json) -> Json:
        created = await self.kube.create(resource, moved(manifest, self.namespace))
        self.created.append((resource, Key.of(created)))
        return created

    async def describe(self) -> str:
        """Describes the pods, starting with the operator's own."""
        return await describe(self.cluster, sorted(self.all_pods(), key=self.is_worker))

    async def raw_pods(self) -> tuple[Json, ...]:
        """Returns the pods of `all_pods` with every field, as the API server has them now."""
        found = await together(*(self.kube.find(PODS, pod.key) for pod in self.all_pods()))
        return tuple(filter(None, found))

    async def logs(self) -> dict[str, str]:
        """Returns the pods' logs, for people to read.

        A log that is slow to come is left out, so no verdict may depend on the result.
        """
        # The timeout is short because a pod's node may be lost.
        pods, timeout = self.all_pods(), 2 * self.stage.scale
        logs = await together(*(read_log(self.cluster, pod, within=timeout) for pod in pods))
        return {pod.key.name: log for pod, log in zip(pods, logs, strict=True) if log is not None}


@asynccontextmanager
async def watching(stage: Stage, informers: Sequence[Informer[Any]]) -> AsyncIterator[None]:
    """Runs the informers for the block, which begins once each has its first list."""
    async with running(*(informer.run() for informer in informers)):
        await stage.eventually(
            "the first lists", lambda: all(each.synced.is_set() for each in informers), every=0.02
        )
        yield


@asynccontextmanager
async def running(*jobs: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs `jobs` as long as the block does. Unlike a TaskGroup, it leaves errors unwrapped."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result


async def together(*jobs: Coroutine[Any, Any, T]) -> list[T]:
    """Runs `jobs` concurrently, and returns their results.

    The first to fail cancels the others, and its error is raised unwrapped.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _loose_crd(resource: Resource) -> Json:
    group, version = resource.api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": resource.kind, "plural": resource.plural},
        "versions": [served | {"schema": schema}],
    }
    metadata = {"name": f"{resource.plural}.{group}", "labels": MANAGED_BY_LABEL}
    return {"apiVersion": CRDS.api_version, "kind": CRDS.kind, "metadata": metadata, "spec": spec}
