"""How status changes, as pure functions of the object, what happened, and the time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from midplan.runtime.conditions import Conditions, Truth

from .status import CallRecord, Goal, LostState, NextRun, Offer, PlanStatus, Status, Terraform

MAX_RECORDS = 16
MAX_OFFERS = 4
PROMPT_RETRIES = 2
"""This many lost runners in a row are retried at once. A retry costs a pod, so later ones wait."""
_OF_INPUTS = ("TFExec", "StateMoved", "ArtifactFailed", "VarsGenerationFailed", "RunnerNotStarted")
"""An edit may cure a problem whose reason starts with one of these."""
_WITH_CHANGES = "TerraformPlannedWithChanges"
_NO_CHANGES = "TerraformPlannedNoChanges"


@dataclass
class NotReady(Exception):
    """Ends a reconcile short of Ready. The message says what a person can do about it."""

    reason: str
    message: str
    requeue_after: float | None = None  # The default is spec.retryInterval.
    in_run: bool = False  # If this is set, the wait counts towards spec.timeout.


class Failed(NotReady):
    """The failure is counted, and the run is tried again after spec.retryInterval."""


class Stalled(NotReady):
    """Only a change can help. With `requeue_after`, it may be one that no watch shows."""


class Waiting(NotReady):
    """Nothing has failed. A watch ends the wait, and a timer does if no event comes."""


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
            retrying = self._conditions.set("Reconciling", "True", "ProgressingWithRetry", message)
            return self._with(retrying.without("Stalled"), **changes)
        return self._with(self._conditions.progressing(message), **changes)

    def starting(self, goal: Goal) -> Status:
        status = self.progressing("Starting a runner", last_attempted_revision=goal.revision)
        return status.replace(kept_runner=None, next_run=None)

    def calling(self, record: CallRecord, message: str) -> Status:
        # Records pile up only if runners keep dying before any Plan ends. The first to die may
        # hold the lock, and so may the latest, so the ones in between are dropped.
        calls = [*self.status.calls, record]
        del calls[MAX_RECORDS // 2 : -MAX_RECORDS // 2]
        return self.progressing(message, calls=tuple(calls))

    def applying(self, record: CallRecord) -> Status:
        status = self.calling(record, "Applying")
        same_secrets = record.goal and record.goal.secrets == status.secrets_digest
        return status.replace(
            applies=status.applies + 1,  # It is part of each plan ID, so this uses up the approval.
            converged_inputs=None,
            secrets_digest=status.secrets_digest if same_secrets else None,
            conditions=tuple(c for c in status.conditions if c.type != "HealthCheck"),
        )

    def planned(self, goal: Goal, summary: str, has_changes: bool, drift: bool) -> Status:
        if has_changes:
            conditions = self._conditions.set("Plan", "True", _WITH_CHANGES, summary)
        else:
            conditions = self._conditions.set("Plan", "False", _NO_CHANGES, "No changes")
        return self._with(
            conditions.without("StateLocked"),
            calls=(),  # After earlier calls a Plan always locks, so none of them holds the lock.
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

    def awaiting_approval(
        self, goal: Goal, offer: Offer, message: str, stalled_by: str = ""
    ) -> Status:
        """`stalled_by` is the reason if the approval is needed because state may be lost."""
        offers = *(each for each in self.status.offers if each.id != offer.id), offer
        changes = {
            "plan": self.status.plan.replace(pending=offer.id),
            "offers": offers[-MAX_OFFERS:],
        }
        if stalled_by:
            stalled = self._conditions.stalled(stalled_by, message)
            return self._run_ended(stalled, goal, observed_generation=goal.generation, **changes)
        waiting = self._conditions.progressing(message)
        waiting = waiting.set("Ready", "Unknown", _WITH_CHANGES, message)
        return self._run_ended(waiting, goal, **changes)

    def state_lost(self, record: CallRecord, reason: str, message: str) -> Status:
        """An earlier loss stands, since no Apply after it was allowed to create anything."""
        inputs = record.goal.inputs if record.goal else ""
        lost = self.status.lost_state or LostState(reason=reason, message=message, inputs=inputs)
        return self.condition("Apply", "False", reason, message).replace(lost_state=lost)

    def state_restored(self) -> Status:
        return self.without_condition("Apply").replace(lost_state=None)

    def drift_reported(self, goal: Goal, message: str) -> Status:
        return self._run_ended(self._conditions.retrying("DriftDetected", message), goal)

    def applied(self, record: CallRecord, summary: str) -> Status:
        return self._with(
            self._conditions.set("Apply", "True", "TerraformAppliedSucceed", summary),
            calls=tuple(call for call in self.status.calls if call != record),
            plan=self.status.plan.replace(last_applied=record.plan_id),
        )

    def converged(self, goal: Goal, reason: str, message: str, outputs: Sequence[str]) -> Status:
        """The resources match `goal`. After a re-attached Apply the spec may have moved on."""
        facts: dict[str, Any] = {
            "converged_inputs": goal.inputs,
            "last_applied_revision": goal.revision,
            "secrets_digest": goal.secrets,
            "available_outputs": tuple(outputs),
        }
        if goal.generation != self.tf.metadata.generation or self.tf.deleting:
            return self.progressing(message, run_started_at=None, **facts)
        conditions, health = self._conditions, self.status.condition("HealthCheck")
        passed = (
            health and health.status == "True" and health.observed_generation == goal.generation
        )
        if not self.tf.spec.health_checks or goal.destroy:
            conditions, passed = conditions.without("HealthCheck"), True
        if passed:
            conditions = conditions.ready(reason, message)
            facts["observed_generation"] = goal.generation
        else:
            conditions = conditions.progressing("Running health checks")
            conditions = conditions.set("Ready", "Unknown", "HealthChecksPending", message)
        status = self._run_ended(conditions, goal, **facts)
        if self.tf.spec.disable_drift_detection and not self.tf.spec.force and status.next_run:
            return status.replace(next_run=status.next_run.replace(until=None))
        return status

    def healthy(self) -> Status:
        reason, message = "HealthChecksSucceed", "Health checks succeeded"
        ready = self._conditions.set("HealthCheck", "True", reason, message).ready(reason, message)
        changes = {"observed_generation": self.tf.metadata.generation, "reconciliation_failures": 0}
        return self._reconcile_ended(ready, self.status.next_run, **changes)

    def unhealthy(self, message: str) -> Status:
        reason, failures = "HealthChecksFailed", self.status.reconciliation_failures + 1
        failed = self._conditions.set("HealthCheck", "False", reason, message)
        return self._reconcile_ended(
            failed.retrying(reason, message), self.status.next_run, reconciliation_failures=failures
        )

    def runner_lost(self, message: str, goal: Goal | None) -> Status:
        failures = self.status.reconciliation_failures + 1
        next_run = None
        if goal and failures > PROMPT_RETRIES:
            backoff = min(2 ** min(failures - PROMPT_RETRIES - 1, 20), self.tf.spec.retry_seconds)
            next_run = NextRun(request=goal.request, until=self.now + backoff)
        retrying = self._conditions.retrying("RunnerLost", message)
        return self._reconcile_ended(
            retrying, next_run, reconciliation_failures=failures, kept_runner=None
        )

    def not_ready(self, problem: NotReady, goal: Goal | None) -> Status:
        reason, message = problem.reason, problem.message
        if self.tf.deleting and self.tf.spec.destroy_resources_on_deletion:
            if reason.startswith(_OF_INPUTS) and not self.tf.spec.destroy:
                message += " To destroy with the present spec and inputs, set spec.destroy to true."
            message += " To delete without a destroy, set spec.destroyResourcesOnDeletion to false."
        conditions, next_run = self._conditions.retrying(reason, message), None
        changes: dict[str, Any] = {} if problem.in_run else {"run_started_at": None}
        if isinstance(problem, Stalled):
            conditions = self._conditions.stalled(reason, message)
            changes["observed_generation"] = self.tf.metadata.generation
        elif isinstance(problem, Failed):
            failures = changes["reconciliation_failures"] = self.status.reconciliation_failures + 1
            if goal:
                until = self.now + self.tf.spec.retry_seconds_after(failures)
                next_run = NextRun(request=goal.request, until=until)
        return self._reconcile_ended(conditions, next_run, **changes)

    def condition(self, kind: str, status: Truth, reason: str, message: str) -> Status:
        return self._with(self._conditions.set(kind, status, reason, message))

    def without_condition(self, kind: str) -> Status:
        return self._with(self._conditions.without(kind))

    @property
    def _conditions(self) -> Conditions:
        return Conditions(self.status.conditions, self.tf.metadata.generation, self.now)

    def _run_ended(self, conditions: Conditions, goal: Goal, **changes: Any) -> Status:
        until = self.now + self.tf.spec.interval_seconds * self.jitter
        changes |= {"run_started_at": None, "reconciliation_failures": 0}
        return self._reconcile_ended(
            conditions, NextRun(request=goal.request, until=until), **changes
        )

    def _reconcile_ended(
        self, conditions: Conditions, next_run: NextRun | None, **changes: Any
    ) -> Status:
        # An Apply outlives its caller. Any other call that is still open ends with this reconcile.
        calls = tuple(c if c.call == "Apply" else c.ended(self.now) for c in self.status.calls)
        token = self.tf.requested_at or self.status.last_handled_reconcile_at
        status = self._with(conditions, calls=calls, last_handled_reconcile_at=token, **changes)
        return status.replace(next_run=next_run and next_run.replace(status_digest=status.digest))

    def _with(self, conditions: Conditions, **changes: Any) -> Status:
        return self.status.replace(conditions=conditions.items, **changes)
