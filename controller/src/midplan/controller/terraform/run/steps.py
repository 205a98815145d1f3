"""One run on one runner: Upload, Init, Plan, approval and Apply.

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
from ..resource.status import Call, CallRecord
from ..resource.transitions import Failed, NotReady, Stalled
from ..resource.writer import StatusWriter
from . import locks
from .apply import apply_until_done
from .connection import Connection, RunnerError
from .pods import RunnerPods
from .publish import Publisher
from .requests import plan_request, require_features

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

    async def init(self) -> None:
        await self._upload()
        require_features(self.writer.tf.spec, self._identity)
        await self._record_and_call("Init", "Initializing", self.runner.stub.Init, self.inputs.init)

    async def plan(self) -> str | None:
        """Returns the ID of a plan that is to be applied. Otherwise it stages the run's result."""
        writer, spec, goal = self.writer, self.writer.tf.spec, self.inputs.goal
        request = plan_request(spec, writer.status, goal, self.run_id, self._auto_approved)
        deadline = self.pods.options.policy.deadline_for("Plan")
        rpc = partial(
            self.runner.stub.Plan, timeout=deadline and deadline + request.lock_timeout_seconds
        )
        checks_drift = writer.status.converged_inputs == goal.inputs
        step = "Checking for drift" if checks_drift else "Planning"
        plan = await self._record_and_call("Plan", step, rpc, request)
        drift = checks_drift and plan.has_changes
        writer.status = writer.next.planned(goal, plan.summary, plan.has_changes, drift)
        if drift:
            writer.warn("DriftDetected", plan.summary)
        if plan.has_changes:
            return await self._approve(plan)
        if (lost := writer.status.lost_state) and lost.inputs == goal.inputs:
            writer.status = writer.next.state_restored()
        await self.inputs.references.save_copies(writer, applied=True)
        outputs = await self.publisher.write_outputs(writer, plan.outputs)
        reason = "NoDrift" if checks_drift else "TerraformPlannedNoChanges"
        message = f"No changes at {goal.revision}"
        writer.status = writer.next.converged(goal, reason, message, outputs)
        return None

    async def apply(self, plan_id: str) -> None:
        writer = self.writer
        # spec.timeout must not cancel an Apply. Its pod is deleted instead, and it then answers.
        self.timeout.reschedule(None)
        limit = self.pods.options.policy.deadline_for("Apply")
        deadlines = [writer.run_deadline, limit and writer.clock() + limit]
        deadline = min(filter(None, deadlines), default=None)
        record = self._record("Apply", plan_id=plan_id, goal=self.inputs.goal, deadline=deadline)
        await writer.write(writer.next.applying(record), same_spec=True)
        await self.inputs.references.save_copies(writer, applied=True)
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

    async def _upload(self) -> None:
        pod, seconds = self.runner.pod, self.pods.options.lease_duration
        namespace, name = pod.key
        lease = pb.LeaseTerms(namespace=namespace, pod_name=name, pod_uid=pod.uid, seconds=seconds)
        source_errors: list[Exception] = []
        async with self.inputs.source.open() as (files, chunks):

            async def requests() -> AsyncIterator[pb.UploadRequest]:
                yield pb.UploadRequest(manifest=pb.Manifest(files=files, lease=lease))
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

    @property
    def _auto_approved(self) -> bool:
        tf = self.writer.tf
        if tf.spec.plan_only or self.writer.status.lost_state:
            return False
        return tf.spec.approve_plan == "auto" or tf.spec.force or tf.deleting

    async def _approve(self, plan: pb.PlanReply) -> str | None:
        """The saved plan never leaves its pod. After a manual approval a fresh runner plans again,
        and gets the approved ID only if it would make the same changes to the same state."""
        writer, spec, goal = self.writer, self.writer.tf.spec, self.inputs.goal
        facts = writer.tf.uid, plan.changes_digest, goal.inputs, writer.status.applies
        plan_id = f"plan-{self.inputs.keys.digest(*facts)[:16]}"
        summary = f"{plan.summary}."
        if plan.readable and spec.store_readable_plan != "none":
            name = await self.publisher.write_plan(writer, plan_id, plan.readable)
            summary += f" The plan is in the ConfigMap {name}."
        if self._auto_approved or (spec.approve_plan == plan_id and not spec.plan_only):
            return plan_id
        if spec.plan_only and not writer.status.lost_state:
            message = f"Planned: {summary} It is not applied, since planOnly is set."
            writer.status = writer.next.awaiting_approval(goal, plan_id, message)
        elif lost := writer.status.lost_state:
            message = (
                f"{lost.message} The next plan may make its resources a second time: "
                f"{summary} Restore the state or import them, and then ask for a reconcile. Or, to "
                f'apply this plan as it is, set approvePlan: "{plan_id}".'
            )
            writer.status = writer.next.awaiting_approval_after_loss(goal, plan_id, message)
        elif spec.approve_plan == "disable":
            message = f"Drift: {summary} It is left alone, since approvePlan is disable."
            writer.status = writer.next.drift_reported(goal, message)
        else:
            message = f'Waiting for approval: {summary} Set approvePlan: "{plan_id}" to apply it.'
            if spec.approve_plan:
                message += (
                    f" {spec.approve_plan[:64]!r} is not this plan's ID, nor auto or disable."
                )
            writer.status = writer.next.awaiting_approval(goal, plan_id, message)
            writer.event("TerraformPlannedWithChanges", message)
        return None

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
