"""What the testbed asks of a cluster, whichever back end provides it."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from midplan.base.errors import MidplanError
from midplan.cluster.binaries import find_client
from midplan.cluster.manifests import apply_manifests
from midplan.cluster.tools import Tools
from midplan.kube import Client, Json, Pod
from midplan.kube.resources import PODS

SPARE = "midplan.dev/spare"
ProcessState = Literal["running", "stopped", "gone"]


class Unsupported(MidplanError):
    """This cluster cannot inject that fault. The message says why."""


@dataclass(frozen=True)
class Image:
    """An image that pods need, and the ways in which a cluster can get it."""

    name: str
    build: tuple[str, ...] = ()
    """The arguments of `docker build`. With none, Docker may have it, or the nodes pull it."""
    command: tuple[str, ...] | None = None
    """The command that replaces the image's entry point on the local cluster."""
    on_spare_node: bool = True
    """Whether pods on a spare node use it. Loading it fails if an experiment stops that node."""


class SpareNode(ABC):
    """A node for one experiment to lose. Only pods that tolerate its taint run on it."""

    name: str

    @abstractmethod
    async def silence(self) -> None:
        """Stops its kubelet and all its pods' processes. The real node controller reacts."""

    @abstractmethod
    async def restore(self) -> None:
        """Resumes them."""

    @abstractmethod
    async def power_off(self) -> None:
        """Its kubelet and its pods' processes die at once, and the Node stays."""

    @abstractmethod
    def frozen_kubelet(self) -> AbstractAsyncContextManager[None]:
        """Stops its kubelet alone. Its pods go on running, whatever the API server says of them."""

    @abstractmethod
    async def reboot(self) -> None:
        """Its pods' processes die, and a new kubelet comes up and reports what it finds."""

    @abstractmethod
    async def destroy(self) -> None:
        """Everything on it dies and the Node is deleted, as when a spot node is taken."""


class Cluster(ABC):
    """Where a pod has several containers, the methods that take one mean its first."""

    name: str
    kube: Client
    """An administrator's client."""
    kubeconfig: Path
    context: str = ""
    """Which of the kubeconfig's contexts. Empty for its current one."""
    spare_nodes: int = 1
    """How many can be lent at once."""
    host_address: str
    """Where the testbed's own servers listen."""
    stand_ins: str
    """One sentence on what is real here and what stands in."""

    @property
    def advertised_address(self) -> str:
        """How pods reach those servers. It differs where a virtual machine lies between."""
        return self.host_address

    async def apply(self, manifests: Iterable[Json]) -> None:
        """Server-side apply, in order, of any kinds. Waits for each CRD to be established."""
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
        """Whether `process_state` has the kernel's word, and not only the API server's."""
        return True

    async def logs(self, pod: Pod) -> str:
        statuses = pod.status.container_statuses
        container = statuses[0].name if statuses else ""
        return await self.kube.read_text(PODS.path(*pod.key, "log"), container=container)

    async def kubelet_logs(self, since: float) -> dict[str, str]:
        """Each node's log, from that time or earlier. Empty where it cannot be read."""
        return {}

    @abstractmethod
    async def fetch(self, pod: Pod, port: int, path: str) -> str:
        """The body of an HTTP GET to the pod, bounded in time and size."""

    @abstractmethod
    async def signal(self, pod: Pod, sig: signal.Signals, *, everything: bool = False) -> None:
        """Signals the container's main process, or every process in it."""

    @abstractmethod
    async def process_state(self, pod: Pod) -> ProcessState:
        """The kernel's word on the main process, even after the Pod is gone from the API."""

    @abstractmethod
    def partition(self, pod: Pod, peer: Pod) -> AbstractAsyncContextManager[None]:
        """Drops packets between the two, both ways, while both otherwise keep working."""

    @abstractmethod
    def spare_node(self) -> AbstractAsyncContextManager[SpareNode]:
        """A fresh Ready node, labelled and tainted (NoSchedule) `midplan.dev/spare=<its name>`."""

    @abstractmethod
    def frozen_etcd(self) -> AbstractAsyncContextManager[None]:
        """The API server stays up, but its store does not answer."""


def address_of(pod: Pod) -> str:
    if not pod.status.pod_ip:
        raise MidplanError(f"pod {pod.key} has no IP yet")
    return pod.status.pod_ip


def container_id(pod: Pod) -> str:
    """Of its first container, without the runtime's name."""
    statuses = pod.status.container_statuses
    # An empty ID would match every process on the node.
    if not statuses or not (found := statuses[0].container_id.partition("://")[2]):
        raise MidplanError(f"pod {pod.key} has not started a container")
    return found
