"""The limits on runs in progress. Slots are never stored, so a crash cannot leak one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from midplan.kube import Key
from midplan.runtime import Change, Informer

from ..resource.status import Terraform


class Slots:
    """`workers` limits the runs that a reconcile is attending to. `max_runs`, unless it is 0, also
    counts each Apply that is open in status, as when its runner is cut off but may be running."""

    def __init__(
        self, workers: int, max_runs: int, cache: Informer[Terraform], wake: Callable[[Key], None]
    ) -> None:
        self.waiting: dict[Key, None] = {}  # This is a set that keeps the order of arrival.
        self._workers = workers
        self._max_runs = max_runs
        self._wake = wake
        self._held: set[Key] = set()
        self._reserved: set[Key] = set()  # These keys have been woken, but have not yet run.
        self._reconciling: set[Key] = set()
        self._applying: set[Key] = set()
        cache.on_change(self._track_applies)

    def in_use(self) -> int:
        return len(self._held | self._reserved | self._applying)

    def acquire(self, key: Key) -> bool:
        """If no slot is free this returns False, and the key is woken once one is reserved."""
        if key in self._held | self._reserved | self._applying or self._has_room():
            self.waiting.pop(key, None)
            self._reserved.discard(key)
            self._held.add(key)
            return True
        self.waiting[key] = None
        return False

    @contextmanager
    def releasing(self, key: Key) -> Iterator[None]:
        """Wraps a whole reconcile, so that a reserved slot is passed on even if it is not used."""
        self._reconciling.add(key)
        if key in self._reserved:
            self._reserved.remove(key)
            self._held.add(key)
        try:
            yield
        finally:
            self._reconciling.remove(key)
            self._held.discard(key)
            self._reserve_for_waiting()

    def _has_room(self) -> bool:
        attended = self._held | self._reserved | (self._applying & self._reconciling)
        below_max = not self._max_runs or self.in_use() < self._max_runs
        return below_max and len(attended) < self._workers

    def _track_applies(self, change: Change[Terraform]) -> None:
        if change.new and change.new.status.open_apply:
            self._applying.add(change.key)
        else:
            self._applying.discard(change.key)
            self._reserve_for_waiting()

    def _reserve_for_waiting(self) -> None:
        while self.waiting and self._has_room():
            key = next(iter(self.waiting))
            del self.waiting[key]
            self._reserved.add(key)
            self._wake(key)
