"""How status changes, as pure functions of the object, what happened, and the time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from midplan.controller.terraform.api import (
    CallRecord,
    Goal,
    LostState,
    PlanStatus,
    Rest,
    Status,
    Terraform,
)
from midplan.controller.terraform.setbacks import Failed, Setback, Stalled, Waiting
from midplan.runtime.conditions import Conditions

MAX_RECORDS = 16
PROMPT_RETRIES = 2
"""Losses in a row that are retried at once. Each retry costs a pod, so later ones wait."""

Edit = Callable[[Conditions], Conditions]


@dataclass(frozen=True)
class Transitions:
    """The statuses that can follow `status`. `tf` is the object as this reconcile first read it."""

    tf: Terraform
    status: Status
    now: float
    jitter: float = 1.0

    def progressing(self, message: str, **changes: Any) -> Status:
        """A retry leaves the last failure in Ready, or a failing object would seldom show it."""
        ready = self.status.condition("Ready")
        current = ready and ready.observed_generation == self.tf.metadata.generation
        if ready and ready.status == "False" and current and self.status.reconciliation_failures:
            reason = "ProgressingWithRetry"
            return self._with(
                lambda c: c.without("Stalled").set("Reconciling", "True", reason, message),
                **changes,
            )
        return self._with(lambda c: c.progressing(message), **changes)

    def starting(self, goal: Goal) -> Status:
        return self.progressing(
            "Starting a runner", last_attempted_revision=goal.revision, kept_runner=None, rest=None
        )

    def calling(self, record: CallRecord, message: str, **changes: Any) -> Status:
        # Only a runner that keeps dying before any Plan can pile records up. The first to die may
        # hold the lock, and so may the latest, so the ones in between are dropped.
        calls = [*self.status.calls, record]
        del calls[MAX_RECORDS // 2 : -MAX_RECORDS // 2]
        return self.progressing(message, calls=tuple(calls), **changes)

    def planned(self, goal: Goal, summary: str, *, changes: bool, drift: bool) -> Status:
        """The Plan took the lock, so no earlier call holds it."""
        reason = "TerraformPlannedWithChanges" if changes else "TerraformPlannedNoChanges"
        return self._with(
            lambda c: c.without("StateLocked").set(
                "Plan", "True" if changes else "False", reason, summary if changes else "No changes"
            ),
            calls=(),
            last_planned_revision=goal.revision,
            last_plan_at=self.now,
            plan_digest=None,
            last_drift_detected_at=self.now if drift else self.status.last_drift_detected_at,
            plan=PlanStatus(
                last_applied=self.status.plan.last_applied,
                is_destroy_plan=goal.destroy or None,
                is_drift_detection_plan=drift or None,
            ),
        )

    def awaiting_approval(self, goal: Goal, plan_id: str, message: str) -> Status:
        reason = "TerraformPlannedWithChanges"
        return self._rested(
            lambda c: c.progressing(message).set("Ready", "Unknown", reason, message),
            goal,
            plan=self.status.plan.model_copy(update={"pending": plan_id}),
        )

    def state_lost(self, record: CallRecord, message: str) -> Status:
        lost = LostState(message=message, inputs=record.goal.inputs if record.goal else "")
        return self.noted("Apply", False, "StateLost", message).replace(lost_state=lost)

    def state_restored(self) -> Status:
        return self._with(lambda c: c.without("Apply"), lost_state=None)

    def awaiting_approval_after_loss(self, goal: Goal, plan_id: str, message: str) -> Status:
        return self._rested(
            lambda c: c.stalled("StateLost", message),
            goal,
            observed_generation=self.tf.metadata.generation,
            plan=self.status.plan.model_copy(update={"pending": plan_id}),
        )

    def drift_reported(self, goal: Goal, message: str) -> Status:
        return self._rested(lambda c: c.retrying("DriftDetected", message), goal)

    def applied(self, record: CallRecord, summary: str) -> Status:
        return self._with(
            lambda c: c.set("Apply", "True", "TerraformAppliedSucceed", summary),
            calls=tuple(call for call in self.status.calls if call != record),
            plan=self.status.plan.model_copy(update={"last_applied": record.plan_id}),
        )

    def converged(self, goal: Goal, reason: str, message: str, outputs: Sequence[str]) -> Status:
        """The world matches `goal`, which a re-attached Apply may find is no longer the spec's."""
        facts: dict[str, Any] = {
            "converged_inputs": goal.inputs,
            "last_applied_revision": goal.revision,
            "available_outputs": tuple(outputs),
        }
        if goal.generation != self.tf.metadata.generation or self.tf.deleting:
            return self.progressing(message, run_started_at=None, **facts)
        status = self._rested(
            lambda c: c.ready(reason, message), goal, observed_generation=goal.generation, **facts
        )
        if self.tf.spec.disable_drift_detection:
            return status.replace(rest=Rest(request=goal.request, report=status.report))
        return status

    def runner_lost(self, message: str, goal: Goal | None) -> Status:
        failures = self.status.reconciliation_failures + 1
        rest = None
        if goal and failures > PROMPT_RETRIES:
            pause = min(2 ** min(failures - PROMPT_RETRIES - 1, 20), self.tf.spec.retry_seconds)
            rest = Rest(request=goal.request, until=self.now + pause)
        return self._concluded(
            lambda c: c.retrying("RunnerLost", message),
            reconciliation_failures=failures,
            rest=rest,
            kept_runner=None,
        )

    def set_back(self, setback: Setback, goal: Goal | None) -> Status:
        reason, message = setback.reason, setback.message
        if self.tf.deleting and self.tf.spec.destroy_resources_on_deletion:
            message += " To delete without a destroy, set spec.destroyResourcesOnDeletion to false."
        changes: dict[str, Any] = {"rest": None, "run_started_at": None}
        if isinstance(setback, Stalled):
            changes["observed_generation"] = self.tf.metadata.generation
            return self._concluded(lambda c: c.stalled(reason, message), **changes)
        if isinstance(setback, Failed):
            changes["reconciliation_failures"] = self.status.reconciliation_failures + 1
            if goal:
                until = self.now + self.tf.spec.retry_seconds
                changes["rest"] = Rest(request=goal.request, until=until)
        elif isinstance(setback, Waiting) and setback.in_run:
            del changes["run_started_at"]
        return self._concluded(lambda c: c.retrying(reason, message), **changes)

    def noted(self, kind: str, true: bool, reason: str, message: str) -> Status:
        """Sets the Plan, Apply or StateLocked condition."""
        return self._with(lambda c: c.set(kind, "True" if true else "False", reason, message))

    def _rested(self, edit: Edit, goal: Goal, **changes: Any) -> Status:
        until = self.now + self.tf.spec.interval_seconds * self.jitter
        return self._concluded(
            edit,
            rest=Rest(request=goal.request, until=until),
            run_started_at=None,
            reconciliation_failures=0,
            **changes,
        )

    def _concluded(self, edit: Edit, **changes: Any) -> Status:
        # An Apply outlives its caller. Any other call that is still open ends with this reconcile.
        calls = tuple(c if c.call == "Apply" else c.ended(self.now) for c in self.status.calls)
        token = self.tf.requested_at or self.status.last_handled_reconcile_at
        status = self._with(edit, calls=calls, last_handled_reconcile_at=token, **changes)
        rest = status.rest and status.rest.model_copy(update={"report": status.report})
        return status.replace(rest=rest)

    def _with(self, edit: Edit, **changes: Any) -> Status:
        before = Conditions(self.status.conditions, self.tf.metadata.generation, self.now)
        return self.status.replace(conditions=edit(before).items, **changes)
