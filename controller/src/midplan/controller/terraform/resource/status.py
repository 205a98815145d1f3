"""The Terraform resource, and what its status remembers between reconciles."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from midplan.kube import Key, Model, Object, Resource
from midplan.kube.models import timestamp
from midplan.runtime.conditions import REQUESTED_AT, Condition

from .migration import VERSION, migrate
from .spec import Spec

TERRAFORMS = Resource("midplan.dev/v1alpha1", "Terraform", "terraforms")
RUNNER_LABEL = "midplan.dev/terraform"
OWNER_LABEL = "midplan.dev/owner"
FINALIZER = "midplan.dev/finalizer"
HEALTH_CHECK_REASONS = ("HealthChecksPending", "HealthChecksFailed")
_SUMMARY = ("Ready", "Reconciling", "Stalled")


def _seconds(value: str | float) -> float:
    if isinstance(value, str):
        return datetime.fromisoformat(value).timestamp()
    return datetime.fromtimestamp(value, UTC).timestamp()  # This rounds as the API server does.


Time = Annotated[
    float,
    BeforeValidator(_seconds),
    PlainSerializer(lambda seconds: timestamp(seconds, micro=True)),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]
Call = Literal["Init", "Plan", "Apply"]


class Replaceable(Model):
    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Goal(Model):
    """What a run sets out to do. The digests are keyed, because variables may be secret."""

    generation: int
    revision: str
    inputs: str = Field(description="Digest of the source, variables and back end.")
    request: str = Field(description="Digest of the inputs, generation and requestedAt token.")
    secrets: str = Field("", description="Digest of the inputs that came from Secrets.")
    destroy: bool = False


class Basis(Replaceable):
    """What an approval covers besides the changes themselves, as keyed digests."""

    module: str = Field(description="The files of the source that the module uses.")
    settings: str = Field(description="The mapped files, targets, workspace and back end.")
    variables: str = Field(description="The variables and the CLI configuration.")
    environment: str = Field(description="The runner's account and the template of its pod.")


class Offer(Model):
    """A plan that was put up for approval."""

    id: str
    revision: str
    basis: Basis


class CallRecord(Replaceable):
    """A call that can lock the state. It is recorded first, and kept until the lock is free."""

    call: Call
    run_id: str = Field(alias="runID")
    pod: str
    pod_uid: str = Field(alias="podUID")
    node: str
    grace_seconds: int
    lock_owner: str
    recorded_at: Time = Field(description="On the controller's clock.")
    since: Time = Field(description="The same moment, on the runner's clock.")
    until: Time | None = Field(None, description="When it was lost or stopped, on its clock.")
    lease_seconds: float | None = Field(None, description="The runner's Lease, if it holds one.")
    why_no_lease: str | None = None
    stopped: bool = Field(False, description="There is proof that this call's tofu has ended.")
    deadline: Time | None = Field(None, description="When an Apply's pod is to be deleted.")
    plan_id: str | None = Field(None, alias="planID")
    goal: Goal | None = None
    unsaved: str | None = Field(None, description="Why the Apply could not write its state.")

    def overdue(self, now: float) -> bool:
        return self.deadline is not None and now > self.deadline

    def ended(self, now: float, *, stopped: bool = False) -> Self:
        """Notes that the call has ended for the controller. Unless `stopped`, tofu may run on."""
        until = self.until or self.since + (now - self.recorded_at)
        return self.replace(until=until, stopped=stopped or self.stopped)

    def proven_stopped(self, now: float, exited_at: float | None) -> Self:
        """`exited_at` is on the runner's clock. It replaces the time at which the call was lost."""
        until = self.since + (now - self.recorded_at)
        if exited_at and self.since < exited_at < until:
            until = exited_at
        return self.replace(until=until, stopped=True)


class PlanStatus(Replaceable):
    pending: str | None = Field(None, description="The plan ID to put in spec.approvePlan.")
    last_applied: str | None = None
    is_destroy_plan: bool | None = None
    is_drift_detection_plan: bool | None = None


class LostState(Model):
    """An Apply may have made resources that no state records."""

    reason: str
    message: str
    inputs: str = Field("", description="A plan of these that creates nothing ends the doubt.")


class StateMark(Replaceable):
    """Enough of a state to tell it from another state, and from an older copy of itself."""

    secret: str = Field("", description="NAMESPACE/NAME, if the back end is kubernetes.")
    lineage: str = Field("", description="Empty if it is not known.")
    serial: int = 0
    has_resources: bool = False

    def __str__(self) -> str:
        if self.secret:
            return f"in the Secret {self.secret}"
        return f"of lineage {self.lineage}" if self.lineage else "in its back end"

    def is_in_same_place(self, other: "StateMark | None") -> bool:
        if other and self.secret and other.secret:
            return self.secret == other.secret
        return bool(other and self.lineage and self.lineage == other.lineage)

    def has_moved_from(self, known: "StateMark") -> bool:
        if known.lineage:
            return not self.is_in_same_place(known)
        return self.is_behind(known) or known.secret not in ("", self.secret)

    def is_behind(self, known: "StateMark") -> bool:
        """Returns whether this state may lack resources that the known one had."""
        if not known.has_resources:
            return False
        if not known.lineage:
            return not self.has_resources
        return self.lineage != known.lineage or self.serial < known.serial


class NextRun(Replaceable):
    """No run is due for this request before `until`. If that is unset, none is due at all."""

    request: str
    until: Time | None = None
    status_digest: str = Field("", description="To notice later edits.")

    def is_due(self, goal: Goal, now: float) -> bool:
        return self.request != goal.request or (self.until is not None and now >= self.until)


class Status(Replaceable):
    version: int = VERSION
    observed_generation: int = -1
    conditions: tuple[Condition, ...] = ()
    last_handled_reconcile_at: str | None = None
    last_attempted_revision: str | None = None
    last_planned_revision: str | None = None
    last_applied_revision: str | None = None
    last_plan_at: Time | None = None
    last_drift_detected_at: Time | None = None
    reconciliation_failures: int = Field(0, description="Failures since the last success.")
    plan: PlanStatus = Field(default_factory=PlanStatus)
    available_outputs: tuple[str, ...] = ()
    applies: int = Field(0, description="Applies asked for so far. It is part of each plan ID.")
    converged_inputs: str | None = Field(None, description="A change under these is drift.")
    run_started_at: Time | None = None
    next_run: NextRun | None = None
    kept_runner: str | None = None
    state: StateMark | None = Field(None, description="The state that this object owns.")
    lost_state: LostState | None = None
    applied: Basis | None = Field(None, description="A destroy with this needs no approval.")
    offers: tuple[Offer, ...] = Field((), description="The last few, to explain a late approval.")
    secrets_digest: str | None = Field(None, description="Of the secrets that the state has had.")
    outputs_digest: str | None = Field(None, description="Of the outputs Secret, as written.")
    plan_digest: str | None = Field(None, description="Of the plan's ConfigMap, as written.")
    calls: tuple[CallRecord, ...] = ()

    def condition(self, kind: str) -> Condition | None:
        return next((item for item in self.conditions if item.type == kind), None)

    @property
    def digest(self) -> str:
        """A digest of the fields that people and other controllers act on."""
        conditions = [c.wire() for c in map(self.condition, _SUMMARY) if c]
        revisions = self.last_planned_revision, self.last_applied_revision
        facts = conditions, self.observed_generation, self.plan.wire(), self.available_outputs
        return hashlib.sha256(json.dumps([facts, revisions]).encode()).hexdigest()[:16]

    @property
    def unedited(self) -> bool:
        """False if the controller cannot have written this status, so someone else edited it."""
        if self.next_run:
            return self.next_run.status_digest == self.digest
        ready, *abnormal = map(self.condition, _SUMMARY)
        return ready is not None and ready.status != "True" and any(abnormal)

    @property
    def awaits_health_checks(self) -> bool:
        ready = self.condition("Ready")
        return bool(ready and self.next_run and ready.reason in HEALTH_CHECK_REASONS)

    @property
    def open_apply(self) -> CallRecord | None:
        """The Apply that has neither answered nor been proven stopped."""
        return next((c for c in self.calls if c.call == "Apply" and not c.stopped), None)


class Terraform(Object):
    spec: Spec
    status: Status = Field(default_factory=Status)

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, raw: Any) -> Any:
        return migrate(raw, lambda status: Status.model_validate(status).digest)

    @property
    def requested_at(self) -> str | None:
        return self.metadata.annotations.get(REQUESTED_AT)

    @property
    def ready(self) -> bool:
        ready = self.status.condition("Ready")
        current = self.status.observed_generation == self.metadata.generation
        return bool(current and ready and ready.status == "True")

    def sibling(self, name: str) -> Key:
        return Key(self.metadata.namespace, name)
