"""The base class of both queues: timers, backoff, blocked `get` calls, shutdown and tracing.

Everything runs on one event loop and only `get` awaits, so there is no lock and no background task.
A key moves to a worker inside that worker's own `get`. Since no other task holds the key in
between, neither cancellation nor shutdown can lose it.
"""

import asyncio
import heapq
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from midplan.kube import Key

LOW_PRIORITY = -100
FIRST_BACKOFF = 0.005
MAX_BACKOFF = 1000.0

Observer = Callable[[str, Key, dict[str, Any]], None]
"""An observer is called at each step: add, add-after, add-rate-limited, merge, ready, get, done."""


class ShutDown(Exception):
    """The queue will deliver nothing more."""


@dataclass(frozen=True, slots=True)
class Item:
    key: Key
    priority: int
    reason: str
    ready_at: float


@dataclass(frozen=True)
class Statistics:
    depth: dict[int, int]
    """The number of ready keys at each priority."""
    waiting: int
    working: dict[Key, float]
    """The seconds for which each key has been with its worker."""


class Queue(ABC):
    """A key is with one worker at a time.

    If it is added meanwhile, however often, it is delivered once more.
    """

    def __init__(
        self, observe: Observer = lambda *_: None, max_backoff: float = MAX_BACKOFF
    ) -> None:
        self._observe = observe
        self._max_backoff = max_backoff
        self._loop = asyncio.get_running_loop()
        self._timers = KeyedHeap()
        self._alarm: asyncio.TimerHandle | None = None
        self._getters: deque[asyncio.Future[None]] = deque()
        self._working: dict[Key, float] = {}
        self._failures: dict[Key, int] = {}
        self._closed = False

    def add(self, key: Key, reason: str, priority: int = 0) -> None:
        self._submit("add", key, 0.0, reason, priority)

    def add_after(self, key: Key, delay: float, reason: str, priority: int = 0) -> None:
        self._submit("add-after", key, delay, reason, priority)

    def add_rate_limited(self, key: Key, reason: str, priority: int = 0) -> None:
        if not self._closed:
            self._submit("add-rate-limited", key, self._backoff(key), reason, priority)

    def forget(self, key: Key) -> None:
        """Resets the key's count of failures, and nothing else."""
        self._failures.pop(key, None)

    async def get(self) -> Item:
        """Waits for an item, or raises ShutDown.

        The caller must call `done` with the item's key.
        """
        try:
            self._expire_timers()
            while not self._can_deliver():
                if self._closed:
                    raise ShutDown
                await self._wait_for_wake()
                self._expire_timers()
            item = self._take()
            self._working[item.key] = now = self._loop.time()
            self._observe("get", item.key, {"reason": item.reason, "waited": now - item.ready_at})
            return item
        finally:
            # This also runs on cancellation, so that a wake-up meant for this call goes to the
            # next.
            self._wake()

    def done(self, key: Key) -> None:
        self._expire_timers()
        self._observe("done", key, {"worked": self._loop.time() - self._working.pop(key)})
        self._release(key)
        self._wake()

    def shutdown(self) -> None:
        self._expire_timers()
        self._closed = True
        self._timers = KeyedHeap()
        self._wake()

    def statistics(self) -> Statistics:
        self._expire_timers()
        self._wake()
        now = self._loop.time()
        ages = {key: now - since for key, since in self._working.items()}
        return Statistics(self._depth(), len(self._timers), ages)

    def __len__(self) -> int:
        return sum(self.statistics().depth.values())

    def _submit(self, step: str, key: Key, delay: float, reason: str, priority: int) -> None:
        if self._closed:
            return
        self._expire_timers()
        self._observe(step, key, {"reason": reason, "delay": delay, "priority": priority})
        self._insert(Item(key, priority, reason, self._loop.time() + max(delay, 0)), delay > 0)
        self._wake()

    def _backoff(self, key: Key) -> float:
        failures = self._failures.get(key, 0)
        self._failures[key] = failures + 1
        return min(FIRST_BACKOFF * 2.0 ** min(failures, 60), self._max_backoff)

    def _expire_timers(self, at_least: float = float("-inf")) -> None:
        now = max(self._loop.time(), at_least)
        while self._timers and self._timers.first()[0] <= now:
            key = self._timers.first()[1]
            self._timers.discard(key)
            self._timer_fired(key)

    async def _wait_for_wake(self) -> None:
        getter = self._loop.create_future()
        self._getters.append(getter)
        try:
            await getter
        finally:
            if getter.cancelled() and getter in self._getters:
                self._getters.remove(getter)

    def _wake(self) -> None:
        """Wakes one blocked `get`, and schedules a callback for the earliest timer.

        That `get` wakes the next one if there is more to deliver.
        """
        while self._getters and (self._closed or self._can_deliver()):
            if not (getter := self._getters.popleft()).done():
                getter.set_result(None)
                break
        due = self._timers.first()[0] if self._timers else None
        scheduled = self._alarm.when() if self._alarm else None
        if due != scheduled:
            if self._alarm:
                self._alarm.cancel()
            self._alarm = None if due is None else self._loop.call_at(due, self._on_alarm, due)

    def _on_alarm(self, due: float) -> None:
        self._alarm = None
        self._expire_timers(due)  # The event loop may fire a timer one clock tick early.
        self._wake()

    @abstractmethod
    def _insert(self, item: Item, delayed: bool) -> None: ...

    @abstractmethod
    def _timer_fired(self, key: Key) -> None: ...

    @abstractmethod
    def _can_deliver(self) -> bool: ...

    @abstractmethod
    def _take(self) -> Item: ...

    @abstractmethod
    def _release(self, key: Key) -> None:
        """Makes the key deliverable if it is queued, now that no worker has it."""

    @abstractmethod
    def _depth(self) -> dict[int, int]: ...


class KeyedHeap:
    """A heap whose entries can be replaced or removed by key.

    The lowest rank comes first, and ties go in order of arrival. A removed entry stays in the heap
    until it reaches the top, or until so many have built up that the heap is rebuilt.
    """

    def __init__(self) -> None:
        self._live: dict[Key, tuple[float, int, Key]] = {}
        self._heap: list[tuple[float, int, Key]] = []
        self._arrivals = count()

    def __len__(self) -> int:
        return len(self._live)

    def rank(self, key: Key) -> float | None:
        entry = self._live.get(key)
        return entry[0] if entry else None

    def put(self, key: Key, rank: float) -> None:
        self._live[key] = entry = (rank, next(self._arrivals), key)
        heapq.heappush(self._heap, entry)
        self._compact()

    def discard(self, key: Key) -> None:
        if self._live.pop(key, None):
            self._compact()

    def first(self) -> tuple[float, Key]:
        rank, _, key = self._heap[0]
        return rank, key

    def _compact(self) -> None:
        heap, live = self._heap, self._live
        while heap and live.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        if len(heap) > 2 * len(live) + 16:
            self._heap = sorted(live.values())
