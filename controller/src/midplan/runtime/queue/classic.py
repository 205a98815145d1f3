"""client-go's queue. It is first in, first out, and an add does not cancel a pending timer."""

from collections import deque

from midplan.kube import Key
from midplan.runtime.queue.base import MAX_BACKOFF, Item, Observer, Queue

RETRIES_PER_SECOND = 10.0
RETRY_BURST = 100.0


class ClassicQueue(Queue):
    """This queue ignores priorities. After shutdown it still delivers the keys that were ready."""

    def __init__(
        self, observe: Observer = lambda *_: None, max_backoff: float = MAX_BACKOFF
    ) -> None:
        super().__init__(observe, max_backoff)
        self._order: deque[Key] = deque()
        self._dirty: dict[Key, Item] = {}
        self._delayed: dict[Key, Item] = {}
        self._tokens = RETRY_BURST
        self._tokens_at = self._loop.time()

    def _insert(self, item: Item, delayed: bool) -> None:
        key = item.key
        if existing := (self._delayed if delayed else self._dirty).get(key):
            kept, lost = (
                (item, existing)
                if delayed and item.ready_at < existing.ready_at
                else (existing, item)
            )
            self._observe("merge", key, {"reason": kept.reason, "absorbed": lost.reason})
            if kept is existing:
                return
        if delayed:
            self._delayed[key] = item
            self._timers.put(key, item.ready_at)
        else:
            self._dirty[key] = item
            self._observe("ready", key, {"reason": item.reason})
            if key not in self._working:
                self._order.append(key)

    def _timer_fired(self, key: Key) -> None:
        self._insert(self._delayed.pop(key), delayed=False)

    def _can_deliver(self) -> bool:
        return bool(self._order)

    def _take(self) -> Item:
        return self._dirty.pop(self._order.popleft())

    def _release(self, key: Key) -> None:
        if key in self._dirty:
            self._order.append(key)

    def _depth(self) -> dict[int, int]:
        return {0: len(self._order)}

    def _backoff(self, key: Key) -> float:
        """Returns the longer of the key's own backoff and its wait in a shared token bucket."""
        now = self._loop.time()
        earned = (now - self._tokens_at) * RETRIES_PER_SECOND
        self._tokens, self._tokens_at = min(self._tokens + earned, RETRY_BURST) - 1, now
        return max(super()._backoff(key), -self._tokens / RETRIES_PER_SECOND)
