"""A gRPC connection to one runner pod. A call on it ends in a reply, RunnerError or WorkerLost."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from grpc_status import rpc_status

from midplan.kube import Pod
from midplan.link import Link, WorkerLost
from midplan.proto.v1.runner_pb2 import Failure
from midplan.proto.v1.runner_pb2_grpc import RunnerStub
from midplan.runtime import Informer, doing

from .pod_status import why_exited, why_gone, why_gone_or_deleting


@dataclass
class RunnerError(Exception):
    """The runner is alive, and reports that the call failed."""

    failure: Failure


class Connection:
    def __init__(self, pod: Pod, link: Link, pods: Informer[Pod]) -> None:
        self.pod = pod
        self._link = link
        self._pods = pods
        self._disconnected_since: float | None = None
        watch = link.policy.pod_watch
        self.stub = link.stub(RunnerStub, gone=self._until(why_gone_or_deleting) if watch else None)
        # An Apply goes on while its pod is being deleted, to hear whether the state was saved.
        self.apply_stub = link.stub(RunnerStub, gone=self._until(why_exited) if watch else None)

    async def wait_until_healthy(self, timeout: float) -> None:
        with self.calling("Health"):
            await self._link.ready(timeout, self._until(why_gone_or_deleting))

    @contextmanager
    def calling(self, method: str) -> Iterator[None]:
        """Shows the call in /debug/workers, and turns a gRPC status into one of our two errors."""
        try:
            with doing(method, self._link.state):
                yield
        except grpc.aio.AioRpcError as error:
            status, failure = rpc_status.from_call(error), Failure()  # type: ignore[arg-type]
            if status and any(detail.Unpack(failure) for detail in status.details):
                raise RunnerError(failure) from None
            # The runner's own code did not send this status, so what tofu did is unknown.
            raise WorkerLost(method, error.code().name, error.details() or "") from None

    def disconnected_for(self) -> float:
        """Returns the seconds since a metrics scrape first found the channel or the pod dead.
        Unlike the age of a call, this tells a wedge from a slow Plan."""
        now = asyncio.get_running_loop().time()
        if self._link.state() == "READY" and not why_gone(self._pods.get(self.pod.key)):
            self._disconnected_since = None
        elif self._disconnected_since is None:
            self._disconnected_since = now
        return now - (self._disconnected_since or now)

    def _until(self, why: Callable[[Pod | None], str]) -> Callable[[], Awaitable[str]]:
        async def gone() -> str:
            return why(await self._pods.until(self.pod.key, why))

        return gone
