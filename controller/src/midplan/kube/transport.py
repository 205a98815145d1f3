"""One HTTP exchange with the API server, with every way of failing turned into an ApiError."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from midplan.kube.credentials import CredentialSource
from midplan.kube.errors import ApiError, Unavailable, Unreachable, error_from

MAX_LINE = 64 * 2**20  # a valid ConfigMap can pass 4 MiB once escaped as JSON


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Mapping[str, str] = field(default_factory=dict)
    body: object = field(default=None, repr=False)
    content_type: str = "application/json"
    accept: str = "application/json"


class Transport:
    def __init__(self, session: aiohttp.ClientSession, credentials: CredentialSource) -> None:
        self._session = session
        self._credentials = credentials
        self.on_response: Callable[[str, str, str], None] = lambda code, method, host: None

    @asynccontextmanager
    async def open(self, request: Request, timeout: float) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response. `timeout` bounds the wait for it, and each read of its body."""
        credentials = await self._credentials.get()
        url = URL(f"{credentials.server}{request.path}?{urlencode(request.query)}", encoded=True)
        headers = {"Accept": request.accept, "Content-Type": request.content_type}
        if credentials.authorization:
            headers["Authorization"] = credentials.authorization
        response = None
        try:
            async with asyncio.timeout(timeout):
                response = await self._session.request(
                    request.method,
                    url,
                    data=None if request.body is None else json.dumps(request.body).encode(),
                    headers=headers,
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name,
                    proxy=credentials.proxy,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=None, sock_read=timeout),
                )
            async with response:
                self.on_response(str(response.status), request.method, url.raw_authority)
                if response.status >= 300:
                    raise await self._refusal(response)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            if response is None:
                self.on_response("<error>", request.method, url.raw_authority)
            cause = f"silent for {timeout:.3g}s" if isinstance(error, TimeoutError) else error
            kind = Unreachable if isinstance(error, aiohttp.ClientConnectorError) else Unavailable
            raise kind(0, f"{request.method} {request.path}: {cause}") from None

    async def _refusal(self, response: aiohttp.ClientResponse) -> ApiError:
        text = await response.text(errors="replace")
        try:
            body = dict(json.loads(text))
        except (ValueError, TypeError):  # a load balancer's plain-text 503, say
            body = {"message": f"HTTP {response.status}: {text[:200].strip()}"}
        if response.status == 401:
            self._credentials.expire()
        wait = response.headers.get("Retry-After", "")
        return error_from(response.status, body, float(wait) if wait.isdecimal() else 0.0)


async def lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The body's complete lines. aiohttp's own reader refuses long ones."""
    pending = bytearray()
    async for chunk in response.content.iter_any():
        *complete, rest = chunk.split(b"\n")
        if complete:
            complete[0] = bytes(pending) + complete[0]
            pending.clear()
        pending += rest
        if len(pending) > MAX_LINE:
            raise ApiError(0, f"a watch event is over the limit of {MAX_LINE >> 20} MiB")
        for line in complete:
            if line:
                yield line
