"""One run on one runner: Upload, Init, Plan, approval and Apply."""

import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from midplan.controller.terraform.api import Call, CallRecord
from midplan.controller.terraform.apply import see_through
from midplan.controller.terraform.backend import ClusterState
from midplan.controller.terraform.inputs import Inputs
from midplan.controller.terraform.ledger import Ledger
from midplan.controller.terraform.locks import Lock, forced
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.publish import write_outputs, write_plan
from midplan.controller.terraform.runner import Refused, Runner
from midplan.controller.terraform.setbacks import Failed, Setback, Stalled
from midplan.controller.terraform.settle import may_release, released
from midplan.link import WorkerLost
from midplan.proto.v1.runner_pb2 import Failure, PlanReply, PlanRequest

T = TypeVar("T")


class Run:
    def __init__(self, parts: Parts, ledger: Ledger, inputs: Inputs, runner: Runner) -> None:
        self._parts = parts
        self._ledger = ledger
        self._inputs = inputs
        self._runner = runner
        self._tf = ledger.tf
        self._goal = inputs.goal
        self._id = secrets.token_hex(8)
        self._lost = ledger.status.lost_state
        automatic = self._tf.spec.approve_plan == "auto" or self._tf.deleting
        self._automatic = automatic and not self._lost
        self._checks_drift = ledger.status.converged_inputs == inputs.goal.inputs

    async def init(self) -> None:
        runner = self._runner
        try:
            await runner.upload(self._inputs.source, self._parts.runners.options.lease_duration)
        except Refused as refused:
            raise _setback("ArtifactFailed", "Upload", refused.failure) from None
        await self._recorded("Init", "Initializing", lambda: runner.init(self._inputs.init))

    async def plan(self) -> str | None:
        """Returns the ID of a plan that is to be applied. Otherwise it stages the run's result."""
        spec, runner = self._tf.spec, self._runner
        request = PlanRequest(
            run_id=self._id,
            destroy=self._goal.destroy,
            describe=not self._automatic or spec.store_readable_plan == "human",
            want_outputs=spec.write_outputs_to_secret is not None,
        )
        step = "Checking for drift" if self._checks_drift else "Planning"
        reply = await self._recorded("Plan", step, lambda: runner.plan(request))
        drift = self._checks_drift and reply.has_changes
        self._ledger.status = self._ledger.next.planned(
            self._goal, reply.summary, changes=reply.has_changes, drift=drift
        )
        if drift:
            self._parts.event(self._tf, "DriftDetected", reply.summary, warning=True)
        if reply.has_changes:
            return await self._approve(reply)
        if self._lost and self._lost.inputs == self._goal.inputs:
            self._ledger.status = self._ledger.next.state_restored()
        outputs = await write_outputs(self._parts, self._ledger, reply.outputs)
        reason = "NoDrift" if self._checks_drift else "TerraformPlannedNoChanges"
        message = f"No changes at {self._goal.revision}"
        self._ledger.status = self._ledger.next.converged(self._goal, reason, message, outputs)
        return None

    async def apply(self, plan_id: str, run_deadline: float | None) -> None:
        limit = self._parts.runners.options.policy.deadline_for("Apply")
        deadline = min(filter(None, [run_deadline, limit and time.time() + limit]), default=None)
        record = self._record("Apply", plan_id=plan_id, goal=self._goal, deadline=deadline)
        applies = self._ledger.status.applies + 1  # which spends the approval
        applying = self._ledger.next.calling(record, "Applying", applies=applies, lost_state=None)
        await self._ledger.write(applying, if_unedited=True)
        await see_through(self._parts, self._ledger, self._runner, record)

    async def _approve(self, plan: PlanReply) -> str | None:
        """The saved plan never leaves its pod. After a manual approval a fresh runner plans again,
        and gets the approved ID only if it would make the same changes to the same state."""
        ledger, approval = self._ledger, self._tf.spec.approve_plan
        keys = await self._parts.trust.keys()
        facts = self._tf.uid, plan.changes_digest, self._goal.inputs, ledger.status.applies
        plan_id = f"plan-{keys.digest(*facts)[:16]}"
        message = f"{plan.summary}."
        if plan.readable and self._tf.spec.store_readable_plan != "none":
            name = await write_plan(self._parts, ledger, plan_id, plan.readable)
            message += f" The plan is in the ConfigMap {name}."
        if self._automatic or approval == plan_id:
            return plan_id
        if self._lost:
            message = (
                f"{self._lost.message} The next plan may make its resources a second time: "
                f"{message} Restore the state or import them, and then ask for a reconcile. Or, to "
                f'apply this plan as it is, set approvePlan: "{plan_id}".'
            )
            ledger.status = ledger.next.awaiting_approval_after_loss(self._goal, plan_id, message)
            return None
        if approval == "disable":
            message = f"Drift: {message} It is left alone, since approvePlan is disable."
            ledger.status = ledger.next.drift_reported(self._goal, message)
            return None
        message = f'Waiting for approval: {message} Set approvePlan: "{plan_id}" to apply it.'
        if approval:
            message += f" {approval[:64]!r} is not this plan's ID, nor auto or disable."
        ledger.status = ledger.next.awaiting_approval(self._goal, plan_id, message)
        self._parts.event(self._tf, "TerraformPlannedWithChanges", message)
        return None

    async def _recorded(self, call: Call, step: str, make: Callable[[], Awaitable[T]]) -> T:
        """Records a call that can lock, and makes it: twice, if a stale lock is in the way."""
        ledger, unlocked = self._ledger, False
        while True:
            record = self._record(call)
            await ledger.write(ledger.next.calling(record, step))
            try:
                reply = await make()
            except Refused as refused:
                failure = refused.failure
            else:
                ledger.amend(record, None)
                return reply
            ended = record.ended(time.time(), stopped=True)
            ledger.amend(record, ended if failure.may_hold_lock else None)
            if failure.kind == Failure.LEASE_LAPSED:
                raise WorkerLost(call, "ABORTED", failure.message)
            if failure.kind != Failure.LOCK_HELD or unlocked:
                reason = f"TFExec{call}Failed"
                if call == "Plan":
                    ledger.status = ledger.next.noted("Plan", False, reason, failure.message)
                raise _setback(reason, call, failure)
            held = failure.lock
            await self._unlock(Lock(held.id, held.owner, held.operation, held.created), call)
            unlocked = True

    async def _unlock(self, lock: Lock, during: Call) -> None:
        """Releases the lock by the ID that was judged, or raises with why it must stay."""
        ledger, asked = self._ledger, forced(self._tf, lock)
        if not asked and not may_release(self._parts, ledger, lock):
            message = (
                f"The state is locked: {lock}. If you are sure that its holder has stopped, set "
                f'spec.tfstate.forceUnlock: "yes" and spec.tfstate.lockIdentifier: "{lock.id}".'
            )
            ledger.status = ledger.next.noted("StateLocked", True, "LockHeld", message)
            raise Failed("StateLocked", message)
        # With no state yet, `tofu force-unlock` itself needs the lock, to write an empty one.
        if during == "Init" and (state := ClusterState.of(self._parts.kube, self._tf)):
            if not await state.unlock(lock.id):
                return
        else:
            try:
                await self._runner.force_unlock(lock.id)
            except Refused as refused:
                # Its holder may have let go meanwhile. The call is made again, and will tell.
                self._parts.event(self._tf, "UnlockFailed", refused.failure.message, warning=True)
                return
        released(
            self._parts, ledger, lock, "the spec asks for it" if asked else "its runner was lost"
        )

    def _record(self, call: Call, **more: Any) -> CallRecord:
        runner, pod = self._runner, self._runner.pod
        return CallRecord(
            call=call,
            run_id=self._id,
            pod=pod.metadata.name,
            pod_uid=pod.uid,
            node=pod.spec.node_name,
            grace_seconds=pod.spec.termination_grace_period_seconds,
            lock_owner=runner.identity.lock_owner,
            recorded_at=runner.identity_read_at,
            since=runner.identity.clock,
            lease_seconds=runner.identity.lease_seconds or None,
            why_no_lease=runner.identity.why_no_lease or None,
            **more,
        )


def _setback(reason: str, call: str, failure: Failure) -> Setback:
    if failure.kind == Failure.RUNNER_FAILED:
        reason = "RunnerFailed"
    kind = Stalled if failure.kind == Failure.BAD_INPUT else Failed
    return kind(reason, f"{call} failed: {failure.message}")
