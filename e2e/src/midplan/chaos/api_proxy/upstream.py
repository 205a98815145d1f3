"""Passes calls on to the real API server, with their bytes and their headers as they came."""

import asyncio
import secrets
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, suppress
from pathlib import Path

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from midplan.chaos.api_proxy.calls import Call, Reply
from midplan.kube.credentials import Credentials, CredentialSource

LONGEST_LINE = 2**20
"""The API server has the same limit on a request's head."""
_TIMEOUT = 90.0  # This is longer than the API server's own limit on a request.
_OF_ONE_HOP = ("connection", "content-length", "expect", "host", "keep-alive", "transfer-encoding")


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in _OF_ONE_HOP])


class Upstream:
    def __init__(
        self, session: aiohttp.ClientSession, admin: Credentials, admin_token: str | None
    ) -> None:
        self.admin_token = admin_token
        self._session, self._admin = session, admin
        # The API server prefers a certificate to a token, so the admin's would bypass the caller's
        # RBAC.
        self._no_certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._no_certificate.load_verify_locations(cadata=b"".join(admin.tls.get_ca_certs(True)))

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[aiohttp.ClientResponse]:
        headers, tls = self._identity(call)
        async with asyncio.timeout(_TIMEOUT):
            response = await self._session.request(
                call.method,
                URL(self._admin.server + call.target, encoded=True),
                data=call.content or None,
                headers=headers,
                ssl=tls,
                server_hostname=self._admin.server_name,
                allow_redirects=False,
            )
        async with response:
            yield response

    async def send(self, call: Call) -> Reply:
        async with asyncio.timeout(_TIMEOUT), self.open(call) as response:
            return Reply(response.status, await response.read(), end_to_end(response.headers))

    async def tunnel(self, call: Call, caller: asyncio.Transport) -> None:
        """Sends a call that asks for an upgrade, and then copies bytes until either side closes.

        This carries exec and port-forward, over WebSocket and SPDY alike. The tunnel has no
        deadline, because its caller has its own.
        """
        server, (headers, tls) = URL(self._admin.server), self._identity(call)
        headers.update(Host=server.raw_authority, Connection="Upgrade")
        headers["Content-Length"] = str(len(call.content))
        lines = [f"{call.method} {call.target} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        async with asyncio.timeout(_TIMEOUT):
            from_server, to_server = await asyncio.open_connection(
                server.host, server.port, ssl=tls, server_hostname=self._admin.server_name
            )
        from_caller, http = asyncio.StreamReader(), caller.get_protocol()
        raw = asyncio.StreamReaderProtocol(from_caller)
        caller.set_protocol(raw)
        raw.connection_made(caller)
        to_caller = asyncio.StreamWriter(caller, raw, from_caller, asyncio.get_running_loop())
        to_server.write("\r\n".join(lines).encode(errors="surrogateescape") + call.content)
        try:
            async with asyncio.TaskGroup() as both_ways:
                both_ways.create_task(_copy(from_caller, to_server))
                both_ways.create_task(_copy(from_server, to_caller))
        finally:
            http.connection_lost(None)  # The HTTP server has not heard of this connection's end.

    def _identity(self, call: Call) -> tuple[CIMultiDict[str], ssl.SSLContext]:
        headers, token = end_to_end(call.headers), call.token.encode(errors="replace")
        if not (self.admin_token and secrets.compare_digest(token, self.admin_token.encode())):
            return headers, self._no_certificate
        del headers["Authorization"]
        if self._admin.authorization:
            headers["Authorization"] = self._admin.authorization
        return headers, self._admin.tls


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while chunk := await source.read(2**16):
            sink.write(chunk)
            await sink.drain()


@asynccontextmanager
async def open_upstream(kubeconfig: Path, admin_token: str | None) -> AsyncIterator[Upstream]:
    async with aclosing(CredentialSource(kubeconfig, None)) as credentials:
        admin = await credentials.get()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        max_line_size=LONGEST_LINE,
        max_field_size=LONGEST_LINE,
    ) as session:
        yield Upstream(session, admin, admin_token)
