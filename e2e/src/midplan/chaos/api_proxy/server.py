"""What the proxy does with each call: a tap may take it, a fault may hit it, or it is passed on."""

import asyncio
import base64
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

import aiohttp
from aiohttp import web

from midplan.chaos.api_proxy.calls import RESET, Call, Reply, failure
from midplan.chaos.api_proxy.injections import REPLIES, ApiFault, Injection
from midplan.chaos.api_proxy.upstream import Upstream, end_to_end
from midplan.cluster.kubeconfig import render_kubeconfig

Send = Callable[[Call], Awaitable[Reply]]


class Tap(Protocol):
    """Follows the calls of one operator."""

    def sees(self, call: Call) -> bool: ...

    async def intercept(self, call: Call, send: Send) -> Reply | None:
        """Returns the reply that the caller is to get, or None to have the call passed on."""

    def passed(self, call: Call, status: int) -> None:
        """This is told the status of each call that was passed on."""


@dataclass
class Lag:
    when: Callable[[Call], object]
    chunks: int = 0
    """The number of times that a watch had something to show, and was held."""
    over: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Stream:
    call: Call
    deadline: asyncio.Timeout
    cut_by: ApiFault | None = None


class ApiProxy:
    """A running proxy, into which faults can be injected."""

    def __init__(self, upstream: Upstream, address: tuple[str, int], kubeconfig: Path) -> None:
        host, self.port = address
        self.url, self.kubeconfig = f"https://{host}:{self.port}", kubeconfig
        self.authority = b""
        """The certificate of the proxy's own CA, if it has one."""
        self.taps: list[Tap] = []
        self._upstream = upstream
        self._injections: list[Injection] = []
        self._streams: list[_Stream] = []
        self._lags: list[Lag] = []

    def kubeconfig_text(self, token: str) -> str:
        authority = base64.b64encode(self.authority).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        return render_kubeconfig(cluster, {"token": token}, "default")

    @property
    def watches(self) -> list[Call]:
        """The watches that are open and still being forwarded."""
        return [stream.call for stream in self._streams if stream.call.watch and not stream.cut_by]

    def inject(
        self,
        fault: ApiFault,
        when: Callable[[Call], object] = lambda _: True,
        times: int | None = None,
    ) -> Injection:
        """Fails the next `times` calls that `when` matches, or all of them if `times` is None.

        If several faults match a call, the oldest one applies.
        """
        injection = Injection(ApiFault(fault), when, times)
        if injection.fault not in (ApiFault.CLOSE_WATCHES, ApiFault.SILENCE_WATCHES):
            self._injections.append(injection)
            return injection
        for stream in self._streams:
            if stream.call.watch and not stream.cut_by and injection.try_hit(stream.call):
                stream.cut_by = injection.fault
                stream.deadline.reschedule(0)
        return injection

    @contextmanager
    def lagging(self, when: Callable[[Call], object]) -> Iterator[Lag]:
        """The watches that `when` matches show nothing during the block, and then catch up."""
        self._lags.append(lag := Lag(when))
        try:
            yield lag
        finally:
            self._lags.remove(lag)
            lag.over.set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        content, target = await request.content.read(), request.rel_url.raw_path_qs
        call = Call(request.method, request.path, request.query, target, request.headers, content)
        tap = next((tap for tap in self.taps if tap.sees(call)), None)
        try:
            reply = await tap.intercept(call, self._upstream.send) if tap else None
            reply = reply or await self._injected(call)
            if not reply and "Upgrade" in call.headers and request.transport:
                await self._upstream.tunnel(call, request.transport)
                return web.Response()
            if not reply:
                return await self._forward(request, call, tap)
        except (aiohttp.ClientError, OSError):
            reply = RESET  # The real server failed, and the caller sees that as a reset connection.
        if reply is RESET:
            _reset(request)
        return web.Response(status=reply.status or 502, body=reply.content, headers=reply.headers)

    async def _injected(self, call: Call) -> Reply | None:
        if self._upstream.admin_token and not call.token:
            return failure(401, "Unauthorized", "the fault proxy wants a bearer token")
        for counter in self._injections:
            if counter.fault is ApiFault.NONE:
                counter.try_hit(call)
        faults = (each for each in self._injections if each.fault is not ApiFault.NONE)
        if not (injection := next((each for each in faults if each.try_hit(call)), None)):
            return None
        match injection.fault:
            case ApiFault.SILENCE:
                await _until_the_caller_leaves()
            case ApiFault.FAIL_THEN_COMMIT:
                injection.held.append(partial(self._upstream.send, call))
            case ApiFault.COMMIT_THEN_FAIL:
                if (reply := await self._upstream.send(call)).status >= 300:
                    injection.hits -= 1
                    return reply
        return REPLIES[injection.fault]

    async def _forward(
        self, request: web.BaseRequest, call: Call, tap: Tap | None
    ) -> web.StreamResponse:
        async with self._upstream.open(call) as answer:
            if tap:
                tap.passed(call, answer.status)
            response = web.StreamResponse(status=answer.status, headers=end_to_end(answer.headers))
            await response.prepare(request)
            # The proxy sets no limit on a stream, because the caller has its own.
            stream = _Stream(call, asyncio.timeout(None))
            self._streams.append(stream)
            try:
                async with stream.deadline:
                    async for chunk in answer.content.iter_any():
                        for lag in [lag for lag in self._lags if call.watch and lag.when(call)]:
                            lag.chunks += 1
                            await lag.over.wait()
                        await response.write(chunk)
            except TimeoutError:
                if not stream.cut_by:
                    raise
            finally:
                self._streams.remove(stream)
        if stream.cut_by is ApiFault.SILENCE_WATCHES:
            await _until_the_caller_leaves()
        return response


def _reset(request: web.BaseRequest) -> None:
    if transport := request.transport:
        if connection := transport.get_extra_info("socket"):
            # A linger time of 0 makes the close send RST instead of FIN.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()


async def _until_the_caller_leaves() -> None:
    """Blocks until the server cancels the handler, as the connection closes or the proxy stops."""
    await asyncio.Event().wait()
