"""A channel to one worker, and calls on it that end when the worker does.

Each kind of death needs its own guard. A killed worker closes its socket, which ends a call unless
waitForReady parks the retry. A frozen or cut-off worker needs keepalive. A stuck handler answers
pings, and needs a deadline. A pod watch is often first with the news, and knows the reason.
"""

import asyncio
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from midplan.base.durations import format_duration
from midplan.base.errors import UsageError
from midplan.link.loss import LOST, WorkerLost, cause_of
from midplan.link.policy import Policy

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Gone = Callable[[], Awaitable[str]]
"""Waits until the worker's pod is gone, and returns why."""

_POLL = 0.01


class Pending(Protocol[T_co]):
    """A gRPC call, or a task."""

    def __await__(self) -> Generator[Any, None, T_co]: ...
    def cancel(self) -> bool: ...


@dataclass(frozen=True)
class Endpoint:
    """Where the worker is, the name in its certificate, and our own credentials in PEM."""

    host: str
    port: int
    server_name: str
    ca: bytes = field(repr=False)
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Link:
    def __init__(self, channel: grpc.aio.Channel, endpoint: Endpoint, policy: Policy) -> None:
        self.channel = channel
        self.endpoint = endpoint
        self.policy = policy

    def state(self) -> str:
        return self.channel.get_state().name

    async def call(
        self,
        method: str,
        start: Callable[[float | None], Pending[T]],
        *,
        gone: Gone | None = None,
        timeout: float | None = None,
    ) -> T:
        """Awaits `start(deadline)`. Raises WorkerLost, or the worker's own AioRpcError.

        `start` must not pass `wait_for_ready`, which would override the service config.
        """
        if timeout is None:
            timeout = self.policy.deadline_for(method)
        try:
            return await _watched(method, start(timeout), gone if self.policy.pod_watch else None)
        except grpc.aio.AioRpcError as error:
            if error.code() not in LOST:
                raise
            cause = cause_of(error)
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                cause = "no answer by the deadline"
                cause += f" of {format_duration(timeout)}" if timeout is not None else ""
            raise WorkerLost(method, error.code().name, cause) from error

    async def ready(self, timeout: float, gone: Gone | None = None) -> None:
        """Waits for a healthy worker, so that calls can fail fast without racing its start."""
        async with _owned(self._until_serving(timeout)) as waiting:
            await _watched("Health", waiting, gone)

    async def _until_serving(self, timeout: float) -> None:
        cause = f"nothing answers at {self.endpoint.address}"
        try:
            async with asyncio.timeout(timeout):
                # Left to find the port, gRPC would back off and be late. A backoff as short as
                # this poll would make a parked call spin.
                while not await self._port_is_open():
                    await asyncio.sleep(_POLL)
                cause = "the port is open, but the worker is silent"
                while cause := await self._ailment():
                    await asyncio.sleep(_POLL)
        except TimeoutError:
            cause = f"not ready within {format_duration(timeout)}: {cause}"
            raise WorkerLost("Health", "DEADLINE_EXCEEDED", cause) from None

    async def _port_is_open(self) -> bool:
        try:
            # A new pod's network may drop packets at first, and the kernel's own retries slow down.
            async with asyncio.timeout(1):
                transport, _ = await asyncio.get_running_loop().create_connection(
                    asyncio.Protocol, self.endpoint.host, self.endpoint.port
                )
        except OSError:
            return False
        transport.close()
        return True

    async def _ailment(self) -> str:
        """What is wrong with the worker, or nothing. Raises if waiting cannot cure it."""
        health: Any = health_pb2_grpc.HealthStub(self.channel)
        try:
            # waitForReady would hide the cause.
            reply = await health.Check(health_pb2.HealthCheckRequest(), wait_for_ready=False)
        except grpc.aio.AioRpcError as error:
            cause = cause_of(error)
            if error.code() not in LOST:
                cause = f"its health check answers {error.code().name}: {cause}"
            elif not cause.startswith("TLS"):
                # TLS 1.3 tells a client no more than this when its certificate is refused.
                hung_up = cause == "the worker closed the connection"
                return f"{cause}, as when TLS refuses our certificate" if hung_up else cause
            raise WorkerLost("Health", "UNAVAILABLE", cause) from error
        status = health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)
        return "" if status == "SERVING" else f"the worker reports {status}"


@asynccontextmanager
async def dial(endpoint: Endpoint, policy: Policy) -> AsyncIterator[Link]:
    """Opens a mutual-TLS channel, which connects on first use. Leaving ends the calls on it."""
    _keep_grpc_running()
    credentials = grpc.ssl_channel_credentials(endpoint.ca, endpoint.key, endpoint.certificate)
    options = list(channel_options(endpoint, policy).items())
    async with grpc.aio.secure_channel(endpoint.address, credentials, options) as channel:
        # gRPC raises nothing for a bad config. It fails each call, which looks like failing fast.
        if channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            raise UsageError(f"gRPC rejects the service config of policy {policy.name}. Lint it")
        yield Link(channel, endpoint, policy)


def channel_options(endpoint: Endpoint, policy: Policy) -> dict[str, int | str]:
    options: dict[str, int | str] = {
        "grpc.service_config": json.dumps(policy.service_config),
        "grpc.ssl_target_name_override": endpoint.server_name,
        # Despite its name, this is the connect timeout.
        "grpc.min_reconnect_backoff_ms": _milliseconds(policy.connect_timeout),
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 1000,
        # Pod IPs are reused, and a shared pool hands a dead pod's backoff to its successor.
        "grpc.use_local_subchannel_pool": 1,
        # Otherwise `https_proxy` captures the channel, even to a loopback address.
        "grpc.enable_http_proxy": 0,
    }
    if keepalive := policy.keepalive:
        options |= {
            "grpc.keepalive_time_ms": _milliseconds(keepalive.time),
            "grpc.keepalive_timeout_ms": _milliseconds(keepalive.timeout),
            # Without these two, an unanswered ping waits a minute and a quiet call stops pinging.
            "grpc.http2.ping_timeout_ms": _milliseconds(keepalive.timeout),
            "grpc.http2.max_pings_without_data": 0,
        }
    return options


async def _watched(method: str, call: Pending[T], gone: Gone | None) -> T:
    """Awaits the call in the caller's own task, so that a stack dump shows where it is parked."""
    task = asyncio.current_task()
    assert task is not None
    cancellations = task.cancelling()
    async with _owned(gone() if gone else asyncio.Event().wait()) as watch:
        watch.add_done_callback(lambda _: call.cancel())
        try:
            return await call
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, though nobody cancelled the task.
            if task.cancelling() > cancellations:
                raise
            if watch.done():
                raise WorkerLost(method, "POD_WATCH", str(watch.result())) from None
            raise WorkerLost(method, "CANCELLED", "the call was cancelled on our side") from None
        finally:
            call.cancel()


@asynccontextmanager
async def _owned(work: Awaitable[T]) -> AsyncIterator[asyncio.Future[T]]:
    """Runs `work` no longer than the block. A TaskGroup would wrap the block's errors."""
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


@functools.cache
def _keep_grpc_running() -> None:
    # gRPC shuts down with its last channel. If an upload to a frozen peer was cancelled just
    # before, that shutdown blocks the event loop for good.
    grpc.aio.init_grpc_aio()


def _milliseconds(seconds: float) -> int:
    return min(round(seconds * 1000), 2**31 - 1)
