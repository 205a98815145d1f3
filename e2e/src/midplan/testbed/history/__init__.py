"""A history is the raw facts of one trial, with their times. It holds no conclusion."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_serializer

from midplan.chaos.faults import NO_FAULT, Harm
from midplan.chaos.points import parse_write_point
from midplan.testbed.history.entries import Duration, Entry, first_of
from midplan.testbed.history.steps import StepSeen, split_into_steps

__all__ = ["History", "StepSeen", "usual_steps"]


class History(BaseModel, frozen=True):
    version: Literal[2] = 2
    midplan_version: str = Field("", description="That of the midplan that made the run.")
    target: str
    policy: str
    fault: str
    harm: Harm = Harm.NONE
    at: str
    seed: int = 0
    cluster: str
    stand_ins: str
    timers: dict[str, float] = Field(description="Seconds, as they were in force.")
    bound: float = Field(description="Seconds from the fault's landing by which it must be seen.")
    allow: tuple[str, ...] = ()
    mask: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    notice_seconds: Duration | None = Field(None, description="Under the operator's own timers.")
    notice_budget: Duration | None = None
    expected: tuple[str, ...] = Field((), description="The verdicts that pass, if not the usual.")
    replay: str
    timeline: tuple[Entry, ...]
    repeat: tuple[Entry, ...] = Field((), description="The timeline of a second trial, if any.")
    # These three fields are not saved, because they may hold data that their owner would not
    # publish.
    logs: dict[str, str] = Field(default_factory=dict, exclude=True)
    resource: dict[str, Any] | None = Field(None, exclude=True)
    pods: tuple[dict[str, Any], ...] = Field((), exclude=True)

    @property
    def harmed(self) -> bool:
        return self.fault != NO_FAULT.name

    @property
    def at_write(self) -> bool:
        """Whether the fault was aimed at one of the operator's writes, as in a sweep."""
        return parse_write_point(self.at, "") is not None

    @property
    def title(self) -> str:
        return f"{self.policy} + {self.fault} at {self.at}"

    @property
    def zero(self) -> float:
        """The time that reports count from, which is the injection's if there was one."""
        injected = first_of(self.timeline, "injected")
        return injected.t if injected else 0.0

    @cached_property
    def steps(self) -> list[StepSeen]:
        return split_into_steps(self.timeline)

    @property
    def harmed_step(self) -> StepSeen | None:
        """The step in which the fault landed."""
        return next((step for step in self.steps if step.first("landed")), None)

    @property
    def halted_step(self) -> StepSeen | None:
        """The first step that the operator did not finish by itself."""
        return next((step for step in self.steps if step.first("overdue") or step.gave_up), None)

    def __copy__(self) -> Self:
        """`model_copy` may give the copy another timeline, so the steps do not go with it."""
        copy = super().__copy__()
        vars(copy).pop("steps", None)
        return copy

    @field_serializer("timeline", "repeat")
    def _as_saved(self, timeline: tuple[Entry, ...]) -> list[dict[str, Any]]:
        return [entry.to_json() for entry in timeline]


def usual_steps(name: str, unharmed: Sequence[History]) -> list[StepSeen]:
    """Returns the step of that name in each unharmed run that finished it."""
    return [step for run in unharmed for step in run.steps if step.name == name and step.done]
