"""What a worker is doing right now, for /debug/workers and for a shutdown that overruns."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from midplan.kube import Json, Key


@dataclass
class Activity:
    key: Key
    since: float
    call: str | None = None
    channel: Callable[[], str] | None = None

    def describe(self) -> Json:
        return {
            "key": str(self.key),
            "age_seconds": round(asyncio.get_running_loop().time() - self.since, 3),
            "call": self.call,
            "channel": self.channel and self.channel(),
        }


current: ContextVar[Activity | None] = ContextVar("activity", default=None)


@contextmanager
def doing(call: str, channel: Callable[[], str] | None = None) -> Iterator[None]:
    """Names the remote call that this reconcile is in, and how to read its channel's state."""
    activity = current.get() or Activity(Key("", ""), 0)  # outside a worker, nobody is looking
    before = activity.call, activity.channel
    activity.call, activity.channel = call, channel
    try:
        yield
    finally:
        activity.call, activity.channel = before


def await_stack(task: asyncio.Task[Any]) -> list[str]:
    """Outermost first. `Task.get_stack` gives only the first of these for a suspended task."""
    stack = []
    waiting: Any = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None) or getattr(waiting, "gi_frame", None):
        module = frame.f_globals.get("__name__", "?")
        stack.append(f"{module}:{frame.f_lineno} in {frame.f_code.co_qualname}")
        waiting = getattr(waiting, "cr_await", None) or getattr(waiting, "gi_yieldfrom", None)
    return stack
