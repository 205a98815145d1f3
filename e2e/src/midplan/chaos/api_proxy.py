"""A proxy in front of the real API server that fails chosen calls in the ways real ones fail.

    async with api_proxy(cluster) as proxy, connect(proxy.kubeconfig) as kube:
        lost = proxy.inject(ApiFault.COMMIT_THEN_FAIL, lambda call: call.method == "POST", times=1)
        await kube.create(...)
        assert lost.hits == 1

A caller's own bearer token is passed on, so RBAC applies to it. Only the token in
`proxy.kubeconfig` is exchanged for the cluster's credentials, and a caller with none is refused.
"""

import asyncio
import base64
import json
import secrets
import socket
import ssl
import struct
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import NoReturn

import aiohttp
from aiohttp import web
from yarl import URL

from midplan.base.pki import Authority
from midplan.cluster.interface import Cluster
from midplan.cluster.kubeconfig import render_kubeconfig
from midplan.kube import Json
from midplan.kube.credentials import CredentialSource

_RETRY_AFTER = 1
_UPSTREAM_TIMEOUT = 90.0  # This is longer than the API server's own limit on a request.
_FORWARDED_HEADERS = ("Accept", "Content-Type", "Retry-After", "User-Agent")
_RPC_UNAVAILABLE = "rpc error: code = Unavailable desc = error reading from server: EOF"
_ETCD_TIMEOUT = "etcdserver: request timed out"


class ApiFault(StrEnum):
    NONE = "none"
    """Nothing fails, and the calls are only counted."""
    THROTTLE = "throttle"
    """The call is answered with 429 and `Retry-After: 1`."""
    PLAIN_503 = "plain-503"
    RPC_UNAVAILABLE = "rpc-unavailable"
    ETCD_TIMEOUT = "etcd-timeout"
    RESET = "reset"
    SILENCE = "silence"
    COMMIT_THEN_FAIL = "commit-then-fail"
    FAIL_THEN_COMMIT = "fail-then-commit"
    """The call is held back until `Injection.commit`."""
    GONE_STATUS = "gone-status"
    """A new watch is answered with 410. This fault and GONE_EVENT affect no other call."""
    GONE_EVENT = "gone-event"
    CLOSE_WATCHES = "close-watches"
    """This fault and SILENCE_WATCHES affect only the watches that are open at the injection."""
    SILENCE_WATCHES = "silence-watches"


_ON_NEW_WATCHES = (ApiFault.GONE_STATUS, ApiFault.GONE_EVENT)
_ON_OPEN_WATCHES = (ApiFault.CLOSE_WATCHES, ApiFault.SILENCE_WATCHES)


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    query: Mapping[str, str]
    body: str = field(repr=False)
    accept: str = ""

    @property
    def watch(self) -> bool:
        return self.query.get("watch") in ("true", "1")


class Injection:
    def __init__(self, fault: ApiFault, when: Callable[[Call], object], times: int | None) -> None:
        self.fault = fault
        self.hits = 0
        self._when = when
        self._times = times
        self._held: list[Callable[[], Awaitable[int]]] = []

    def clear(self) -> None:
        """Lets later calls pass. A call that has already been silenced stays silent."""
        self._times = 0

    async def commit(self) -> list[int]:
        """Forwards the calls that FAIL_THEN_COMMIT held back, and returns their HTTP statuses."""
        held, self._held = self._held, []
        return [await send() for send in held]

    def _try_hit(self, call: Call) -> bool:
        used_up = self._times is not None and self.hits >= self._times
        if used_up or (self.fault in _ON_NEW_WATCHES and not call.watch) or not self._when(call):
            return False
        self.hits += 1
        return True


@dataclass
class _Stream:
    call: Call
    deadline: asyncio.Timeout
    cut_by: ApiFault | None = None


class _Upstream:
    """Forwards requests to the real API server."""

    def __init__(self, session: aiohttp.ClientSession, credentials: CredentialSource) -> None:
        self.admin_token = secrets.token_urlsafe()
        self._session = session
        self._credentials = credentials
        self._no_certificate: ssl.SSLContext | None = None

    @asynccontextmanager
    async def open(
        self, request: web.BaseRequest, body: bytes
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        admin, token = await self._credentials.get(), _bearer(request)
        authorization, tls = admin.authorization, admin.tls
        if not secrets.compare_digest(token.encode(errors="replace"), self.admin_token.encode()):
            authorization, tls = f"Bearer {token}", self._without_certificate(admin.tls)
        headers = _forwarded_headers(request.headers)
        async with asyncio.timeout(_UPSTREAM_TIMEOUT):
            response = await self._session.request(
                request.method,
                URL(admin.server + request.rel_url.raw_path_qs, encoded=True),
                data=body or None,
                headers=headers | ({"Authorization": authorization} if authorization else {}),
                ssl=tls,
                server_hostname=admin.server_name,
                allow_redirects=False,
            )
        async with response:
            yield response

    async def send(self, request: web.BaseRequest, body: bytes) -> int:
        async with self.open(request, body) as response:
            return response.status

    def _without_certificate(self, admin: ssl.SSLContext) -> ssl.SSLContext:
        """Returns a TLS context that has no client certificate.

        The API server prefers a certificate to a token, so the admin's would bypass the caller's
        RBAC.
        """
        if self._no_certificate is None:
            self._no_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._no_certificate.load_verify_locations(cadata=b"".join(admin.get_ca_certs(True)))
        return self._no_certificate


class ApiProxy:
    """A running proxy, into which faults can be injected. `api_proxy` creates it."""

    def __init__(self, upstream: _Upstream, url: str, authority: bytes, folder: Path) -> None:
        self.url = url
        self._upstream = upstream
        self.authority = authority
        self._injections: list[Injection] = []
        self._streams: list[_Stream] = []
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(self.kubeconfig_text(upstream.admin_token))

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
        if injection.fault not in _ON_OPEN_WATCHES:
            self._injections.append(injection)
            return injection
        for stream in self._streams:
            if stream.call.watch and not stream.cut_by and injection._try_hit(stream.call):
                stream.cut_by = injection.fault
                stream.deadline.reschedule(0)
        return injection

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not _bearer(request):
            return _failure(401, "Unauthorized", "the fault proxy wants a bearer token")
        body = await request.content.read()
        text, accept = body.decode(errors="replace"), request.headers.get("Accept", "")
        call = Call(request.method, request.path, request.query, text, accept)
        injection = self._injection_for(call)
        try:
            match injection:
                case None:
                    return await self._forward(request, body, call)
                case Injection(fault=ApiFault.RESET):
                    return _reset(request)
                case Injection(fault=ApiFault.SILENCE):
                    await _until_the_caller_leaves()
                case Injection(fault=ApiFault.COMMIT_THEN_FAIL):
                    await self._upstream.send(request, body)
                case Injection(fault=ApiFault.FAIL_THEN_COMMIT):
                    injection._held.append(partial(self._upstream.send, request, body))
        except (aiohttp.ClientError, OSError):
            # The real server failed, and the caller sees that as a reset connection.
            return _reset(request)
        return _answer(injection.fault)

    def _injection_for(self, call: Call) -> Injection | None:
        for counter in self._injections:
            if counter.fault is ApiFault.NONE:
                counter._try_hit(call)
        faults = (each for each in self._injections if each.fault is not ApiFault.NONE)
        return next((each for each in faults if each._try_hit(call)), None)

    async def _forward(
        self, request: web.BaseRequest, body: bytes, call: Call
    ) -> web.StreamResponse:
        async with self._upstream.open(request, body) as answer:
            response = web.StreamResponse(
                status=answer.status, headers=_forwarded_headers(answer.headers)
            )
            await response.prepare(request)
            # The proxy sets no limit on a stream, because the caller has its own.
            stream = _Stream(call, asyncio.timeout(None))
            self._streams.append(stream)
            try:
                async with stream.deadline:
                    async for chunk in answer.content.iter_any():
                        await response.write(chunk)
            except TimeoutError:
                if not stream.cut_by:
                    raise
            finally:
                self._streams.remove(stream)
        if stream.cut_by is ApiFault.SILENCE_WATCHES:
            await _until_the_caller_leaves()
        return response


@asynccontextmanager
async def api_proxy(cluster: Cluster) -> AsyncIterator[ApiProxy]:
    """Runs a proxy over HTTPS, on a free port of the address at which pods reach this machine."""
    host, authority = cluster.host_address, Authority.create("midplan-api-proxy")
    with (
        tempfile.TemporaryDirectory(prefix="midplan-proxy-") as folder,
        socket.create_server((host, 0)) as listener,
    ):
        hosts = sorted({host, cluster.advertised_address})
        pair = authority.issue("midplan-api-proxy", server=True, hosts=hosts)
        (pem := Path(folder, "server.pem")).write_bytes(pair.certificate + pair.key)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pem)
        credentials = CredentialSource(cluster.kubeconfig, None)
        async with aclosing(credentials), _session() as session:
            upstream = _Upstream(session, credentials)
            url = f"https://{host}:{listener.getsockname()[1]}"
            proxy = ApiProxy(upstream, url, authority.certificate, Path(folder))
            server = web.Server(proxy._handle, handler_cancellation=True, access_log=None)
            runner = web.ServerRunner(server, shutdown_timeout=0.01)
            await runner.setup()
            try:
                await web.SockSite(runner, listener, ssl_context=tls).start()
                yield proxy
            finally:
                await runner.cleanup()


def _session() -> AbstractAsyncContextManager[aiohttp.ClientSession]:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        skip_auto_headers=["Accept-Encoding", "Content-Type"],
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _bearer(request: web.BaseRequest) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    # Impersonation headers must be forwarded, or the call would run with the caller's own rights.
    names = [
        *_FORWARDED_HEADERS,
        *(name for name in headers if name.lower().startswith("impersonate-")),
    ]
    return {name: headers[name] for name in names if name in headers}


def _answer(fault: ApiFault) -> web.Response:
    match fault:
        case ApiFault.THROTTLE:
            response = _failure(429, "TooManyRequests", "Too many requests, try again later.")
            response.headers["Retry-After"] = str(_RETRY_AFTER)
            return response
        case ApiFault.PLAIN_503:
            return web.Response(status=503, text="no healthy upstream\n")
        case ApiFault.RPC_UNAVAILABLE:
            return _failure(500, "", _RPC_UNAVAILABLE)
        case ApiFault.GONE_STATUS:
            return _failure(410, "Expired", "too old resource version")
        case ApiFault.GONE_EVENT:
            event = {"type": "ERROR", "object": _status(410, "Expired", "too old resource version")}
            return web.json_response(text=json.dumps(event) + "\n")
        case _:  # COMMIT_THEN_FAIL and FAIL_THEN_COMMIT also answer with the etcd timeout.
            return _failure(500, "", _ETCD_TIMEOUT)


def _status(code: int, reason: str, message: str) -> Json:
    status = {"kind": "Status", "apiVersion": "v1", "status": "Failure"}
    return status | {"code": code, "reason": reason, "message": message}


def _failure(code: int, reason: str, message: str) -> web.Response:
    return web.json_response(_status(code, reason, message), status=code)


def _reset(request: web.BaseRequest) -> web.Response:
    if transport := request.transport:
        if connection := transport.get_extra_info("socket"):
            # A linger time of 0 makes the close send RST instead of FIN.
            no_linger = struct.pack("ii", 1, 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        transport.abort()
    return web.Response()


async def _until_the_caller_leaves() -> NoReturn:
    """Blocks until the server cancels the handler, as the connection closes or the proxy stops."""
    await asyncio.Event().wait()
    raise AssertionError("nothing sets that event")
