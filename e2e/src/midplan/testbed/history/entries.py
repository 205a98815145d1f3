"""The facts of a history. A kind that carries more than its text has a class of its own."""

from collections.abc import Iterable, Reversible
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field

from midplan.chaos.points import WRITE_VERBS, Write

LONGEST_RUN = 1e9
Duration = Annotated[float, Field(ge=0, le=LONGEST_RUN)]

Lane = Literal["fault", "pod", "call", "queue", "lock", "conditions", "witness", "api"]

Kind = Literal[
    # The testbed did these.
    "step",
    "aimed",
    "injected",
    "landed",
    "missed",
    "triggered",  # The step's action was taken, after a fault that came before it.
    "ended",
    "overdue",  # The testbed stopped waiting for the operator.
    "nudged",
    "edited",  # The testbed changed the object in a way that an unharmed run does not.
    "sibling",
    "settled",
    "finished",
    "aborted",  # The testbed could not go on.
    # Any operator can show these.
    "pod",
    "busy",
    "worked",
    "unread",
    "wrote",  # The operator changed the object's status, annotations or finalizers.
    "ready",  # The step's sign began to hold.
    "not-ready",
    "gave-up",  # The `failed` sign began to hold.
    "tried-again",
    "exited",  # The operator's process ended.
    "restarted",
    "replaced",  # A new pod took the place of an operator that trials share.
    "metrics",
    "api",  # This needs the operator's calls to go through the proxy.
    # Only the reference shows these.
    "failed",
    "requeued",
    "status",
    "event",
    "lock",
    "call",
    "visit",
    "saved",
    "approved",  # A person, whom the testbed plays, approved a plan by its ID.
    # Only runs that were saved in version 1 have these.
    "nudge-handled",
    "probed",
    "resumed",
    "unclear",
    "unworked",
]


class Entry(BaseModel, frozen=True, strict=True, extra="allow", validate_by_name=True):
    t: float = Field(0, allow_inf_nan=False, description="Seconds since the experiment began.")
    lane: Lane = "fault"
    kind: Kind
    text: str

    @property
    def data(self) -> dict[str, Any]:
        """Returns the fields that are particular to the entry's kind, as they are saved."""
        return self.model_dump(by_alias=True, exclude_unset=True, exclude=set(Entry.model_fields))

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Entry.model_fields} | {"data": self.data}


class StepBegan(Entry, frozen=True):
    kind: Kind = "step"
    name: str
    action: str
    sign: str = Field(description="What shows that the step is done.")


class Aimed(Entry, frozen=True):
    """The worker is at the point, or the write is held."""

    kind: Kind = "aimed"
    uid: str = ""


class FaultMissed(Entry, frozen=True):
    kind: Kind = "missed"
    unsupported: bool = False


class FaultEnded(Entry, frozen=True):
    kind: Kind = "ended"
    spared: bool = Field(False, description="The victim was then still running.")


class SeenObject(BaseModel, frozen=True):
    kind: str
    name: str
    owner: str = Field("", description="The kind of its owner.")
    labels: list[str] = Field(default_factory=list, description="Their keys.")
    fields: dict[str, str] | None = Field(None, description="None if it predates the workload.")


class Settled(Entry, frozen=True):
    """What there was once a step was done, and the operator had had time to tidy up."""

    kind: Kind = "settled"
    objects: list[SeenObject] = Field(default_factory=list)
    workers: list[str] = Field(default_factory=list, description="The workers that are ready.")
    leaks: list[str] = Field(default_factory=list, description="What the reference still holds.")
    check: str = Field("", description="How the target's own check failed, if it did.")


class Finished(Entry, frozen=True):
    """The last look: the final state of the trial. No later entry counts as evidence."""

    kind: Kind = "finished"
    pods: str = Field("", description="Their state and logs, if an unharmed run did not finish.")
    status: str = Field("", description="The resource's status, as JSON.")
    error: str = Field("", description="The last error in the operator's log.")
    stack: str = Field("", description="Where the operator is parked.")


class PodChanged(Entry, frozen=True):
    lane: Lane = "pod"
    kind: Kind = "pod"
    uid: str = Field(description="The pod's UID, with `/N` after N restarts. It names a run.")
    name: str
    state: str
    owner: str = Field("", description="The kind of its controller.")


class Busy(Entry, frozen=True):
    """A worker began a piece of work."""

    lane: Lane = "pod"
    kind: Kind = "busy"
    uid: str = ""
    own: bool = Field(True, description="False if the sign does not say which worker is busy.")


class Worked(Entry, frozen=True):
    """A worker logged that it had finished a piece of work."""

    lane: Lane = "pod"
    kind: Kind = "worked"
    uid: str


class Unread(Entry, frozen=True):
    """A worker ran, and its log could not be read."""

    lane: Lane = "pod"
    kind: Kind = "unread"
    uid: str


class ApiCalled(Entry, frozen=True):
    """The operator called the API server. The fields after `status` are those of a Write."""

    lane: Lane = "api"
    kind: Kind = "api"
    injected: bool = Field(False, description="The answer was not the server's.")
    applied: bool = Field(False, description="The server took it, whatever the answer was.")
    status: int = Field(description="0 if the operator got no answer.")
    verb: str
    resource: str
    name: str = ""
    subresource: str = ""
    changes: list[str] = Field(default_factory=list)
    guarded: bool = False
    left_out: str = ""

    @classmethod
    def of(cls, call: Write, status: int, **how: bool) -> Self:
        """Empty fields are not set, so that they are not saved."""
        fields = vars(call) | {"changes": list(call.changes)} | how
        answer = f"{'applied, but ' if how.get('applied') else ''}{status or 'no answer'}"
        given = {name: value for name, value in fields.items() if value}
        return cls.model_validate({"text": f"{call}: {answer}", "status": status} | given)

    @property
    def write(self) -> Write:
        return Write(self.verb, self.resource, self.name, self.subresource, tuple(self.changes))

    @property
    def is_write(self) -> bool:
        return self.verb in WRITE_VERBS

    @property
    def routine(self) -> bool:
        """Leases and Events are called apart from any reconcile, and by a standby too."""
        return self.resource in ("leases", "events")

    @property
    def failed(self) -> bool:
        return not 0 < self.status < 400

    @property
    def changed(self) -> bool:
        return self.is_write and not self.left_out and (self.applied or not self.failed)


class CallFailed(Entry, frozen=True):
    """The controller gave up on the call."""

    lane: Lane = "call"
    kind: Kind = "failed"
    reason: str = ""


class Sibling(Entry, frozen=True):
    """A copy of the resource was created."""

    lane: Lane = "queue"
    kind: Kind = "sibling"
    answered: bool


class Condition(BaseModel, frozen=True, strict=True, extra="allow", validate_by_name=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    observed_generation: int | None = Field(None, alias="observedGeneration")


class StatusChanged(Entry, frozen=True):
    lane: Lane = "conditions"
    kind: Kind = "status"
    generation: int
    observed_generation: int = Field(alias="observedGeneration")
    conditions: list[Condition]
    lock_owners: list[str | None] = Field(alias="lockOwners")

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)


class EventSeen(Entry, frozen=True):
    lane: Lane = "conditions"
    kind: Kind = "event"
    reason: str


class LockChanged(Entry, frozen=True):
    """Every field is empty once the lock is free."""

    lane: Lane = "lock"
    kind: Kind = "lock"
    id: str
    owner: str
    operation: str


class CallSampled(Entry, frozen=True):
    """Every field is empty when no worker of the controller has the key."""

    lane: Lane = "call"
    kind: Kind = "call"
    call: str | None
    channel: str | None = None
    stack: list[str] = Field(default_factory=list)


class MetricsSampled(Entry, frozen=True):
    lane: Lane = "queue"
    kind: Kind = "metrics"
    longest: Duration | None = Field(description="The age of the oldest reconcile.")
    depth: float = 0
    errors: float = 0
    retries: float = 0
    started: float = 0


class WitnessVisited(Entry, frozen=True):
    lane: Lane = "witness"
    kind: Kind = "visit"
    number: int
    gate: str
    outcome: str
    world: str | None = None
    resource: str | None = None


class StateSaved(Entry, frozen=True):
    lane: Lane = "lock"
    kind: Kind = "saved"
    resources: list[str] = Field(description="The IDs that the state records.")


_CLASSES = {each.model_fields["kind"].default: each for each in Entry.__subclasses__()}

E = TypeVar("E", bound=Entry)


def class_of(kind: Kind) -> type[Entry]:
    return _CLASSES.get(kind, Entry)


def select(entries: Iterable[Entry], wanted: type[E]) -> list[E]:
    return [entry for entry in entries if isinstance(entry, wanted)]


def latest(entries: Reversible[Entry], wanted: type[E]) -> E | None:
    return next((entry for entry in reversed(entries) if isinstance(entry, wanted)), None)


def of_kind(entries: Iterable[Entry], *kinds: Kind) -> list[Entry]:
    return [entry for entry in entries if entry.kind in kinds]


def first_of(entries: Iterable[Entry], *kinds: Kind) -> Entry | None:
    return next((entry for entry in entries if entry.kind in kinds), None)
