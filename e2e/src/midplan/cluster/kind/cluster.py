"""The `Cluster` interface over a kind cluster. Faults go through the nodes' containers."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from signal import Signals
from urllib.parse import parse_qsl, urlsplit

from midplan.base.errors import MidplanError
from midplan.cluster.fetch import TIMEOUT, read_body
from midplan.cluster.interface import (
    Cluster,
    Image,
    ProcessState,
    SpareNode,
    Unsupported,
    address_of,
    container_id,
)
from midplan.cluster.kind import NAME
from midplan.cluster.kind.images import build, in_docker, load
from midplan.cluster.kind.locks import named_lock
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.kind.preflight import Route
from midplan.cluster.kind.spare import SPARE_NAME, lend_spare
from midplan.cluster.tools import ToolFailed, Tools
from midplan.kube import ApiError, Client, Key, Pod, Resource, Selection
from midplan.kube.resources import PODS
from midplan.kube.transport import Request

_SERVICES = Resource("v1", "Service", "services")


class KindCluster(Cluster):
    """`kind_cluster` makes one."""

    name = "kind"
    stand_ins = (
        "The control plane, the kubelets and the container runtime are real; "
        "a Docker container stands in for each node's machine."
    )

    def __init__(
        self,
        tools: Tools,
        nodes: Sequence[NodeContainer],
        route: Route,
        kube: Client,
        *,
        created: bool,
        exclusive: bool = False,
    ) -> None:
        self.kube, self.kubeconfig, self.host_address = kube, tools.kubeconfig, route.listen
        self.nodes = {node.name: node for node in nodes}
        self.created = created
        """Whether this run created the cluster, rather than reusing one."""
        self._tools, self._route, self.exclusive = tools, route, exclusive

    @property
    def advertised_address(self) -> str:
        return self._route.advertise

    def tools(self) -> Tools:
        return self._tools

    async def provide(self, images: Sequence[Image]) -> None:
        """Builds the images that have a Dockerfile, and loads all those that Docker then has."""
        nodes = list(self.nodes.values())
        if not any(image.on_spare_node for image in images):
            nodes = [node for node in nodes if node.name != SPARE_NAME]
        # Experiments in all processes take turns, so only the first builds and loads an image.
        async with named_lock(f"{NAME}-images"):
            for image in images:
                if image.build:
                    await build(self._tools, image.name, *image.build)
            names = [image.name for image in images if await in_docker(self._tools, image.name)]
            if names:
                await load(self._tools, nodes, names)

    async def kubelet_logs(self, since: float) -> dict[str, str]:
        logs = {}
        for name, node in self.nodes.items():
            units = "--unit=kubelet", "--unit=containerd"
            try:
                logs[name] = await node.run("journalctl", *units, f"--since=@{int(since)}")
            except ToolFailed as error:  # Another experiment may have paused the node.
                logs[name] = str(error)
        return logs

    async def api_certificate(self) -> bytes:
        control_plane = next(iter(self.nodes.values()))
        files = (f"/etc/kubernetes/pki/apiserver.{suffix}" for suffix in ("crt", "key"))
        return (await control_plane.run("cat", *files)).encode()

    @asynccontextmanager
    async def route_api(self, port: int) -> AsyncIterator[None]:
        service = await self.kube.get(_SERVICES, Key("default", "kubernetes"))
        source = service["spec"]["clusterIP"], service["spec"]["ports"][0]["port"]
        async with named_lock(f"{NAME}-routing"), AsyncExitStack() as rules:
            # The spare node runs no operator, and another experiment may have stopped it.
            for node in (node for node in self.nodes.values() if node.name != SPARE_NAME):
                await rules.enter_async_context(
                    node.redirecting(source, (self.advertised_address, port))
                )
            yield

    async def fetch(self, pod: Pod, port: int, path: str) -> str:
        """Uses the API server's pod proxy directly. `Client` would retry a dead pod's 503."""
        url = urlsplit(path)
        proxy = f"{PODS.path(*pod.key)}:{port}/proxy/{url.path.removeprefix('/')}"
        limit = TIMEOUT * self._tools.scale
        try:
            async with (
                asyncio.timeout(limit),
                self.kube.transport.open(
                    Request("GET", proxy, dict(parse_qsl(url.query)), accept="*/*"), limit
                ) as response,
            ):
                return await read_body(response)
        except (ApiError, TimeoutError) as error:
            cause = str(error) or f"no answer in {limit:g} s"
            raise MidplanError(f"GET {path} from pod {pod.key} failed: {cause}") from error

    async def signal(self, pod: Pod, sig: Signals, *, everything: bool = False) -> None:
        containers = [container_id(pod)]
        if everything:
            statuses = (*pod.status.container_statuses, *pod.status.init_container_statuses)
            containers = [i for each in statuses if (i := each.container_id.partition("://")[2])]
        # grep takes each line as a pattern.
        if not await self._node(pod).signal("\n".join(containers), sig, everything=everything):
            raise MidplanError(f"cannot send {sig.name} to pod {pod.key}: its process is gone")

    async def process_state(self, pod: Pod) -> ProcessState:
        return await self._node(pod).process_state(container_id(pod))

    def partition(self, pod: Pod, peer: Pod) -> AbstractAsyncContextManager[None]:
        # kind routes between pods and does not bridge, so one pod's node sees all their packets.
        return self._node(pod).dropping(address_of(pod), address_of(peer))

    def spare_node(self) -> AbstractAsyncContextManager[SpareNode]:
        return lend_spare(self.nodes, self.kube)

    @asynccontextmanager
    async def frozen_etcd(self) -> AsyncIterator[None]:
        members = (await self.kube.list(PODS, Selection("kube-system", "component=etcd"))).items
        if len(members) != 1:
            raise Unsupported(f"only a lone etcd can be frozen, and there are {len(members)}")
        etcd = Pod.model_validate(members[0])
        try:
            await self.signal(etcd, Signals.SIGSTOP)
            yield
        finally:
            await self.signal(etcd, Signals.SIGCONT)

    def _node(self, pod: Pod) -> NodeContainer:
        if pod.spec.node_name not in self.nodes:
            raise MidplanError(f"pod {pod.key} is not on any of kind's nodes")
        return self.nodes[pod.spec.node_name]
