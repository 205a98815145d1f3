"""What was seen during an experiment, in the form that is saved and judged."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, field_serializer

from midplan.testbed.verdict.entries import Duration, Entry, Kind, Lane, class_of

REACTIONS: tuple[Kind, ...] = ("failed", "resumed", "gave-up", "ready")
"""Any of these shows that the work did not simply stop with the fault."""


class Unharmed(BaseModel, frozen=True):
    """What the same operator did with no fault."""

    problem: str = Field("", description="Why it did not finish, if it did not.")
    seconds: Duration = Field(0, description="From a worker getting busy until Ready.")
    leftovers: int = Field(0, ge=0, description="The worker pods that it left behind.")
    answers_nudge: bool | None = Field(None, description="None if it was not nudged.")
    answers_sibling: bool | None = Field(None, description="None if it was given no sibling.")


class Recording(BaseModel, frozen=True):
    """One experiment. A verdict is a function of this and nothing else."""

    version: Literal[1] = 1
    target: str
    policy: str
    fault: str
    at: str
    seed: int = 0
    cluster: str
    stand_ins: str
    timers: dict[str, float] = Field(description="Seconds, as they were in force.")
    bound: float = Field(description="Seconds from the fault's landing by which it must be seen.")
    not_checked: tuple[str, ...] = ()
    unharmed: Unharmed | None = None
    notice_seconds: Duration | None = Field(None, description="Under the operator's own timers.")
    notice_budget: Duration | None = None
    expected: tuple[str, ...] = Field((), description="The verdicts that pass, if not the usual.")
    replay: str
    timeline: tuple[Entry, ...]
    # These three fields are not saved, because they may hold data that their owner would not
    # publish.
    logs: dict[str, str] = Field(default_factory=dict, exclude=True)
    resource: dict[str, Any] | None = Field(None, exclude=True)
    pods: tuple[dict[str, Any], ...] = Field((), exclude=True)

    @field_serializer("timeline")
    def _as_saved(self, timeline: tuple[Entry, ...]) -> list[dict[str, Any]]:
        return [entry.to_json() for entry in timeline]


def since_fault(entries: Sequence[Entry]) -> Sequence[Entry]:
    """Returns the injection's entry and all that follow it."""
    start = next((i for i, entry in enumerate(entries) if entry.kind == "injected"), len(entries))
    return entries[start:]


def first_since_fault(entries: Sequence[Entry]) -> dict[Kind, Entry]:
    """Returns the first entry of each kind, from the injection on."""
    return {entry.kind: entry for entry in reversed(since_fault(entries))}


class Timeline:
    """A recording in progress."""

    def __init__(self, on_entry: Callable[[Entry], None] = lambda entry: None) -> None:
        self.entries: list[Entry] = []
        self._on_entry = on_entry
        self._clock = asyncio.get_running_loop().time
        self._began = self._clock()
        self._grew = asyncio.Event()

    def now(self) -> float:
        return round(self._clock() - self._began, 3)

    def add(self, entry: Entry) -> None:
        """Appends the entry, with the present time."""
        self.entries.append(entry.model_copy(update={"t": self.now()}))
        self._on_entry(self.entries[-1])
        self._grew.set()

    def note(self, lane: Lane, kind: Kind, text: str) -> None:
        """Adds an entry that has no fields beyond its text."""
        self.add(class_of(kind)(lane=lane, kind=kind, text=text))

    def last(self, *kinds: Kind) -> Entry | None:
        return next((entry for entry in reversed(self.entries) if entry.kind in kinds), None)

    def seen(self, *kinds: Kind) -> bool:
        """Returns whether there is an entry of one of these kinds since the injection."""
        return any(entry.kind in kinds for entry in since_fault(self.entries))

    async def wait_for(self, *kinds: Kind, within: float) -> bool:
        """Waits until `seen` is true of these kinds. It returns False if time runs out."""
        return await self.until(lambda: self.seen(*kinds), within=within)

    async def until(self, holds: Callable[[], bool], *, within: float) -> bool:
        """Checks `holds` after each new entry until it is true.

        It returns False if time runs out.
        """
        try:
            async with asyncio.timeout(within):
                while not holds():
                    self._grew.clear()
                    await self._grew.wait()
                return True
        except TimeoutError:
            return False
