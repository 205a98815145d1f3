"""Calls that end when the worker does.

Each kind of death needs its own guard. A killed worker closes its socket, which ends a call unless
waitForReady parks the retry. A frozen or cut-off worker needs keepalive. A stuck handler answers
pings, so it needs a deadline. A pod watch is often first with the news, and knows the reason.

The first two guards are channel options. This module applies the other two, and turns every
ending that brings no answer into WorkerLost.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Generator
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import grpc

from .durations import format_duration
from .loss import LOST, WorkerLost, cause_of
from .method import Method
from .policy import Policy

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Gone = Callable[[], Awaitable[str]]
"""Waits until the worker's pod is gone, and returns the reason. Each call invokes it anew."""

_CLOCK_SLACK = 1.0
"""gRPC starts a call's clock before we do, so its deadline may pass this much before ours."""


class Pending(Protocol[T_co]):
    """A gRPC call, or a task."""

    def __await__(self) -> Generator[Any, None, T_co]: ...
    def cancel(self) -> bool: ...


class Guard:
    """Owns one call. It cancels the call when the pod goes, and when the block is left."""

    def __init__(self, method: str, call: Pending[Any], gone: Gone | None) -> None:
        self._method = method
        self._call = call
        self._watch = asyncio.create_task(_until(gone))
        self._watch.add_done_callback(lambda _: call.cancel())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._call.cancel()
        self._watch.cancel()
        await asyncio.gather(self._watch, return_exceptions=True)

    async def wait(self, answer: Awaitable[T], timeout: float | None) -> T:
        """Awaits in the caller's own task, so that a stack dump shows where the call is parked."""
        task = asyncio.current_task()
        assert task is not None
        cancellations, clock = task.cancelling(), asyncio.get_running_loop().time
        began = clock()
        try:
            async with asyncio.timeout(timeout):
                return await answer
        except TimeoutError as error:
            raise self._deadline_exceeded(timeout) from error
        except grpc.aio.AioRpcError as error:
            # Any earlier, it is the service config's timeout or the worker's own answer.
            is_due = timeout is not None and clock() - began > timeout - _CLOCK_SLACK
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED and is_due:
                raise self._deadline_exceeded(timeout) from error
            if error.code() in LOST:
                raise WorkerLost(self._method, error.code().name, cause_of(error)) from error
            raise
        except asyncio.CancelledError:
            # gRPC also raises this when only the call was cancelled, and not the caller's task.
            if task.cancelling() > cancellations:
                raise
            if self._watch.done():
                raise WorkerLost(self._method, "POD_WATCH", self._watch.result()) from None
            cause = "the call was cancelled on our side"
            raise WorkerLost(self._method, "CANCELLED", cause) from None

    def _deadline_exceeded(self, timeout: float | None) -> WorkerLost:
        cause = "no answer by the deadline"
        if timeout is not None:
            cause += f" of {format_duration(timeout)}"
        return WorkerLost(self._method, "DEADLINE_EXCEEDED", cause)


class GuardedChannel:
    """Stands in for the channel of a generated stub, and puts a Guard around each of its calls.

    A client interceptor could do this too, but grpc.aio runs interceptors in a task of their own,
    where a dump of the caller's stack does not reach. Interceptors are also fixed when a channel
    is made, so two calls on one channel could not have different pod watches.
    """

    def __init__(self, channel: grpc.aio.Channel, policy: Policy, gone: Gone | None) -> None:
        self._channel = channel
        self._policy = policy
        self._gone = gone
        self.methods: list[str] = []
        """The names of the methods that the stub has asked for."""

    def unary_unary(self, path: str, **options: Any) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, self._method(self._channel.unary_unary, path, options))

    def stream_unary(self, path: str, **options: Any) -> Callable[..., Awaitable[Any]]:
        return partial(
            self._call, self._method(self._channel.stream_unary, path, options, streams=True)
        )

    def unary_stream(self, path: str, **options: Any) -> Callable[..., AsyncIterator[Any]]:
        return partial(self._stream, self._method(self._channel.unary_stream, path, options))

    def stream_stream(self, path: str, **options: Any) -> Callable[..., AsyncIterator[Any]]:
        return partial(
            self._stream, self._method(self._channel.stream_stream, path, options, streams=True)
        )

    def _method(
        self, make: Callable[..., Any], path: str, options: dict[str, Any], *, streams: bool = False
    ) -> Method:
        method = Method(make, path, options, streams=streams)
        self.methods.append(method.name)
        return method

    async def _call(
        self, method: Method, request: Any, *, timeout: float | None = None, **options: Any
    ) -> Any:
        if timeout is None:
            timeout = self._policy.deadline_for(method.name)
        with method.serializing(request) as request:
            call = method.start(request, timeout=timeout, **options)
            async with Guard(method.name, call, self._gone) as guard:
                return await guard.wait(call, timeout)

    async def _stream(
        self, method: Method, request: Any, *, timeout: float | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        if timeout is None:
            timeout = self._policy.deadline_for(method.name)
        with method.serializing(request) as request:
            call = method.start(request, timeout=timeout, **options)
            async with Guard(method.name, call, self._gone) as guard:
                while True:
                    # gRPC enforces the deadline of the whole stream, and this limits each silence.
                    message = await guard.wait(self._next_message(method.name, call), None)
                    if message is grpc.aio.EOF:
                        return
                    yield message

    async def _next_message(self, method: str, call: AsyncIterable[Any]) -> Any:
        limit = self._policy.stream_idle_timeout
        try:
            async with asyncio.timeout(limit):
                return await anext(aiter(call), grpc.aio.EOF)
        except TimeoutError:
            cause = f"no message for {format_duration(limit or 0)}"
            raise WorkerLost(method, "DEADLINE_EXCEEDED", cause) from None


async def _until(gone: Gone | None) -> str:
    if gone is None:
        return await asyncio.Future[str]()  # Nothing completes this future.
    return str(await gone())
