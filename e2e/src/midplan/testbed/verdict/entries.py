"""The entries of a timeline. A kind that carries more than its text has a class of its own."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field

LONGEST_RUN = 1e9
Duration = Annotated[float, Field(ge=0, le=LONGEST_RUN)]

Lane = Literal["fault", "pod", "call", "queue", "lock", "conditions", "witness"]

Kind = Literal[
    # These are the experiment's own steps.
    "aimed",
    "injected",
    "landed",
    "missed",
    "triggered",  # The operator was given a reason to call its idle worker.
    "ended",  # A lasting fault is over.
    "overdue",  # The bound passed with no sign of failure.
    "nudged",
    "finished",
    "aborted",  # The testbed could not go on.
    "comparing",  # The run with no fault has begun. This is shown live, and is not saved.
    # Any operator can show these.
    "pod",
    "failed",
    "requeued",
    "nudge-handled",
    "ready",
    "not-ready",
    "unclear",  # What the operator showed fits more than one verdict.
    "exited",  # The controller's process ended.
    # Only the operator of a target file shows these.
    "unworked",
    "busy",  # After the fault, a worker's log showed it at work.
    "resumed",  # The work began again in the victim's restarted container.
    "gave-up",  # The target file's `failed` sign began to hold.
    "tried-again",  # The `failed` sign stopped holding.
    "probed",
    "sibling",
    # Only the reference shows these.
    "status",
    "event",
    "lock",
    "call",
    "metrics",
    "visit",
    "saved",
    "approved",  # A person, whom the testbed plays, approved a plan by its ID.
]


class Entry(BaseModel, frozen=True, strict=True, extra="allow", validate_by_name=True):
    t: float = Field(0, allow_inf_nan=False, description="Seconds since the experiment began.")
    lane: Lane
    kind: Kind
    text: str

    @property
    def data(self) -> dict[str, Any]:
        """Returns the fields that are particular to the entry's kind, as they are saved."""
        return self.model_dump(by_alias=True, exclude_unset=True, exclude=set(Entry.model_fields))

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Entry.model_fields} | {"data": self.data}


class Aimed(Entry, frozen=True):
    """The worker is at the point."""

    lane: Lane = "fault"
    kind: Kind = "aimed"
    uid: str = ""


class FaultMissed(Entry, frozen=True):
    lane: Lane = "fault"
    kind: Kind = "missed"
    unsupported: bool = False


class Finished(Entry, frozen=True):
    """The last look: the final state of the trial. No later entry counts as evidence."""

    lane: Lane = "fault"
    kind: Kind = "finished"
    leaks: list[str] = Field(default_factory=list)
    leftovers: list[str] = Field(default_factory=list, description="Worker pods that remain.")
    pods: str = Field("", description="Their state and logs, if an unharmed run did not finish.")
    status: str = Field("", description="The resource's status, as JSON.")
    error: str = Field("", description="The last error in the operator's log.")
    stack: str = Field("", description="Where the operator is parked.")


class PodChanged(Entry, frozen=True):
    lane: Lane = "pod"
    kind: Kind = "pod"
    uid: str
    name: str
    state: str


class CallFailed(Entry, frozen=True):
    """The controller gave up on the call."""

    lane: Lane = "call"
    kind: Kind = "failed"
    reason: str = ""


class Unworked(Entry, frozen=True):
    """The resource is done, though no worker was busy after the fault."""

    lane: Lane = "conditions"
    kind: Kind = "unworked"
    allowed: bool = False


class Probed(Entry, frozen=True):
    """The signs of life that the operator showed by the end of the wait after the nudge."""

    lane: Lane = "queue"
    kind: Kind = "probed"
    answered: bool = Field(description="It acted on the nudge.")
    wrote: bool = Field(False, description="It wrote to the resource between fault and nudge.")
    longest: Duration | None = Field(None, description="The age of its oldest reconcile.")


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
    longest: Duration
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


def latest(entries: Iterable[Entry], wanted: type[E]) -> E | None:
    return next(reversed(select(entries, wanted)), None)
