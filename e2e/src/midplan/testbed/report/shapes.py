"""What the judge and the report read from an entry's `data`. Other keys may be there too."""

from typing import Annotated

from pydantic import BaseModel, Field

from midplan.testbed.timeline import LONGEST_RUN, Kind


class Shape(BaseModel, strict=True):
    pass


class _Pod(Shape):
    uid: str
    name: str
    state: str


class _Condition(Shape):
    type: str
    status: str


class _Status(Shape):
    generation: int
    observed_generation: int = Field(alias="observedGeneration")
    conditions: list[_Condition]
    lock_owners: list[str | None] = Field(alias="lockOwners")


class _Event(Shape):
    reason: str


class _Lock(Shape):
    id: str
    owner: str
    operation: str


class _Call(Shape):
    call: str | None
    channel: str | None = None
    stack: list[str] = Field(default_factory=list)


class _Metrics(Shape):
    longest: Annotated[float, Field(ge=0, le=LONGEST_RUN)]


class _Visit(Shape):
    number: int
    gate: str
    outcome: str


class _Finished(Shape):
    leaks: list[str] = Field(default_factory=list)
    leftovers: list[str] = Field(default_factory=list)
    pods: str = ""


SHAPES: dict[Kind, type[Shape]] = {
    "pod": _Pod,
    "status": _Status,
    "event": _Event,
    "lock": _Lock,
    "call": _Call,
    "metrics": _Metrics,
    "visit": _Visit,
    "finished": _Finished,
}
