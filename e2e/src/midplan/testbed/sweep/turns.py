"""Says when each trial of a sweep may start.

A trial is young until its fault has landed and it has had an unharmed run's time. After that it is
waiting for a back-off, which takes no processor time, so another trial may have its place.

Where trials share an operator, a restart or a lag is felt by them all. So those faults go in waves
of their own, and a failure among them is replayed while no other trial is young. A restart would
also cure what another fault has left stuck, so it waits until those trials are over.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from midplan.testbed.history.entries import Entry

_WAITING_PER_JOB = 4
"""Each waiting trial keeps its pods, so their number is limited too."""


@dataclass(eq=False)
class Turn:
    wave: int
    order: int
    restarts: bool = False
    """True if the trial restarts an operator that others use."""
    alone: bool = False
    young: bool = True
    started: asyncio.Event = field(default_factory=asyncio.Event)


class Turns:
    def __init__(self, jobs: int, usual_seconds: float, *, overlap: bool) -> None:
        self._jobs, self._usual = jobs, usual_seconds
        self._most = jobs * _WAITING_PER_JOB if overlap and jobs > 1 else 1
        self._waiting: list[Turn] = []
        self._running: list[Turn] = []

    @asynccontextmanager
    async def take(self, turn: Turn) -> AsyncIterator[None]:
        """The wait needs no deadline, because every trial ahead has its own."""
        self._waiting.append(turn)
        try:
            # Trials that are started together all queue before any is chosen.
            asyncio.get_running_loop().call_soon(self._admit)
            await turn.started.wait()
            yield
        finally:
            (self._running if turn.started.is_set() else self._waiting).remove(turn)
            asyncio.get_running_loop().call_soon(self._admit)

    def notice(self, turn: Turn, entry: Entry) -> None:
        """Call this with each entry of the trial that has the turn."""
        if entry.kind == "landed":
            asyncio.get_running_loop().call_later(self._usual, self._age, turn)

    def _age(self, turn: Turn) -> None:
        turn.young = False
        self._admit()

    def _admit(self) -> None:
        self._waiting.sort(key=lambda turn: (turn.wave, turn.order))
        while self._waiting and self._may_start(self._waiting[0]):
            self._running.append(self._waiting.pop(0))
            self._running[-1].started.set()

    def _may_start(self, turn: Turn) -> bool:
        young = [each for each in self._running if each.young]
        if len(self._running) >= self._most or len(young) >= (1 if turn.alone else self._jobs):
            return False
        if turn.restarts and not all(each.restarts for each in self._running):
            return False
        return all(each.wave == turn.wave for each in young)
