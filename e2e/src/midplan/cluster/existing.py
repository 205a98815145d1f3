"""Someone's real cluster, named by a kube context. Only its API server is used, behind a fence."""

import os
import re
import signal
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path

import aiohttp
import yaml

from midplan.base.errors import MidplanError, UsageError, suggest
from midplan.cluster.interface import Cluster, ProcessState, SpareNode, Unsupported
from midplan.kube import ApiError, Client, Pod, connect
from midplan.kube.resources import NAMESPACES, PODS
from midplan.kube.transport import Request, Transport

_IN_NAMESPACE = re.compile(r"/(?:api|apis/[^/]+)/[^/]+/namespaces/([^/]+)(?:/[^/.][^/]*)*")


class _Fence(Transport):
    """Refuses every write but making a namespace, and those inside one that it made."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner
        self._ours: set[str] = set()

    @asynccontextmanager
    async def open(self, request: Request, timeout: float) -> AsyncIterator[aiohttp.ClientResponse]:
        makes_one = (request.method, request.path) == ("POST", NAMESPACES.path())
        inside = _IN_NAMESPACE.fullmatch(request.path)
        if not (request.method == "GET" or makes_one or (inside and inside[1] in self._ours)):
            raise Unsupported(
                f"{request.method} {request.path} is outside the namespaces that midplan made"
            )
        async with self._inner.open(request, timeout) as response:
            if makes_one and isinstance(request.body, dict):
                self._ours.add(request.body["metadata"]["name"])
            yield response


class ExistingCluster(Cluster):
    """Made by `existing_cluster`."""

    name = "existing"
    host_address = "127.0.0.1"
    stand_ins = "The cluster is the user's own. Faults and their proof go through its API alone."

    def __init__(self, kube: Client, kubeconfig: Path, context: str) -> None:
        self.kube = replace(kube, transport=_Fence(kube.transport))
        self.kubeconfig, self.context = kubeconfig, context

    async def fetch(self, pod: Pod, port: int, path: str) -> str:
        proxy = PODS.path(pod.key.namespace, f"{pod.key.name}:{port}", "proxy")
        return await replace(self.kube, timeout=5).read_text(f"{proxy}/{path.removeprefix('/')}")

    async def process_state(self, pod: Pod) -> ProcessState:
        """The API's word, not the kernel's: a force-deleted pod's process may live on a while."""
        raw = await self.kube.find(PODS, pod.key)
        if raw is None or (now := Pod.model_validate(raw)).uid != pod.uid:
            return "gone"
        first = now.status.container_statuses[:1]
        return "running" if any(status.state.running for status in first) else "gone"

    async def signal(self, pod: Pod, sig: signal.Signals, *, everything: bool = False) -> None:
        raise Unsupported("the API cannot signal a process")

    def partition(self, pod: Pod, peer: Pod) -> AbstractAsyncContextManager[None]:
        raise Unsupported("the API cannot drop packets")

    def spare_node(self) -> AbstractAsyncContextManager[SpareNode]:
        raise Unsupported("midplan leaves an existing cluster's nodes alone")

    def frozen_etcd(self) -> AbstractAsyncContextManager[None]:
        raise Unsupported("midplan leaves an existing cluster's etcd alone")


@asynccontextmanager
async def existing_cluster(
    context: str, kubeconfig: Path | None = None
) -> AsyncIterator[ExistingCluster]:
    """`context` is looked up in `kubeconfig`, else in $KUBECONFIG, else in ~/.kube/config."""
    kubeconfig = kubeconfig or Path(os.environ.get("KUBECONFIG") or Path.home() / ".kube/config")
    # Exactly as spelt: the nearest name may be production's.
    if context not in (known := _contexts(kubeconfig)):
        hint = suggest(context, known) if known else "It has none. Set KUBECONFIG."
        raise UsageError(f"there is no context {context!r} in {kubeconfig}. {hint}")
    async with connect(kubeconfig, context) as kube:
        try:
            await replace(kube, timeout=10).read_text("/version")
        except ApiError as error:
            raise MidplanError(
                f"cannot use the context {context}: {error}. Does kubectl work with it?"
            ) from None
        yield ExistingCluster(kube, kubeconfig, context)


def _contexts(kubeconfig: Path) -> list[str]:
    names = []
    for path in (Path(name).expanduser() for name in str(kubeconfig).split(os.pathsep) if name):
        try:
            listed = yaml.safe_load(path.read_bytes()).get("contexts") if path.exists() else None
            names += [str(each["name"]) for each in listed or ()]
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}. Check KUBECONFIG") from None
        except (yaml.YAMLError, AttributeError, LookupError, TypeError):
            # The error itself may quote a line that holds a key.
            raise UsageError(f"{path} is not a valid kubeconfig. Check KUBECONFIG") from None
    return names
