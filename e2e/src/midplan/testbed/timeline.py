"""What was seen during an experiment, in the form that is saved and judged."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

LONGEST_RUN = 1e9

Lane = Literal["fault", "pod", "call", "queue", "lock", "conditions", "witness"]

Kind = Literal[
    # The experiment's own steps.
    "aimed",  # the worker is busy at the point: uid
    "injected",
    "landed",
    "missed",
    "ended",  # a lasting fault is over
    "overdue",  # the bound passed with no sign of failure
    "nudged",
    "finished",  # the last look: leaks, leftovers (worker pods), and pods (their state and logs)
    "aborted",  # the testbed could not go on
    "comparing",  # the unharmed run has begun; shown live, and not saved
    # What any target reports.
    "pod",  # uid, name, state
    "failed",  # the controller gave up on the call
    "requeued",
    "nudge-handled",
    "ready",
    "not-ready",
    "unclear",  # what it showed fits more than one verdict
    "exited",  # the controller's process ended
    "unworked",  # done, though no worker was busy after the victim died: allowed
    # What only the built-in pair reports.
    "status",  # generation, observedGeneration, conditions, lockOwners
    "event",  # reason
    "lock",  # id, owner, operation; all empty once it is free
    "call",  # call, channel, stack; all empty when no worker has the key
    "metrics",  # longest, depth, errors, retries, started
    "visit",  # number, gate, outcome, world
]


class Entry(BaseModel, frozen=True):
    t: float = Field(allow_inf_nan=False, description="Seconds since the experiment began.")
    lane: Lane
    kind: Kind
    text: str
    data: dict[str, Any] = Field(default_factory=dict)


Duration = Annotated[float, Field(ge=0, le=LONGEST_RUN)]


class Unharmed(BaseModel, frozen=True):
    """What the same subject did with no fault."""

    problem: str = Field("", description="Why it did not finish, if it did not.")
    seconds: Duration = Field(0, description="From a worker getting busy until Ready.")
    leftovers: int = Field(0, ge=0, description="The worker pods that it left behind.")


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
    notice_seconds: Duration | None = Field(None, description="Under the subject's own timers.")
    notice_budget: Duration | None = None
    expected: tuple[str, ...] = Field((), description="The verdicts that pass, if not the usual.")
    replay: str
    timeline: tuple[Entry, ...]
    logs: dict[str, str] = Field(default_factory=dict, exclude=True)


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

    def note(self, lane: Lane, kind: Kind, text: str, **data: Any) -> None:
        self.entries.append(Entry(t=self.now(), lane=lane, kind=kind, text=text, data=data))
        self._on_entry(self.entries[-1])
        self._grew.set()

    def last(self, *kinds: Kind) -> Entry | None:
        return next((entry for entry in reversed(self.entries) if entry.kind in kinds), None)

    async def since_fault(self, *kinds: Kind, within: float) -> Entry | None:
        """The first such entry after the injection, waiting for it if need be."""
        start = next(i for i, entry in enumerate(self.entries) if entry.kind == "injected")
        try:
            async with asyncio.timeout(within):
                while not (found := [e for e in self.entries[start:] if e.kind in kinds]):
                    self._grew.clear()
                    await self._grew.wait()
                return found[0]
        except TimeoutError:
            return None
