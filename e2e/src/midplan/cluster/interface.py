"""What the testbed asks of a cluster, whichever back end provides it."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Literal

from midplan.base.errors import MidplanError
from midplan.cluster.manifests import apply_manifests
from midplan.kube import Client, Json, Pod
from midplan.kube.resources import PODS

SPARE = "midplan.dev/spare"
ProcessState = Literal["running", "stopped", "gone"]


class Unsupported(MidplanError):
    """This cluster cannot inject that fault. The message says why."""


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
