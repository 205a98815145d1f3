"""The `Cluster` interface over a control plane and pods that are all processes on this machine."""

import asyncio
import itertools
import json
import signal
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import psutil

from midplan.base.errors import MidplanError
from midplan.cluster.agent.node import Settings
from midplan.cluster.agent.probes import probe_connector
from midplan.cluster.fetch import get
from midplan.cluster.interface import (
    Cluster,
    Image,
    ProcessState,
    SpareNode,
    Unsupported,
    address_of,
)
from midplan.cluster.local.control_plane import GO_ENVIRONMENT, ControlPlane
from midplan.cluster.local.directory import Layout
from midplan.cluster.local.network import MAX_NODES, Network
from midplan.cluster.local.nodes import LocalNode, pod_path
from midplan.cluster.local.partition import Partitions, Side
from midplan.cluster.local.processes import descendants, find_main, signal_all, state_of
from midplan.cluster.local.supervisor import Supervisor
from midplan.cluster.waiting import await_api_server, poll
from midplan.kube import Client, Key, Pod
from midplan.kube.resources import SERVICE_ACCOUNTS

_NODES = 2


class LocalCluster(Cluster):
    """`local_cluster` makes one."""

    name = "local"
    stand_ins = (
        "etcd, the API server, the controller manager and the scheduler are real; "
        "midplan's node agent stands in for the kubelet, and each container is a plain process."
    )
    spare_nodes = MAX_NODES - _NODES
    exclusive = True
    _etcd: psutil.Process

    def __init__(
        self,
        layout: Layout,
        network: Network,
        plane: ControlPlane,
        supervisor: Supervisor,
        kube: Client,
    ) -> None:
        self.kube = kube
        self.directory, self.kubeconfig = layout.root, layout.kubeconfig
        self.host_address = network.host
        self._layout, self._network, self._plane = layout, network, plane
        self._supervisor = supervisor
        self._images: dict[str, list[str]] = {}
        self._free_subnets = deque(range(_NODES + 1, MAX_NODES + 1))
        self._spare_numbers = itertools.count(1)
        self._partitions, self._routing = Partitions(), asyncio.Lock()
        layout.images.write_text("{}")
        _replace(layout.api_server, plane.url)

    async def start(self) -> None:
        start = partial(self._supervisor.start, environment=GO_ENVIRONMENT)
        plane, log = self._plane, self._layout.log
        self._etcd = await start("etcd", plane.etcd())
        await start("kube-apiserver", plane.api_server())
        nodes = [self._node(f"node-{n}", n, spare=False) for n in range(1, _NODES + 1)]
        # The agents start now, so that their imports overlap the API server's start.
        for node in nodes:
            await node.boot()
        await await_api_server(self.kube, log("kube-apiserver"))
        await start("kube-controller-manager", plane.controller_manager())
        await start("kube-scheduler", plane.scheduler())
        await poll(
            lambda: self.kube.find(SERVICE_ACCOUNTS, Key("default", "default")),
            "the controller manager did not start",
            log("kube-controller-manager"),
        )
        for node in nodes:
            await node.await_ready()

    def add_image(self, image: str, command: Sequence[str]) -> None:
        """Makes every node run `command` in place of the image's ENTRYPOINT, from now on."""
        self._images[image] = list(command)
        _replace(self._layout.images, json.dumps(self._images))

    async def provide(self, images: Sequence[Image]) -> None:
        for image in images:
            if image.command is not None:
                self.add_image(image.name, image.command)

    def detach(self) -> None:
        """Lets the cluster outlive its context, and run until `stop_cluster`."""
        self._supervisor.detach()

    async def kubelet_logs(self, since: float) -> dict[str, str]:
        files = [*self._layout.logs.glob("node-*.log"), *self._layout.logs.glob("spare-*.log")]
        return {file.stem: file.read_text(errors="replace") for file in files}

    async def api_certificate(self) -> bytes:
        identity = self._plane.serving_identity("api-proxy", self.host_address)
        return identity.certificate.read_bytes() + identity.key.read_bytes()

    @asynccontextmanager
    async def route_api(self, port: int) -> AsyncIterator[None]:
        """One block routes at a time. The wait needs no deadline, since its trials have theirs."""
        async with self._routing:
            _replace(self._layout.api_server, f"https://{self.host_address}:{port}")
            try:
                yield
            finally:
                _replace(self._layout.api_server, self._plane.url)

    async def fetch(self, pod: Pod, port: int, path: str) -> str:
        return await self.fetch_with_token(pod, port, path, "")

    async def fetch_with_token(self, pod: Pod, port: int, path: str, token: str) -> str:
        return await get(f"{address_of(pod)}:{port}", path, token, probe_connector())

    async def signal(self, pod: Pod, sig: signal.Signals, *, everything: bool = False) -> None:
        if (found := find_main(_container_id(pod), pod.uid)) is None:
            raise MidplanError(f"cannot send {sig.name} to pod {pod.key}: its process is gone")
        await signal_all(_side(pod).processes if everything else lambda: [found[0]], sig)

    async def process_state(self, pod: Pod) -> ProcessState:
        found = find_main(_container_id(pod), pod.uid)
        return state_of(found[0]) if found else "gone"

    @asynccontextmanager
    async def partition(self, pod: Pod, peer: Pod) -> AsyncIterator[None]:
        with self._partitions.between(_side(pod), _side(peer)):
            yield

    @asynccontextmanager
    async def spare_node(self) -> AsyncIterator[SpareNode]:
        if not self._free_subnets:
            raise Unsupported(f"the local cluster has room for {MAX_NODES} nodes")
        subnet = self._free_subnets.popleft()
        node = self._node(f"spare-{next(self._spare_numbers)}", subnet, spare=True)
        await node.boot()
        try:
            await node.await_ready()
            yield node
        finally:
            await node.remove()
            self._free_subnets.append(subnet)

    @asynccontextmanager
    async def frozen_etcd(self) -> AsyncIterator[None]:
        try:
            await signal_all(lambda: [self._etcd], signal.SIGSTOP)
            yield
        finally:
            await signal_all(lambda: [self._etcd], signal.SIGCONT)

    def _node(self, name: str, subnet: int, *, spare: bool) -> LocalNode:
        layout, address = self._layout, self._network.node(subnet)
        identity = self._plane.serving_identity(name, address)
        settings = Settings(
            name=name,
            address=address,
            spare=spare,
            api_server=layout.api_server,
            kubeconfig=self._plane.kubeconfig,
            ca=self._plane.ca,
            certificate=identity.certificate,
            key=identity.key,
            images=layout.images,
            state=layout.state,
            logs=layout.logs / "pods",
            path=pod_path(layout),
        )
        return LocalNode(settings, self._supervisor, self.kube, layout.log(name))


def _replace(path: Path, text: str) -> None:
    """The file is renamed into place, so that an agent never reads half of it."""
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


def _container_id(pod: Pod) -> str:
    statuses = pod.status.container_statuses
    if not statuses or not statuses[0].container_id:
        raise MidplanError(f"pod {pod.key} has not started a container")
    return statuses[0].container_id


def _side(pod: Pod) -> Side:
    found = [find_main(each.container_id, pod.uid) for each in pod.status.container_statuses]
    shims = [pair[1] for pair in found if pair]
    if not shims:
        raise MidplanError(f"cannot partition pod {pod.key}: it has no running container")
    return Side(address_of(pod), lambda: [each for shim in shims for each in descendants(shim)])
