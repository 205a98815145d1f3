"""The `Cluster` interface over a kube context. It writes only in midplan's namespaces."""

import os
import re
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast
from urllib.parse import parse_qsl, urlsplit

import aiohttp

from midplan.base.errors import MidplanError, UsageError, suggest
from midplan.cluster.existing.helper import Helper, helper_for
from midplan.cluster.interface import (
    Cluster,
    ProcessState,
    SpareNode,
    Unsupported,
    address_of,
    container_id,
)
from midplan.cluster.kubeconfig import context_names, kubeconfig_for_tools
from midplan.kube import ApiError, Client, Pod, connect
from midplan.kube.resources import NAMESPACES, PODS
from midplan.kube.transport import Request, Transport

_IN_NAMESPACE = re.compile(r"/(?:api|apis/[^/]+)/[^/]+/namespaces/([^/]+)(?:/[^/.][^/]*)*")


class _RestrictedTransport(Transport):
    """Refuses writes to objects that are not midplan's.

    It allows creating a namespace, any write inside a namespace that was created so, and deleting
    or evicting one of `pods`.
    """

    def __init__(self, inner: Transport) -> None:
        self._inner = inner
        self.ours: set[str] = set()
        self.pods: set[tuple[str, str]] = set()

    @asynccontextmanager
    async def open(self, request: Request, timeout: float) -> AsyncIterator[aiohttp.ClientResponse]:
        makes_one = (request.method, request.path) == ("POST", NAMESPACES.path())
        inside = _IN_NAMESPACE.fullmatch(request.path)
        ours = inside and inside[1] in self.ours
        named = any(
            request.path in (PODS.path(*key), PODS.path(*key, "eviction")) for key in self.pods
        )
        if not (request.method == "GET" or makes_one or ours or named):
            raise Unsupported(
                f"{request.method} {request.path} is outside the namespaces that midplan made"
            )
        async with self._inner.open(request, timeout) as response:
            if makes_one and isinstance(request.body, dict):
                self.ours.add(request.body["metadata"]["name"])
            yield response


class ExistingCluster(Cluster):
    """`existing_cluster` makes one."""

    name = "existing"
    host_address = "127.0.0.1"
    spare_nodes = 0

    def __init__(
        self, kube: Client, kubeconfig: Path, context: str, helper_image: str | None
    ) -> None:
        self._restricted = _RestrictedTransport(kube.transport)
        self.kube = replace(kube, transport=self._restricted)
        self.unrestricted = kube
        """This client can write anywhere. It is only for what a target file's `install` names."""
        self.kubeconfig, self.context, self.helper_image = kubeconfig, context, helper_image
        self.stand_ins = "The cluster is the user's own. " + (
            "Signals and partitions go through a helper pod, and other faults through its API."
            if helper_image
            else "Faults and their proof go through its API alone."
        )
        self._helpers: dict[str, Helper] = {}

    def made(self, namespace: str) -> bool:
        return namespace in self._restricted.ours

    def admit_pod(self, pod: Pod) -> None:
        """Lets that one pod be deleted or evicted, in whatever namespace it is."""
        self._restricted.pods.add(pod.key)

    @asynccontextmanager
    async def reach(
        self, pod: Pod, seconds: float, *, network: bool = False
    ) -> AsyncIterator[None]:
        if not self.helper_image:
            raise Unsupported("the API cannot reach a process. Add --helper-pods")
        if network and (await self.kube.get(PODS, pod.key))["spec"].get("hostNetwork"):
            raise Unsupported(f"{pod.key} has its node's network, and midplan leaves that alone")
        async with helper_for(self, pod, self.helper_image, seconds, network=network) as helper:
            # The first answer shows that kubectl has attached.
            await helper.ask("state", container_id(pod))
            self._helpers[pod.uid] = helper
            try:
                yield
            finally:
                del self._helpers[pod.uid]

    async def fetch(self, pod: Pod, port: int, path: str) -> str:
        proxy = PODS.path(pod.key.namespace, f"{pod.key.name}:{port}", "proxy")
        url, kube = urlsplit(path), replace(self.kube, timeout=5)
        query = dict(parse_qsl(url.query))
        return await kube.read_text(f"{proxy}/{url.path.removeprefix('/')}", **query)

    async def process_state(self, pod: Pod) -> ProcessState:
        """With no helper pod this trusts the API, though a force-deleted pod may still run."""
        if helper := self._helpers.get(pod.uid):
            return cast(ProcessState, await helper.ask("state", container_id(pod)))
        raw = await self.kube.find(PODS, pod.key)
        if raw is None or (now := Pod.model_validate(raw)).uid != pod.uid:
            return "gone"
        # The API's order is by name, so the container that is meant is the first of `pod`.
        wanted = {status.name for status in pod.status.container_statuses[:1]}
        running = {status.name for status in now.status.container_statuses if status.state.running}
        return "running" if wanted & running else "gone"

    async def signal(self, pod: Pod, sig: signal.Signals, *, everything: bool = False) -> None:
        if everything:
            await self._helper(pod).ask("signal_all", sig.name, *_running_containers(pod))
        else:
            await self._helper(pod).ask("signal", sig.name, container_id(pod))

    @asynccontextmanager
    async def partition(self, pod: Pod, peer: Pod) -> AsyncIterator[None]:
        """Only the pod's own packets are dropped, which is enough for the peer to hear nothing."""
        await self._helper(pod).ask("cut", container_id(pod), address_of(peer))
        try:
            yield
        finally:
            await self._helper(pod).ask("heal")

    def spare_node(self) -> AbstractAsyncContextManager[SpareNode]:
        raise Unsupported("midplan leaves an existing cluster's nodes alone")

    def frozen_etcd(self) -> AbstractAsyncContextManager[None]:
        raise Unsupported("midplan leaves an existing cluster's etcd alone")

    def sees_processes_of(self, pod: Pod) -> bool:
        return pod.uid in self._helpers

    def _helper(self, pod: Pod) -> Helper:
        if pod.uid not in self._helpers:
            raise Unsupported(f"no helper pod has been started for {pod.key}")
        return self._helpers[pod.uid]


def _running_containers(pod: Pod) -> list[str]:
    """Returns their IDs. A native sidecar is an init container that is still running."""
    statuses = *pod.status.container_statuses, *pod.status.init_container_statuses
    return [each.container_id.partition("://")[2] for each in statuses if each.state.running]


@asynccontextmanager
async def existing_cluster(
    context: str, kubeconfig: Path | None = None, helper_image: str | None = None
) -> AsyncIterator[ExistingCluster]:
    """`context` is looked up in `kubeconfig`, else in $KUBECONFIG, else in ~/.kube/config."""
    kubeconfig = kubeconfig or Path(os.environ.get("KUBECONFIG") or Path.home() / ".kube/config")
    # The name must match exactly, because a similar name may be a production cluster.
    if context not in (known := context_names(kubeconfig)):
        hint = suggest(context, known) if known else "It has none. Set KUBECONFIG."
        raise UsageError(f"there is no context {context!r} in {kubeconfig}. {hint}")
    async with connect(kubeconfig, context) as kube:
        try:
            await replace(kube, timeout=10).read_text("/version")
        except ApiError as error:
            raise MidplanError(
                f"cannot use the context {context}: {error}. Does kubectl work with it?"
            ) from None
        with kubeconfig_for_tools(kubeconfig, context) as for_tools:
            yield ExistingCluster(kube, for_tools, context, helper_image)
