"""The limit on runs in progress. Slots are never stored, so a crash cannot leak one.

An object holds a slot until its reconcile ends, and also while its status records an open Apply.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from midplan.kube import Key
from midplan.runtime import Change, Informer

from ..resource.status import Terraform


class Slots:
    def __init__(self, limit: int, cache: Informer[Terraform], wake: Callable[[Key], None]) -> None:
        self.limit = limit
        self._wake = wake
        self._held: set[Key] = set()
        self._applying: set[Key] = set()
        self._waiting: dict[Key, None] = {}  # This is a set that keeps the order of arrival.
        cache.on_change(self._track_applies)

    def in_use(self) -> int:
        return len(self._held | self._applying)

    def waiting(self) -> int:
        return len(self._waiting)

    def acquire(self, key: Key) -> bool:
        """If no slot is free this returns False, and the key is woken when it is handed one."""
        if key not in self._held | self._applying and self.in_use() >= self.limit:
            self._waiting[key] = None
            return False
        self._held.add(key)
        return True

    @contextmanager
    def releasing(self, key: Key) -> Iterator[None]:
        """Wraps a whole reconcile, which may have been handed a slot that it no longer needs."""
        try:
            yield
        finally:
            self._held.discard(key)
            self._hand_over()

    def _track_applies(self, change: Change[Terraform]) -> None:
        if change.new and change.new.status.open_apply:
            self._applying.add(change.key)
        else:
            self._applying.discard(change.key)
            self._hand_over()

    def _hand_over(self) -> None:
        while self._waiting and self.in_use() < self.limit:
            key = next(iter(self._waiting))
            del self._waiting[key]
            self._held.add(key)
            self._wake(key)
