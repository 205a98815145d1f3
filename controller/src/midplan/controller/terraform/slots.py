"""`--max-parallel-runs`. A slot is never stored, so nothing can leak one.

An object holds a slot while a worker runs it, or while its status records an open Apply.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from midplan.controller.terraform.api import Terraform
from midplan.controller.terraform.setbacks import Waiting
from midplan.kube import Key
from midplan.runtime import Change, Informer


class Slots:
    def __init__(self, limit: int, cache: Informer[Terraform], wake: Callable[[Key], None]) -> None:
        self._limit = limit
        self._wake = wake
        self._running: set[Key] = set()
        self._applying: set[Key] = set()
        self._postponed: dict[Key, None] = {}
        cache.on_change(self._notice)

    def in_use(self) -> int:
        return len(self._running | self._applying)

    @contextmanager
    def hold(self, key: Key, look_again: float) -> Iterator[None]:
        if self._limit and key not in self._applying and self.in_use() >= self._limit:
            self._postponed[key] = None
            message = f"Postponed: waiting for a slot, as --max-parallel-runs is {self._limit}."
            raise Waiting("Postponed", message, look_again, in_run=True)
        self._postponed.pop(key, None)
        self._running.add(key)
        try:
            yield
        finally:
            self._running.discard(key)
            self._hand_on()

    def _notice(self, change: Change[Terraform]) -> None:
        if change.new is None:
            self._postponed.pop(change.key, None)
        if change.new and change.new.status.open_apply:
            self._applying.add(change.key)
        elif change.key in self._applying:
            self._applying.remove(change.key)
            self._hand_on()

    def _hand_on(self) -> None:
        for key in list(islice(self._postponed, max(self._limit - self.in_use(), 0))):
            del self._postponed[key]
            self._wake(key)
