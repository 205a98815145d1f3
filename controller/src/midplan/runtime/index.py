"""Looks up an informer's objects by something other than their key, like client-go's Indexer."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from midplan.kube import Key
from midplan.runtime.informer import Change, Informer

T = TypeVar("T")


class Index(Generic[T]):
    """An object is found under each of its `values_of`. Make the index before the first list."""

    def __init__(self, informer: Informer[T], values_of: Callable[[T], Iterable[Hashable]]) -> None:
        self._values_of = values_of
        self._objects: dict[Hashable, dict[Key, T]] = {}
        self._values: dict[Key, set[Hashable]] = {}
        informer.on_change(self._update)

    def get(self, value: Hashable) -> list[T]:
        return list(self._objects.get(value, {}).values())

    def _update(self, change: Change[T]) -> None:
        for value in self._values.pop(change.key, ()):
            del self._objects[value][change.key]
            if not self._objects[value]:
                del self._objects[value]
        if change.new is not None:
            self._values[change.key] = set(self._values_of(change.new))
            for value in self._values[change.key]:
                self._objects.setdefault(value, {})[change.key] = change.new
