"""An informer caches objects by listing and then watching them, and reports each change."""

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog

from midplan.base.errors import MidplanError
from midplan.kube import ApiError, Client, Expired, Json, Key, Resource, Selection
from midplan.kube.errors import Unreachable
from midplan.kube.resources import EVERYTHING

T = TypeVar("T")
log = structlog.get_logger()

FIRST_BACKOFF = 0.8
MAX_BACKOFF = 30.0


@dataclass(frozen=True)
class Change(Generic[T]):
    """A change to one object.

    `old` is None for a new object. For a deleted object, `new` is None and `old` is its last state.
    """

    key: Key
    old: T | None
    new: T | None
    initial: bool = False
    """True if the change comes from the first list, so the object is not really new."""


class Informer(Generic[T]):
    """Caches the objects of one resource, as `decode` returns them.

    `decode` should keep only the fields that you read, to save memory. A silent watch is noticed
    within `watch_seconds` plus half the client's timeout. After `unhealthy_after` seconds of
    nothing but failures, `trouble` says why.
    """

    def __init__(
        self,
        kube: Client,
        resource: Resource,
        decode: Callable[[Json], T],
        selection: Selection = EVERYTHING,
        *,
        watch_seconds: int = 60,
        unhealthy_after: float = 120.0,
        rng: random.Random | None = None,
    ) -> None:
        self.resource = resource
        self.synced = asyncio.Event()
        self._kube = kube
        self._decode = decode
        self._selection = selection
        self._watch_seconds = watch_seconds
        self._unhealthy_after = unhealthy_after
        self._rng = rng or random.Random()
        self._objects: dict[Key, T] = {}
        self._versions: dict[Key, tuple[str, str]] = {}  # Each is a UID and a resourceVersion.
        self._handlers: list[Callable[[Change[T]], None]] = []
        self._waiters: dict[Key, list[Callable[[], None]]] = {}
        # This is the resourceVersion to watch from next. None means that a list is needed first.
        self._version: str | None = None
        self._failures = 0
        self._failing_since = 0.0
        self._error: MidplanError | None = None

    def get(self, key: Key) -> T | None:
        return self._objects.get(key)

    def values(self) -> list[T]:
        return list(self._objects.values())

    def on_change(self, handler: Callable[[Change[T]], None]) -> None:
        """Adds a handler. Handlers run in the order added, just after the cache has changed."""
        self._handlers.append(handler)

    async def until(self, key: Key, holds: Callable[[T | None], object]) -> T | None:
        """Waits until `holds` is true of the object, and returns it.

        The caller sets the deadline.
        """
        changed = asyncio.Event()
        with self._notifying(key, changed.set):
            while not holds(found := self.get(key)):
                changed.clear()
                await changed.wait()
        return found

    def trouble(self) -> str | None:
        """Returns why the informer is unhealthy, or None if it is healthy."""
        failing_for = asyncio.get_running_loop().time() - self._failing_since
        if self._error and failing_for > self._unhealthy_after:
            return (
                f"watching {self.resource.plural} has failed for {failing_for:.0f}s: {self._error}"
            )
        return None

    async def run(self) -> None:
        while True:
            try:
                if self._version is None:
                    await self._list()
                else:
                    await self._watch(self._version)
            except MidplanError as error:
                if _needs_relist(error):
                    self._version = None
                await self._back_off(error)

    async def _list(self) -> None:
        missing = set(self._objects)
        version = None
        async for page in self._kube.pages(self.resource, self._selection):
            version = page.resource_version
            for raw in page.items:
                missing.discard(Key.of(raw))
                self._store(raw)
        for key in missing:
            self._remove(key, self._objects[key])
        self._version = version
        # The list has made the cache current, so a run of failures is timed from here.
        self._failing_since = asyncio.get_running_loop().time()
        self.synced.set()

    async def _watch(self, version: str) -> None:
        clock = asyncio.get_running_loop().time
        opened = clock()
        seconds = self._rng.randint((self._watch_seconds * 3 + 3) // 4, self._watch_seconds)
        watch = self._kube.watch(self.resource, self._selection, version, seconds)
        async with aclosing(watch) as events:
            async for kind, raw in events:
                self._error = None
                if kind == "OPENED":
                    continue
                if kind in ("ADDED", "MODIFIED"):
                    self._store(raw)
                elif kind == "DELETED" and (key := Key.of(raw)) in self._objects:
                    last = self._try_decode(raw)
                    self._remove(key, self._objects[key] if last is None else last)
                self._version, self._failures = raw["metadata"]["resourceVersion"], 0
        if self._version == version and clock() - opened < 0.5:
            raise MidplanError("the server closed the watch at once")
        self._failures = 0

    async def _back_off(self, error: MidplanError) -> None:
        if not self._failures:
            self._failing_since = asyncio.get_running_loop().time()
        pause = min(FIRST_BACKOFF * 2 ** min(self._failures, 10), MAX_BACKOFF / 2)
        pause *= self._rng.uniform(1, 2)
        if isinstance(error, ApiError):
            pause = max(pause, error.retry_after)
        self._failures += 1
        self._error = error
        # An expired resourceVersion (410 Gone) is routine, so it gets no warning.
        emit = log.info if isinstance(error, Expired) else log.warning
        emit("watch.failed", resource=self.resource.plural, error=str(error), pause=pause)
        await asyncio.sleep(pause)

    def _store(self, raw: Json) -> None:
        key, version = Key.of(raw), (raw["metadata"]["uid"], raw["metadata"]["resourceVersion"])
        known = self._versions.get(key)
        if known == version:
            return
        # A new UID means that the object was deleted and recreated between two watches.
        if known and known[0] != version[0]:
            self._remove(key, self._objects[key])
        if (new := self._try_decode(raw)) is not None:
            old = self._objects.get(key)
            self._objects[key], self._versions[key] = new, version
            self._notify(Change(key, old, new, initial=not self.synced.is_set()))

    def _remove(self, key: Key, last: T) -> None:
        del self._objects[key], self._versions[key]
        self._notify(Change(key, last, None))

    def _try_decode(self, raw: Json) -> T | None:
        try:
            return self._decode(raw)
        except (ValueError, LookupError, TypeError) as error:
            # One unreadable object must not stop the informer from following the others.
            kind, key = self.resource.kind, str(Key.of(raw))
            log.error("watch.unreadable", kind=kind, key=key, error=str(error))
            return None

    def _notify(self, change: Change[T]) -> None:
        for handler in self._handlers:
            handler(change)
        for wake in self._waiters.get(change.key, ()):
            wake()

    @contextmanager
    def _notifying(self, key: Key, wake: Callable[[], None]) -> Iterator[None]:
        self._waiters.setdefault(key, []).append(wake)
        try:
            yield
        finally:
            self._waiters[key].remove(wake)
            if not self._waiters[key]:
                del self._waiters[key]


def _needs_relist(error: MidplanError) -> bool:
    """Returns whether to list before watching again.

    An expired resourceVersion needs a list. A watch that broke or fell silent may do so again, and
    a list still updates the cache.
    """
    broke = isinstance(error, ApiError) and not error.status and not isinstance(error, Unreachable)
    return broke or isinstance(error, Expired)
