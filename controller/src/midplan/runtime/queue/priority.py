"""controller-runtime's queue. A key has one entry, so an add replaces its pending timer."""

from collections import Counter
from itertools import count

from midplan.kube import Key
from midplan.runtime.queue.base import MAX_BACKOFF, Item, KeyedHeap, Observer, Queue

MAX_OVERTAKES = 9
"""After this many deliveries in a row have passed over an older key, the oldest goes next."""


class PriorityQueue(Queue):
    """Delivers the highest priority first, and is first in, first out within a priority.

    Unlike controller-runtime's queue, it does not let a low priority starve.
    """

    def __init__(
        self, observe: Observer = lambda *_: None, max_backoff: float = MAX_BACKOFF
    ) -> None:
        super().__init__(observe, max_backoff)
        # Each item is stored with its sequence number, which orders the keys of one priority.
        self._entries: dict[Key, tuple[Item, int]] = {}
        self._sequence = count()
        # Each priority has a heap of the keys that are ready and are not with a worker.
        self._heaps: dict[int, KeyedHeap] = {}
        self._ready: Counter[int] = Counter()
        self._overtakes = 0

    def _insert(self, item: Item, delayed: bool) -> None:
        key, sequence, was_ready = item.key, next(self._sequence), False
        if key in self._entries:
            old, old_sequence = self._entries[key]
            was_ready = self._timers.rank(key) is None
            self._withdraw(old, was_ready)
            kept, lost = (old, item) if was_ready or old.ready_at <= item.ready_at else (item, old)
            self._observe("merge", key, {"reason": kept.reason, "absorbed": lost.reason})
            sequence = sequence if item.priority > old.priority else old_sequence
            item = Item(key, max(old.priority, item.priority), kept.reason, kept.ready_at)
        self._entries[key] = item, sequence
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
        if heap := self._heaps.get(item.priority):
            heap.discard(item.key)
            if not heap:
                del self._heaps[item.priority]

    def _timer_fired(self, key: Key) -> None:
        self._insert(self._entries.pop(key)[0], delayed=False)

    def _can_deliver(self) -> bool:
        return bool(self._heaps) and not self._closed

    def _take(self) -> Item:
        urgent = self._heaps[max(self._heaps)].first()
        oldest = min(heap.first() for heap in self._heaps.values())
        overtake = urgent != oldest and self._overtakes < MAX_OVERTAKES
        self._overtakes = self._overtakes + 1 if overtake else 0
        item, _ = self._entries[(urgent if overtake else oldest)[1]]
        self._withdraw(item, ready=True)
        return item

    def _release(self, key: Key) -> None:
        if key in self._entries and self._timers.rank(key) is None:
            item, sequence = self._entries[key]
            if item.priority not in self._heaps:
                self._heaps[item.priority] = KeyedHeap()
            self._heaps[item.priority].put(key, sequence)

    def _depth(self) -> dict[int, int]:
        return {0: 0, **self._ready}
