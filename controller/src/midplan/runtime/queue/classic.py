"""client-go's queue: first in, first out, and a timer fires whatever was added meanwhile."""

from collections import deque

from midplan.kube import Key
from midplan.runtime.queue.base import MAX_BACKOFF, Item, Observer, Queue

RETRIES_PER_SECOND = 10.0
RETRY_BURST = 100.0


class ClassicQueue(Queue):
    """It ignores priorities, and after shutdown still delivers what was ready."""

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
        if rival := (self._delayed if delayed else self._dirty).get(key):
            kept, lost = (
                (item, rival) if delayed and item.ready_at < rival.ready_at else (rival, item)
            )
            self._observe("merge", key, {"reason": kept.reason, "absorbed": lost.reason})
            if kept is rival:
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
        """The key's own backoff, or its turn in a token bucket that all keys share."""
        now = self._loop.time()
        earned = (now - self._tokens_at) * RETRIES_PER_SECOND
        self._tokens, self._tokens_at = min(self._tokens + earned, RETRY_BURST) - 1, now
        return max(super()._backoff(key), -self._tokens / RETRIES_PER_SECOND)
