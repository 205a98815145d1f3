"""Dialling one worker, and waiting until it serves."""

import asyncio
import functools
import json
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from .calls import Gone, Guard, GuardedChannel, Pending
from .durations import format_duration
from .loss import LOST, WorkerLost, cause_of
from .policy import Keepalive, Policy

T = TypeVar("T")

_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Endpoint:
    """Where the worker is, the name in its certificate, and our own credentials in PEM."""

    host: str
    port: int
    server_name: str
    ca: bytes = field(repr=False)
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)
    tls: bool = True

    @classmethod
    def insecure(cls, host: str, port: int) -> Self:
        """An endpoint without TLS, for a worker whose traffic a service mesh protects."""
        return cls(host, port, "", b"", b"", b"", tls=False)

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Link:
    """A channel to one worker, under one policy. Calls made on `channel` itself have no Guard."""

    def __init__(self, channel: grpc.aio.Channel, endpoint: Endpoint, policy: Policy) -> None:
        self.channel = channel
        self.endpoint = endpoint
        self.policy = policy

    def state(self) -> str:
        return self.channel.get_state().name

    def stub(self, stub_class: Callable[[grpc.aio.Channel], T], *, gone: Gone | None = None) -> T:
        """A generated stub whose calls raise WorkerLost, or else the worker's own AioRpcError."""
        guarded = GuardedChannel(self.channel, self.policy, self._pod_watch(gone))
        stub = stub_class(cast(grpc.aio.Channel, guarded))
        # This is not an error, because the name may be a method of the worker's other service.
        for name, meant in self.policy.misspelled_deadlines(guarded.methods).items():
            message = f"the deadline for {name} is unused, because this stub has no such method"
            warnings.warn(f"{message}. Did you mean {meant}?", stacklevel=2)
        return stub

    async def call(
        self,
        method: str,
        start: Callable[[float | None], Pending[T]],
        *,
        gone: Gone | None = None,
        timeout: float | None = None,
    ) -> T:
        """Guards `start(timeout)`, a call with one reply that was not made through `stub`."""
        gone = self._pod_watch(gone)
        if timeout is None:
            timeout = self.policy.deadline_for(method)
        call = start(timeout)
        async with Guard(method, call, gone) as guard:
            if not hasattr(call, "__await__"):
                raise TypeError(f"{method} streams its replies. Call it through link.stub()")
            return await guard.wait(call, timeout)

    async def ready(self, timeout: float, gone: Gone | None = None) -> None:
        """Waits for a healthy worker, so that calls can fail fast without racing its start."""
        waiting = asyncio.create_task(self._until_serving(timeout))
        async with Guard("Health", waiting, gone) as guard:
            await guard.wait(waiting, None)

    def _pod_watch(self, gone: Gone | None) -> Gone | None:
        if gone and not self.policy.pod_watch:
            message = f"gone= is ignored, because policy {self.policy.name} has pod_watch off"
            warnings.warn(f"{message}. Set pod_watch=True, or leave gone= out", stacklevel=3)
            return None
        return gone

    async def _until_serving(self, timeout: float) -> None:
        problem = f"nothing answers at {self.endpoint.address}"
        try:
            async with asyncio.timeout(timeout):
                # If gRPC found the port closed, it would back off and notice the worker late.
                # Shortening its backoff instead would make a parked call spin.
                while not await self._port_is_open():
                    await asyncio.sleep(_POLL_SECONDS)
                problem = "the port is open, but the worker is silent"
                while problem := await self._health_problem():
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            cause = f"not ready within {format_duration(timeout)}: {problem}"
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

    async def _health_problem(self) -> str:
        """Why the worker is not serving yet, or "" if it is. Raises if waiting cannot help."""
        health: Any = health_pb2_grpc.HealthStub(self.channel)
        try:
            # With waitForReady, a failure to connect would never be reported.
            reply = await health.Check(health_pb2.HealthCheckRequest(), wait_for_ready=False)
        except grpc.aio.AioRpcError as error:
            cause = cause_of(error)
            if error.code() not in LOST:
                cause = f"its health check answers {error.code().name}: {cause}"
                raise WorkerLost("Health", "UNAVAILABLE", cause) from error
            if cause.startswith("TLS"):
                raise WorkerLost("Health", "UNAVAILABLE", cause) from error
            if self.endpoint.tls and cause == "the worker closed the connection":
                # TLS 1.3 tells a client no more than this when its certificate is refused.
                return f"{cause}, as when TLS refuses our certificate"
            return cause
        status = health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)
        return "" if status == "SERVING" else f"the worker reports {status}"


@asynccontextmanager
async def dial(endpoint: Endpoint, policy: Policy | None = None) -> AsyncIterator[Link]:
    """Opens a channel, by default under the hardened policy. Leaving the block ends its calls."""
    policy = policy or Policy.preset("hardened")
    _keep_grpc_running()
    options = list(channel_options(endpoint, policy).items())
    if endpoint.tls:
        credentials = grpc.ssl_channel_credentials(endpoint.ca, endpoint.key, endpoint.certificate)
        channel = grpc.aio.secure_channel(endpoint.address, credentials, options)
    else:
        channel = grpc.aio.insecure_channel(endpoint.address, options)
    async with channel:
        # gRPC raises nothing for a bad config. It fails each call, which looks like failing fast.
        if channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE:
            fix = "Save it as JSON, and run `midplan lint` on the file"
            raise ValueError(f"gRPC rejects the service config of policy {policy.name}. {fix}")
        yield Link(channel, endpoint, policy)


def channel_options(endpoint: Endpoint, policy: Policy) -> dict[str, int | str]:
    options: dict[str, int | str] = {
        "grpc.service_config": json.dumps(policy.service_config),
        # Despite its name, this is the connect timeout.
        "grpc.min_reconnect_backoff_ms": _milliseconds(policy.connect_timeout),
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 1000,
        # Pod IPs are reused, and a shared pool hands a dead pod's backoff to its successor.
        "grpc.use_local_subchannel_pool": 1,
        # Otherwise `https_proxy` captures the channel, even to a loopback address.
        "grpc.enable_http_proxy": 0,
    }
    if endpoint.tls:
        options["grpc.ssl_target_name_override"] = endpoint.server_name
    if policy.keepalive:
        options |= _keepalive_options(policy.keepalive)
    return options


def server_options(policy: Policy) -> list[tuple[str, int]]:
    """Options for the worker's `grpc.aio.server`. With them it accepts the pings of a client that
    has this policy, and pings back, so that it cancels a handler whose caller has vanished."""
    if not policy.keepalive:
        return []
    options = _keepalive_options(policy.keepalive)
    # By default, a server drops a client that pings more often than every five minutes.
    options["grpc.http2.min_ping_interval_without_data_ms"] = options["grpc.keepalive_time_ms"] // 2
    return list(options.items())


def _keepalive_options(keepalive: Keepalive) -> dict[str, int]:
    return {
        "grpc.keepalive_time_ms": _milliseconds(keepalive.time),
        "grpc.keepalive_timeout_ms": _milliseconds(keepalive.timeout),
        # Without these two, an unanswered ping waits a minute and a quiet call stops pinging.
        "grpc.http2.ping_timeout_ms": _milliseconds(keepalive.timeout),
        "grpc.http2.max_pings_without_data": 0,
    }


@functools.cache
def _keep_grpc_running() -> None:
    # gRPC shuts down with its last channel. If an upload to a frozen peer was cancelled just
    # before, that shutdown blocks the event loop for good.
    grpc.aio.init_grpc_aio()


def _milliseconds(seconds: float) -> int:
    return min(round(seconds * 1000), 2**31 - 1)
