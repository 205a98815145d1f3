"""Dialling a runner pod, and calling it. Each call ends in a reply, Refused or WorkerLost."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import grpc
from grpc_status import rpc_status

from midplan.controller.terraform.pod import PORT, RunnerOptions, server_name
from midplan.controller.terraform.pod_state import why_exited, why_gone, why_gone_or_deleting
from midplan.controller.terraform.sources import Source
from midplan.controller.terraform.trust import Trust
from midplan.kube import Pod
from midplan.link import Endpoint, Link, WorkerLost, dial
from midplan.link.calls import Pending
from midplan.proto.v1 import runner_pb2 as pb
from midplan.proto.v1.runner_pb2_grpc import RunnerStub
from midplan.runtime import Informer, doing

T = TypeVar("T")


@dataclass
class Refused(Exception):
    """The runner is alive, and says that the call failed."""

    failure: pb.Failure


class Dialer:
    def __init__(self, pods: Informer[Pod], trust: Trust, options: RunnerOptions) -> None:
        self.connected: set[Runner] = set()
        self._pods = pods
        self._trust = trust
        self._options = options

    @asynccontextmanager
    async def connect(self, pod: Pod, *, new: bool) -> AsyncIterator["Runner"]:
        """The dial: by pod IP, under the Policy, trusting only this pod's certificate."""
        keys, policy = await self._trust.keys(), self._options.policy
        own, ca = keys.controller, keys.authority.certificate
        endpoint = Endpoint(pod.status.pod_ip, PORT, server_name(pod), ca, own.certificate, own.key)
        async with dial(endpoint, policy) as link:
            runner = Runner(pod, link, self._pods)
            # One that has served before is still listening, or it is dead. One whose pod is on its
            # way out fails the health check, yet may still owe us the answer to an Apply.
            if not why_gone_or_deleting(pod):
                await runner.ready(self._options.start_timeout if new else policy.connect_timeout)
            self.connected.add(runner)
            try:
                yield runner
            finally:
                self.connected.remove(runner)


class Runner:
    def __init__(self, pod: Pod, link: Link, pods: Informer[Pod]) -> None:
        self.pod = pod
        self.identity = pb.Identity()
        self.identity_read_at = 0.0
        self._link = link
        self._pods = pods
        self._stub = RunnerStub(link.channel)
        self._disconnected_since: float | None = None

    async def ready(self, timeout: float) -> None:
        with doing("Health", self._link.state):
            await self._link.ready(timeout, partial(self._watch, why_gone_or_deleting))

    async def upload(self, source: Source, lease_duration: float) -> None:
        namespace, name = self.pod.key
        lease = pb.LeaseTerms(
            namespace=namespace, pod_name=name, pod_uid=self.pod.uid, seconds=lease_duration
        )
        broken: list[Exception] = []
        async with source.open() as (files, chunks):

            async def parts() -> AsyncIterator[pb.UploadRequest]:
                yield pb.UploadRequest(manifest=pb.Manifest(files=files, lease=lease))
                try:
                    async for chunk in chunks:
                        yield pb.UploadRequest(chunk=chunk)
                except Exception as error:  # gRPC would swallow it, and we would blame the runner
                    broken.append(error)

            try:
                reply = await self._call("Upload", lambda t: self._stub.Upload(parts(), timeout=t))
            except Refused as refused:
                raise broken[0] if broken else refused from None
        self._heard(reply.identity)

    async def init(self, request: pb.InitRequest) -> None:
        reply = await self._call("Init", lambda t: self._stub.Init(request, timeout=t))
        self._heard(reply.identity)

    async def plan(self, request: pb.PlanRequest) -> pb.PlanReply:
        reply: pb.PlanReply = await self._call(
            "Plan", lambda t: self._stub.Plan(request, timeout=t)
        )
        self._heard(reply.identity)
        return reply

    async def apply(self, request: pb.ApplyRequest, timeout: float | None) -> pb.ApplyReply:
        # A pod that is being deleted still owes us its answer: whether state was saved.
        return await self._call(
            "Apply", lambda t: self._stub.Apply(request, timeout=t), why_exited, timeout
        )

    async def force_unlock(self, lock_id: str) -> None:
        request = pb.ForceUnlockRequest(lock_id=lock_id)
        reply = await self._call(
            "ForceUnlock", lambda t: self._stub.ForceUnlock(request, timeout=t)
        )
        self._heard(reply.identity)

    def disconnected_for(self) -> float:
        """Seconds since a scrape first found the channel or the pod dead. This, and not a call's
        age, tells a wedge from a slow Plan."""
        now = time.monotonic()
        if self._link.state() == "READY" and not why_gone(self._pods.get(self.pod.key)):
            self._disconnected_since = None
        elif self._disconnected_since is None:
            self._disconnected_since = now
        return now - (self._disconnected_since or now)

    async def _call(
        self,
        method: str,
        start: Callable[[float | None], Pending[T]],
        why: Callable[[Pod | None], str] = why_gone_or_deleting,
        timeout: float | None = None,
    ) -> T:
        with doing(method, self._link.state):
            try:
                gone = partial(self._watch, why) if self._link.policy.pod_watch else None
                return await self._link.call(method, start, gone=gone, timeout=timeout)
            except grpc.aio.AioRpcError as error:
                if failure := _failure_in(error):
                    raise Refused(failure) from None
                # Not the runner's own verdict, so what became of tofu is unknown.
                raise WorkerLost(method, error.code().name, error.details() or "") from None

    async def _watch(self, why: Callable[[Pod | None], str]) -> str:
        return why(await self._pods.until(self.pod.key, why))

    def _heard(self, identity: pb.Identity) -> None:
        self.identity, self.identity_read_at = identity, time.time()


def _failure_in(error: grpc.aio.AioRpcError) -> pb.Failure | None:
    status = rpc_status.from_call(error)  # type: ignore[arg-type]
    failure = pb.Failure()
    return failure if status and any(part.Unpack(failure) for part in status.details) else None
