"""The control loop: a worker takes a key, reconciles it, and decides when it runs again."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog

from midplan.base.errors import MidplanError
from midplan.kube import Json, Key
from midplan.runtime.informer import Change, Informer
from midplan.runtime.metrics import ControllerMetrics, Metrics
from midplan.runtime.queue import LOW_PRIORITY, Item, PriorityQueue, Queue, ShutDown
from midplan.runtime.queue.base import MAX_BACKOFF

T = TypeVar("T")
log = structlog.get_logger()


@dataclass(frozen=True)
class Result:
    requeue_after: float | None = None


class RetryError(MidplanError):
    """An expected failure. The key is requeued with backoff, as it is after an ApiError."""


class TerminalError(MidplanError):
    """A failure that a retry cannot fix. The key is reconciled again only on its next event."""


Reconciler = Callable[[Key], Awaitable[Result | None]]
"""A reconciler gets a key and never an event, so it must work from the current state."""


class Controller:
    """A work queue and the workers that reconcile its keys. `Manager.controller` creates it."""

    def __init__(
        self,
        name: str,
        reconcile: Reconciler,
        metrics: Metrics,
        *,
        workers: int = 1,
        queue: type[Queue] = PriorityQueue,
        trace: bool = False,
        timeout: float | None = None,
        max_backoff: float = MAX_BACKOFF,
    ) -> None:
        self.name = name
        self.workers = workers
        self.queue = metrics.queues[name] = queue(self._observe, max_backoff)
        self.busy: dict[asyncio.Task[Any], Activity] = {}
        self._reconcile = reconcile
        self._metrics = ControllerMetrics(metrics, name, workers)
        self._trace = trace
        self._timeout = timeout
        self._stopping = False

    def watch(
        self, informer: Informer[T], keys: Callable[[Change[T]], Iterable[Key]] | None = None
    ) -> None:
        """Queues each changed object's key, or else the keys that `keys` maps the change to."""

        def enqueue(change: Change[T]) -> None:
            if change.initial:
                verb = "listed"
            elif change.old is None:
                verb = "created"
            else:
                verb = "deleted" if change.new is None else "changed"
            reason = f"{informer.resource.kind} {change.key} {verb}"
            for key in keys(change) if keys else [change.key]:
                self.queue.add(key, reason, LOW_PRIORITY if change.initial else 0)

        informer.on_change(enqueue)

    async def work(self, may_work: Callable[[], None] = lambda: None) -> None:
        """Runs one worker. `may_work` raises an error if this process is no longer the leader."""
        task = asyncio.current_task()
        assert task
        while not self._stopping:
            try:
                item = await self.queue.get()
            except ShutDown:
                return
            try:
                if not self._stopping:
                    may_work()
                    self.busy[task] = Activity(item.key, asyncio.get_running_loop().time())
                    _current.set(self.busy[task])
                    await self._process(item)
            finally:
                self.busy.pop(task, None)
                self.queue.done(item.key)
            # Neither `get` nor a reconcile is sure to yield to the event loop. Without this yield,
            # a backlog of keys could keep the leader from renewing its Lease.
            await asyncio.sleep(0)

    def stop(self) -> None:
        """Makes idle workers return, and cancels the reconciles that are in progress."""
        self._stopping = True
        self.queue.shutdown()
        for task in self.busy:
            task.cancel()

    async def _process(self, item: Item) -> None:
        key, outcome = item.key, "error"
        context = {"controller": self.name, "key": str(key), "reconcile_id": secrets.token_hex(6)}
        with structlog.contextvars.bound_contextvars(**context), self._metrics.seconds.time():
            try:
                result = await self._call(key)
            except TerminalError as error:
                self._metrics.terminal.inc()
                log.error("reconcile.failed", error=str(error), terminal=True)
            except MidplanError as error:  # This includes RetryError and ApiError.
                self.queue.add_rate_limited(key, "retry after an error", item.priority)
                log.error("reconcile.failed", error=str(error))
            except Exception:
                self._metrics.panics.inc()
                self.queue.add_rate_limited(key, "retry after a crash", item.priority)
                log.exception("reconcile.crashed")
            else:
                self.queue.forget(key)
                outcome = "success"
                if result and (delay := result.requeue_after) is not None:
                    outcome = "requeue_after"
                    self.queue.add_after(key, delay, f"requeue after {delay:.3g}s", item.priority)
        self._metrics.results[outcome].inc()
        if outcome == "error":
            self._metrics.errors.inc()

    async def _call(self, key: Key) -> Result | None:
        task = asyncio.current_task()
        assert task
        # The count may not be 0 here: before Python 3.13, a TaskGroup that fails leaves it raised.
        cancellations = task.cancelling()
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                return await self._reconcile(key)
        except TimeoutError:
            if not deadline.expired():
                raise
            self._metrics.timeouts.inc()
            raise RetryError(f"the reconcile timed out after {self._timeout:g}s") from None
        except asyncio.CancelledError as error:
            if task.cancelling() > cancellations:
                raise
            # The worker was not cancelled, but something that the reconcile awaited was. That
            # happens when a gRPC channel closes, for example.
            raise RuntimeError("the reconcile leaked a CancelledError") from error

    def _observe(self, step: str, key: Key, detail: dict[str, Any]) -> None:
        self._metrics.queue_step(step, detail)
        if self._trace:
            log.info(f"queue.{step}", controller=self.name, key=str(key), **detail)


@dataclass
class Activity:
    """What a worker is doing now. /debug/workers and the error of a late shutdown show it."""

    key: Key
    since: float
    call: str | None = None
    channel: Callable[[], str] | None = None

    def describe(self) -> Json:
        return {
            "key": str(self.key),
            "age_seconds": round(asyncio.get_running_loop().time() - self.since, 3),
            "call": self.call,
            "channel": self.channel() if self.channel else None,
        }


_current: ContextVar[Activity | None] = ContextVar("activity", default=None)


@contextmanager
def doing(call: str, channel: Callable[[], str] | None = None) -> Iterator[None]:
    """Tells /debug/workers which remote call this reconcile is in.

    `channel` returns the state of the call's channel.
    """
    # Outside a worker there is no current activity, so a throwaway one takes the update.
    activity = _current.get() or Activity(Key("", ""), 0)
    before = activity.call, activity.channel
    activity.call, activity.channel = call, channel
    try:
        yield
    finally:
        activity.call, activity.channel = before


def await_stack(task: asyncio.Task[Any]) -> list[str]:
    """Returns the chain of awaits in which a task is suspended, outermost first.

    `Task.get_stack` gives only the first of these frames for a suspended task.
    """
    stack = []
    waiting: Any = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None) or getattr(waiting, "gi_frame", None):
        module = frame.f_globals.get("__name__", "?")
        stack.append(f"{module}:{frame.f_lineno} in {frame.f_code.co_qualname}")
        waiting = getattr(waiting, "cr_await", None) or getattr(waiting, "gi_yieldfrom", None)
    return stack
