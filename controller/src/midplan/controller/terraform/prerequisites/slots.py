"""The limit on runs in progress. Slots are never stored, so a crash cannot leak one.

An object holds a slot until its reconcile ends, and also while its status records an open Apply.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from midplan.kube import Key
from midplan.runtime import Change, Informer

from ..resource.status import Terraform
from ..resource.transitions import Waiting


class Slots:
    def __init__(self, limit: int, cache: Informer[Terraform], wake: Callable[[Key], None]) -> None:
        self._limit = limit
        self._wake = wake
        self._held: set[Key] = set()
        self._applying: set[Key] = set()
        self._waiting: dict[Key, None] = {}  # This is a set that keeps the order of arrival.
        cache.on_change(self._track_applies)

    def in_use(self) -> int:
        return len(self._held | self._applying)

    def acquire(self, key: Key, time_left: float | None) -> None:
        if self._limit and key not in self._held | self._applying and self.in_use() >= self._limit:
            self._waiting[key] = None
            message = f"Postponed: waiting for a slot, as --max-parallel-runs is {self._limit}."
            raise Waiting("Postponed", message, time_left, in_run=True)
        self._held.add(key)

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
        while self._waiting and self.in_use() < self._limit:
            key = next(iter(self._waiting))
            del self._waiting[key]
            self._held.add(key)
            self._wake(key)
