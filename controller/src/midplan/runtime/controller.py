"""The loop: take a key, reconcile it, and decide when it runs again."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog

from midplan.base.errors import MidplanError
from midplan.kube import Key
from midplan.runtime import activity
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
    """An expected failure: the key runs again, with backoff. An ApiError counts as one."""


class TerminalError(MidplanError):
    """Retrying cannot help: the key runs again only on its next event."""


Reconciler = Callable[[Key], Awaitable[Result | None]]
"""It gets a key and never an event, so it must work from the state as it is now."""


class Controller:
    """Made by `Manager.controller`."""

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
        self.busy: dict[asyncio.Task[Any], activity.Activity] = {}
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
            verb = (
                "created" if change.old is None else "deleted" if change.new is None else "changed"
            )
            reason = f"{informer.resource.kind} {change.key} {'listed' if change.initial else verb}"
            for key in keys(change) if keys else [change.key]:
                self.queue.add(key, reason, LOW_PRIORITY if change.initial else 0)

        informer.on_change(enqueue)

    async def work(self, may_work: Callable[[], None] = lambda: None) -> None:
        """One worker. `may_work` raises if this process has stopped being the leader."""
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
                    self.busy[task] = activity.Activity(item.key, asyncio.get_running_loop().time())
                    activity.current.set(self.busy[task])
                    await self._process(item)
            finally:
                self.busy.pop(task, None)
                self.queue.done(item.key)
            # Neither `get` nor a reconcile need wait, and a backlog must not hold up the lease.
            await asyncio.sleep(0)

    def stop(self) -> None:
        """Idle workers return, and reconciles in progress are cancelled."""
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
            except MidplanError as error:  # a RetryError, or an ApiError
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
        cancellations = task.cancelling()  # before Python 3.13, a failed TaskGroup leaves it raised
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
            # Something that it awaited was cancelled, as when a gRPC channel closes. We were not.
            raise RuntimeError("the reconcile leaked a CancelledError") from error

    def _observe(self, step: str, key: Key, detail: dict[str, Any]) -> None:
        self._metrics.queue_step(step, detail)
        if self._trace:
            log.info(f"queue.{step}", controller=self.name, key=str(key), **detail)
