"""One run on one runner: Upload, Init, Plan and Apply.

The runner's stub comes from `Link.stub`, so a call raises WorkerLost if the runner dies. Nothing
here catches that: `reconcile` does.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from midplan.kube import Client
from midplan.link import WorkerLost
from midplan.proto.v1 import runner_pb2 as pb

from ..prerequisites.backend import KubernetesBackend, Lock
from ..prerequisites.inputs import Inputs
from ..prerequisites.sources import Source
from ..resource.status import Basis, Call, CallRecord
from ..resource.transitions import Failed, NotReady, Stalled
from ..resource.writer import StatusWriter
from . import locks
from .apply import apply_until_done
from .connection import Connection, RunnerError
from .pods import RunnerPods
from .publish import Publisher
from .requests import plan_request, require_protocol

Request = TypeVar("Request")
Reply = TypeVar("Reply", pb.InitReply, pb.PlanReply)


@dataclass
class Run:
    kube: Client
    pods: RunnerPods
    publisher: Publisher
    writer: StatusWriter
    inputs: Inputs
    runner: Connection
    timeout: asyncio.Timeout
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    _identity: pb.Identity = field(init=False)
    _identity_read_at: float = field(init=False)

    async def init(self) -> Basis:
        inputs = self.inputs
        await self._upload(inputs.source)
        require_protocol(self._identity)
        reply = await self._record_and_call(
            "Init", "Initializing", self.runner.stub.Init, inputs.init
        )
        return inputs.basis.replace(module=inputs.keys.digest(reply.module_digest)[:32])

    async def plan(self, *, describe: bool) -> pb.PlanReply:
        """`describe` asks for what an approval needs, which takes longer."""
        writer, spec, goal = self.writer, self.writer.tf.spec, self.inputs.goal
        request = plan_request(spec, writer.status, self.inputs, self.run_id, describe)
        deadline = self.pods.options.policy.deadline_for("Plan")
        rpc = partial(
            self.runner.stub.Plan, timeout=deadline and deadline + request.lock_timeout_seconds
        )
        step = "Checking for drift" if self.checks_drift else "Planning"
        plan = await self._record_and_call("Plan", step, rpc, request)
        drift = self.checks_drift and plan.has_changes
        writer.status = writer.next.planned(goal, plan.summary, plan.has_changes, drift)
        return plan

    async def has_same_module(self, source: Source) -> bool:
        """Whether another revision differs only in files that the module does not use."""
        if source.digest == self.inputs.source.digest:
            return True
        return (await self._upload(source, compare_only=True)).same_module

    @property
    def checks_drift(self) -> bool:
        return self.writer.status.converged_inputs == self.inputs.goal.inputs

    async def apply(self, plan_id: str) -> None:
        writer = self.writer
        # spec.timeout must not cancel an Apply. Its pod is deleted instead, and it then answers.
        self.timeout.reschedule(None)
        limit = self.pods.options.policy.deadline_for("Apply")
        deadlines = [writer.run_deadline, limit and writer.clock() + limit]
        deadline = min(filter(None, deadlines), default=None)
        record = self._record("Apply", plan_id=plan_id, goal=self.inputs.goal, deadline=deadline)
        await writer.write(writer.next.applying(record), same_spec=True)
        await apply_until_done(self.pods, self.publisher, writer, self.runner, record)

    async def _record_and_call(
        self, call: Call, step: str, rpc: Callable[[Request], Awaitable[Reply]], request: Request
    ) -> Reply:
        """Records the call in status first, so that its lock can be recognised if the runner dies.
        If a lock that may be released is in the way, the call is made a second time."""
        writer, unlocked = self.writer, False
        while True:
            record = self._record(call)
            await writer.write(writer.next.calling(record, step))
            try:
                with self.runner.calling(call):
                    reply = await rpc(request)  # A dying pod makes this raise WorkerLost.
            except RunnerError as error:
                failure = error.failure
            else:
                self._remember_identity(reply.identity)
                writer.replace_record(record, None)
                return reply
            ended = record.ended(writer.clock(), stopped=True)
            writer.replace_record(record, ended if failure.may_hold_lock else None)
            if failure.kind == pb.Failure.LEASE_LAPSED:
                raise WorkerLost(call, "ABORTED", failure.message)
            if failure.kind != pb.Failure.LOCK_HELD or unlocked:
                reason = f"TFExec{call}Failed"
                if call == "Plan":
                    writer.status = writer.next.condition("Plan", "False", reason, failure.message)
                raise _not_ready(reason, call, failure)
            held = failure.lock
            await self._unlock(Lock(held.id, held.owner, held.operation, held.created), call)
            unlocked = True

    async def _upload(self, source: Source, *, compare_only: bool = False) -> pb.UploadReply:
        pod, seconds = self.runner.pod, self.pods.options.lease_duration
        namespace, name = pod.key
        lease = pb.LeaseTerms(namespace=namespace, pod_name=name, pod_uid=pod.uid, seconds=seconds)
        source_errors: list[Exception] = []
        async with source.open() as (files, chunks):

            async def requests() -> AsyncIterator[pb.UploadRequest]:
                manifest = pb.Manifest(files=files, lease=lease, compare_only=compare_only)
                yield pb.UploadRequest(manifest=manifest)
                try:
                    async for chunk in chunks:
                        yield pb.UploadRequest(chunk=chunk)
                except Exception as error:  # gRPC would swallow it, and the runner would be blamed.
                    source_errors.append(error)

            try:
                with self.runner.calling("Upload"):
                    reply = await self.runner.stub.Upload(requests())
            except RunnerError as error:
                if source_errors:
                    raise source_errors[0] from None
                raise _not_ready("ArtifactFailed", "Upload", error.failure) from None
        self._remember_identity(reply.identity)
        return reply

    async def _unlock(self, lock: Lock, during: Call) -> None:
        """Releases the lock by the ID that was judged, or raises the reason why it must stay."""
        writer, asked = self.writer, locks.is_force_unlocked(self.writer.tf, lock)
        if not asked and not locks.may_release(lock, writer.status.calls):
            message = (
                f"The state is locked: {lock}. If you are sure that its holder has stopped, set "
                f'spec.tfstate.forceUnlock: "yes" and spec.tfstate.lockIdentifier: "{lock.id}".'
            )
            writer.status = writer.next.condition("StateLocked", "True", "LockHeld", message)
            raise Failed("StateLocked", message)
        # Until there is a state, `tofu force-unlock` itself needs the lock, to write an empty one.
        if during == "Init" and (backend := KubernetesBackend.of(self.kube, writer.tf)):
            if not await backend.unlock(lock.id):
                return
        else:
            try:
                with self.runner.calling("ForceUnlock"):
                    request = pb.ForceUnlockRequest(lock_id=lock.id)
                    self._remember_identity((await self.runner.stub.ForceUnlock(request)).identity)
            except RunnerError as error:
                # The holder may have unlocked by itself. The second call will show whether it has.
                writer.warn("UnlockFailed", error.failure.message)
                return
        why = "the spec asks for it" if asked else "its runner was lost"
        locks.report_released(writer, lock, why)

    def _remember_identity(self, identity: pb.Identity) -> None:
        """Keeps the runner's latest reading of its clock, beside a reading of ours."""
        self._identity, self._identity_read_at = identity, self.writer.clock()

    def _record(self, call: Call, **more: Any) -> CallRecord:
        pod, identity = self.runner.pod, self._identity
        return CallRecord(
            call=call,
            run_id=self.run_id,
            pod=pod.metadata.name,
            pod_uid=pod.uid,
            node=pod.spec.node_name,
            grace_seconds=pod.spec.termination_grace_period_seconds,
            lock_owner=identity.lock_owner,
            recorded_at=self._identity_read_at,
            since=identity.clock,
            lease_seconds=identity.lease_seconds or None,
            why_no_lease=identity.why_no_lease or None,
            **more,
        )


def _not_ready(reason: str, call: str, failure: pb.Failure) -> NotReady:
    if failure.kind == pb.Failure.RUNNER_FAILED:
        reason = "RunnerFailed"
    problem = Stalled if failure.kind == pb.Failure.BAD_INPUT else Failed
    return problem(reason, f"{call} failed: {failure.message}")
