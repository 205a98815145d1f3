"""Says when each trial of a sweep may start.

A trial is young until its fault has landed and it has had an unharmed run's time. If the machine is
not busy by then, the trial is only waiting for a back-off, so another may have its place.

Where trials share an operator, a restart, a lag or a stall is felt by them all. So those faults go
in waves of their own, and a failure among them is replayed while no other trial is young. A restart
would also cure what another fault has left stuck, so it waits until those trials are over.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import psutil

from midplan.testbed.history.entries import ApiCalled, Entry

_BUSY_PERCENT = 85
_WAITING_PER_JOB = 4
"""Each waiting trial keeps its pods, so their number is limited too."""


@dataclass(frozen=True)
class Turn:
    wave: int
    order: int
    restarts: bool = False
    """True if the trial restarts an operator that others use."""
    alone: bool = False
    ages: bool = True


@dataclass(eq=False)
class _Place:
    turn: Turn
    landed: bool = False
    young: bool = True
    started: asyncio.Event = field(default_factory=asyncio.Event)


class Turns:
    def __init__(self, jobs: int, usual_seconds: float, restart_seconds: float = 0) -> None:
        """With one job, no two trials overlap. A restart takes up to `restart_seconds`."""
        self._jobs, self._usual, self._restart = jobs, usual_seconds, restart_seconds
        self._most = jobs * _WAITING_PER_JOB if jobs > 1 else 1
        self._waiting: list[_Place] = []
        self._running: list[_Place] = []
        self._measured_at, self._busy = -math.inf, False
        psutil.cpu_percent()  # Each call measures since the one before.

    @asynccontextmanager
    async def take(self, turn: Turn) -> AsyncIterator[Callable[[Entry], None]]:
        """Yields a function to call with each of the trial's entries.

        The wait needs no deadline, because every trial ahead has its own.
        """
        place, loop = _Place(turn), asyncio.get_running_loop()

        def on_entry(entry: Entry) -> None:
            if entry.kind == "landed" and turn.ages:
                place.landed = True
                loop.call_later(self._usual + self._restart * turn.restarts, self._age, place)
            elif turn.restarts and place.landed and isinstance(entry, ApiCalled) and entry.status:
                loop.call_later(self._usual, self._age, place)  # The operator is back.

        self._waiting.append(place)
        try:
            loop.call_soon(
                self._admit
            )  # Trials that begin together all queue before one is chosen.
            await place.started.wait()
            yield on_entry
        finally:
            (self._running if place.started.is_set() else self._waiting).remove(place)
            loop.call_soon(self._admit)

    def _age(self, place: _Place) -> None:
        loop = asyncio.get_running_loop()
        if loop.time() >= self._measured_at + 1:
            self._measured_at, self._busy = loop.time(), psutil.cpu_percent() > _BUSY_PERCENT
        if self._busy and place.young and place in self._running:
            loop.call_later(1, self._age, place)
        elif not self._busy:
            place.young = False
            self._admit()

    def _admit(self) -> None:
        self._waiting.sort(key=lambda place: (place.turn.wave, place.turn.order))
        while self._waiting and self._may_start(self._waiting[0].turn):
            self._running.append(self._waiting.pop(0))
            self._running[-1].started.set()

    def _may_start(self, turn: Turn) -> bool:
        young = [place.turn for place in self._running if place.young]
        if len(self._running) >= self._most or len(young) >= (1 if turn.alone else self._jobs):
            return False
        if turn.restarts and not all(place.turn.restarts for place in self._running):
            return False
        return all(each.wave == turn.wave for each in young)
