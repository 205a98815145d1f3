"""controller-runtime's queue: one entry a key, so an add swallows that key's pending timer."""

from collections import Counter
from itertools import count

from midplan.kube import Key
from midplan.runtime.queue.base import MAX_BACKOFF, Item, Observer, Queue
from midplan.runtime.queue.heap import KeyedHeap

MAX_OVERTAKES = 9
"""After this many deliveries in a row have passed over an older key, the oldest goes next."""


class PriorityQueue(Queue):
    """Highest priority first, and first in, first out within one. Unlike upstream's, it does not
    let a low priority starve."""

    def __init__(
        self, observe: Observer = lambda *_: None, max_backoff: float = MAX_BACKOFF
    ) -> None:
        super().__init__(observe, max_backoff)
        self._entries: dict[Key, tuple[Item, int]] = {}  # with its place in line
        self._places = count()
        self._lines: dict[int, KeyedHeap] = {}  # by priority: ready, and not with a worker
        self._ready: Counter[int] = Counter()
        self._overtakes = 0

    def _insert(self, item: Item, delayed: bool) -> None:
        key, place, was_ready = item.key, next(self._places), False
        if key in self._entries:
            old, old_place = self._entries[key]
            was_ready = self._timers.rank(key) is None
            self._withdraw(old, was_ready)
            kept, lost = (old, item) if was_ready or old.ready_at <= item.ready_at else (item, old)
            self._observe("merge", key, {"reason": kept.reason, "absorbed": lost.reason})
            place = place if item.priority > old.priority else old_place
            item = Item(key, max(old.priority, item.priority), kept.reason, kept.ready_at)
        self._entries[key] = item, place
        if delayed and not was_ready:
            self._timers.put(key, item.ready_at)
            return
        self._ready[item.priority] += 1
        if not was_ready:
            self._observe("ready", key, {"reason": item.reason})
        if key not in self._working:
            self._release(key)

    def _withdraw(self, item: Item, ready: bool) -> None:
        del self._entries[item.key]
        if not ready:
            self._timers.discard(item.key)
            return
        self._ready[item.priority] -= 1
        if line := self._lines.get(item.priority):
            line.discard(item.key)
            if not line:
                del self._lines[item.priority]

    def _timer_fired(self, key: Key) -> None:
        self._insert(self._entries.pop(key)[0], delayed=False)

    def _can_deliver(self) -> bool:
        return bool(self._lines) and not self._closed

    def _take(self) -> Item:
        urgent = self._lines[max(self._lines)].first()
        oldest = min(line.first() for line in self._lines.values())
        overtake = urgent != oldest and self._overtakes < MAX_OVERTAKES
        self._overtakes = self._overtakes + 1 if overtake else 0
        item, _ = self._entries[(urgent if overtake else oldest)[1]]
        self._withdraw(item, ready=True)
        return item

    def _release(self, key: Key) -> None:
        if key in self._entries and self._timers.rank(key) is None:
            item, place = self._entries[key]
            if item.priority not in self._lines:
                self._lines[item.priority] = KeyedHeap()
            self._lines[item.priority].put(key, place)

    def _depth(self) -> dict[int, int]:
        return {0: 0, **self._ready}
