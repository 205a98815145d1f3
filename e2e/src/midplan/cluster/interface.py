"""The interface through which the testbed uses a cluster, whichever back end provides it."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from midplan.base.errors import MidplanError
from midplan.cluster.binaries import find_client
from midplan.cluster.discovery import apply_manifests
from midplan.cluster.fetch import forwarded, get
from midplan.cluster.tools import Tools
from midplan.kube import Client, Json, Pod
from midplan.kube.resources import PODS

SPARE = "midplan.dev/spare"
ProcessState = Literal["running", "stopped", "gone"]
_NOT_OURS = "midplan will not reroute the API calls of a cluster that is not its own"


class Unsupported(MidplanError):
    """This cluster cannot inject that fault. The message says why."""


@dataclass(frozen=True)
class Image:
    """An image that pods need, and the ways in which a cluster can get it."""

    name: str
    build: tuple[str, ...] = ()
    """The arguments of `docker build`. Without them, Docker's copy is used, or nodes pull it."""
    command: tuple[str, ...] | None = None
    """The command that replaces the image's entry point on the local cluster."""
    on_spare_node: bool = True
    """If this is False, kind skips the spare node, which another experiment may have stopped."""


class SpareNode(ABC):
    """A node that one experiment may break. Only pods that tolerate its taint run on it."""

    name: str

    @abstractmethod
    async def silence(self) -> None:
        """Freezes the kubelet and every pod's processes. The real node controller reacts."""

    @abstractmethod
    async def restore(self) -> None:
        """Resumes the processes that `silence` froze."""

    @abstractmethod
    async def power_off(self) -> None:
        """Kills the kubelet and every pod's processes at once. The Node object stays."""

    @abstractmethod
    def frozen_kubelet(self) -> AbstractAsyncContextManager[None]:
        """Freezes only the kubelet. The pods run on, whatever the API server says of them."""

    @abstractmethod
    async def reboot(self) -> None:
        """Kills every process on the node, and starts a kubelet that reports what it finds."""

    @abstractmethod
    async def destroy(self) -> None:
        """Kills every process and deletes the Node, as when a spot instance is reclaimed."""


class Cluster(ABC):
    """If a pod has several containers, the methods that take a pod act on its first container."""

    name: str
    kube: Client
    """This client has an administrator's rights."""
    kubeconfig: Path
    context: str = ""
    """The kubeconfig's context to use. If it is empty, the current context is used."""
    spare_nodes: int = 1
    """The number of spare nodes that experiments can hold at once."""
    host_address: str
    """The address on which the testbed's own servers listen."""
    exclusive = False
    """True if no other process runs experiments here, so its API calls may be routed unasked."""
    stand_ins: str
    """A sentence for reports that says which parts are real, and which are stand-ins."""

    @property
    def advertised_address(self) -> str:
        """The address at which pods reach `host_address`. It differs if Docker runs in a VM."""
        return self.host_address

    async def apply(self, manifests: Iterable[Json]) -> None:
        """Applies manifests of any kind, server-side and in order. Waits for each new CRD."""
        await apply_manifests(self.kube, manifests)

    async def provide(self, images: Sequence[Image]) -> None:  # noqa: B027
        """Makes the images available to pods. By default the nodes must pull them."""

    def tools(self) -> Tools:
        return Tools(self.kubeconfig)

    async def kubectl_command(self, verb: str, *arguments: str | Path) -> list[str | Path]:
        program = await find_client("kubectl")
        return [program, verb, f"--context={self.context}", *arguments]

    async def helm_command(self, verb: str, *arguments: str | Path) -> list[str | Path]:
        program = await find_client("helm")
        return [program, verb, f"--kube-context={self.context}", *arguments]

    def reach(
        self, pod: Pod, seconds: float, *, network: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """Gets ready to signal the pod, or with `network` to partition it, for up to `seconds`."""
        return nullcontext()

    def sees_processes_of(self, pod: Pod) -> bool:
        """Whether `process_state` asks the kernel, rather than trusting the pod's status."""
        return True

    async def logs(self, pod: Pod) -> str:
        statuses = pod.status.container_statuses
        container = statuses[0].name if statuses else ""
        return await self.kube.read_text(PODS.path(*pod.key, "log"), container=container)

    async def kubelet_logs(self, since: float) -> dict[str, str]:
        """Returns each node's log, from `since` or earlier, if this back end can read them."""
        return {}

    async def api_certificate(self) -> bytes:
        """Returns a certificate that pods take for the API server's, and its key, as PEM."""
        raise Unsupported(_NOT_OURS)

    def route_api(self, port: int) -> AbstractAsyncContextManager[None]:
        """Pods that start during the block reach the API server by that port of this machine."""
        raise Unsupported(_NOT_OURS)

    async def fetch_with_token(self, pod: Pod, port: int, path: str, token: str) -> str:
        """Does `fetch` over HTTPS. The API server's pod proxy would drop the token."""
        place = f"--namespace={pod.key.namespace}", f"pod/{pod.key.name}", f":{port}"
        command = await self.kubectl_command("port-forward", "--address=127.0.0.1", *place)
        async with forwarded(self.tools(), command) as address:
            return await get(address, path, token)

    @abstractmethod
    async def fetch(self, pod: Pod, port: int, path: str) -> str:
        """Returns the body of an HTTP GET to the pod. Its time and size are limited."""

    @abstractmethod
    async def signal(self, pod: Pod, sig: signal.Signals, *, everything: bool = False) -> None:
        """Signals the container's main process, or every process of the pod, sidecars included."""

    @abstractmethod
    async def process_state(self, pod: Pod) -> ProcessState:
        """Returns the state of the main process, even after the Pod is gone from the API."""

    @abstractmethod
    def partition(self, pod: Pod, peer: Pod) -> AbstractAsyncContextManager[None]:
        """Drops packets between the two, both ways, while both otherwise keep working."""

    @abstractmethod
    def spare_node(self) -> AbstractAsyncContextManager[SpareNode]:
        """Lends a Ready node, labelled and tainted (NoSchedule) `midplan.dev/spare=<its name>`."""

    @abstractmethod
    def frozen_etcd(self) -> AbstractAsyncContextManager[None]:
        """Freezes etcd. The API server stays up, and its requests to etcd hang."""


def address_of(pod: Pod) -> str:
    if not pod.status.pod_ip:
        raise MidplanError(f"pod {pod.key} has no IP yet")
    return pod.status.pod_ip


def container_id(pod: Pod) -> str:
    """Returns the ID of the pod's first container, without the `runtime://` prefix."""
    statuses = pod.status.container_statuses
    # An empty ID would match every process on the node.
    if not statuses or not (found := statuses[0].container_id.partition("://")[2]):
        raise MidplanError(f"pod {pod.key} has not started a container")
    return found
