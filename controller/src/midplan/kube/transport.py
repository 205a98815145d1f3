"""Makes one HTTP request to the API server, and turns every failure into an ApiError."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from urllib.parse import urlencode

import aiohttp
from aiohttp.http_exceptions import LineTooLong
from yarl import URL

from midplan.kube.credentials import CredentialSource
from midplan.kube.errors import ApiError, Unavailable, Unreachable, error_from

# aiohttp's default limit is too low: a valid ConfigMap can pass 4 MiB once it is escaped as JSON.
# The API server accepts requests of up to 3 MiB, and escaping makes them at most six times as long.
MAX_LINE = 32 * 2**20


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
        """Yields a successful response. `timeout` bounds the wait for it, and each read of it."""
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
                    headers=[*headers.items(), *credentials.impersonation],
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name,
                    proxy=credentials.proxy,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(total=None, sock_read=timeout),
                )
            async with response:
                self.on_response(str(response.status), request.method, url.raw_authority)
                if response.status == 401:
                    self._credentials.expire(credentials)
                if response.status >= 300:
                    raise await self._error_from(response)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            if response is None:
                self.on_response("<error>", request.method, url.raw_authority)
            raise _network_error(request, error, timeout) from None

    async def _error_from(self, response: aiohttp.ClientResponse) -> ApiError:
        text = await response.text(errors="replace")
        try:
            body = dict(json.loads(text))
        except (ValueError, TypeError):  # A load balancer may answer in plain text.
            body = {"message": f"HTTP {response.status}: {text[:200].strip()}"}
        wait = response.headers.get("Retry-After", "")
        return error_from(response.status, body, float(wait) if wait.isdecimal() else 0.0)


def _network_error(request: Request, error: Exception, timeout: float) -> ApiError:
    call = f"{request.method} {request.path}"
    match error:
        case TimeoutError():
            return Unavailable(0, f"{call}: silent for {timeout:.3g}s")
        case aiohttp.ClientHttpProxyError(status=status, message=reason):
            return Unreachable(0, f"{call}: the kubeconfig's proxy-url answered {status} {reason}")
        case aiohttp.ClientProxyConnectionError():
            return Unreachable(0, f"{call}: the kubeconfig's proxy-url is unreachable: {error}")
        case aiohttp.ClientConnectorError():
            return Unreachable(0, f"{call}: {error}")
        case _:
            return Unavailable(0, f"{call}: {error}")


async def read_lines(body: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Yields each line that is not blank. A last line that was cut off is dropped."""
    try:
        while (line := await body.readline(max_line_length=MAX_LINE)).endswith(b"\n"):
            if not line.isspace():
                yield line
    except LineTooLong:
        raise ApiError(0, f"a watch event is over the limit of {MAX_LINE >> 20} MiB") from None
