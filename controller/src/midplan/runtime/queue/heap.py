"""A heap whose entries can be replaced or removed by key."""

import heapq
from itertools import count

from midplan.kube import Key


class KeyedHeap:
    """Lowest rank first, ties in order of arrival. Removal is lazy, and its litter is bounded."""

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
        self._tidy()

    def discard(self, key: Key) -> None:
        if self._live.pop(key, None):
            self._tidy()

    def first(self) -> tuple[float, Key]:
        rank, _, key = self._heap[0]
        return rank, key

    def _tidy(self) -> None:
        heap, live = self._heap, self._live
        while heap and live.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        if len(heap) > 2 * len(live) + 16:
            self._heap = sorted(live.values())
