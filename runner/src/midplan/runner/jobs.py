"""Runs work in tasks that can outlive the call that started it.

gRPC cancels a handler when its client goes, but tofu still has to stop and unlock, and an Apply
has to finish. So that work runs in tasks that belong to the runner, and handlers only wait.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

from midplan.runner.failures import StoppingError

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Jobs:
    """Runs one job at a time, in order of arrival."""

    def __init__(self) -> None:
        self.stopping = asyncio.Event()
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cancellable: set[asyncio.Task[Any]] = set()

    async def run(self, job: Callable[[], Awaitable[T]]) -> T:
        """Waits for the job, and cancels it if the caller disconnects or the runner stops.

        The next job starts only after a cancelled one has finished its clean-up.
        """
        if self.stopping.is_set():
            raise StoppingError
        task = self.start(job)
        self._cancellable.add(task)
        try:
            await asyncio.wait([task])
        finally:
            _cancel_once(task)
        if task.cancelled():
            raise StoppingError
        return task.result()

    def start(self, job: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """Starts a job that is never cancelled, and that `stop` waits for."""

        async def run_when_free() -> T:
            async with self._lock:
                return await job()

        task = asyncio.create_task(run_when_free())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def stop(self) -> None:
        """Waits for as long as the pod's grace period allows, since giving up could lose state."""
        self.stopping.set()
        for task in self._cancellable:
            _cancel_once(task)
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        self._cancellable.discard(task)
        if not task.cancelled():
            # A job may fail after its caller has gone, which asyncio would print as a bug.
            task.exception()


def _cancel_once(task: asyncio.Task[Any]) -> None:
    # A second cancellation would cut short the clean-up that the first one began.
    if not task.cancelling():
        task.cancel()


async def in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """Works like `asyncio.to_thread`, but waits for the thread to finish even when cancelled."""
    future = asyncio.get_running_loop().run_in_executor(None, function, *args)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.gather(future, return_exceptions=True)
        raise


async def is_set_within(event: asyncio.Event, seconds: float | None) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await event.wait()
    except TimeoutError:
        return False
    return True


async def wait_for_any(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
