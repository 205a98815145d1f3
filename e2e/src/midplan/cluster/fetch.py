"""Makes an HTTP GET to a pod, directly or through `kubectl port-forward`."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from midplan.base.errors import MidplanError
from midplan.cluster.tools import Tools, end_process

TIMEOUT, LIMIT = 10.0, 16 * 2**20


async def get(
    address: str, path: str, token: str = "", connector: aiohttp.BaseConnector | None = None
) -> str:
    """Returns the body. A token goes over HTTPS, whose certificate is usually self-signed."""
    url = f"{'https' if token else 'http'}://{address}/{path.removeprefix('/')}"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    timeout = aiohttp.ClientTimeout(total=TIMEOUT)
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            session.get(url, headers=headers, allow_redirects=False, ssl=False) as response,
        ):
            text = await read_body(response)
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or f"no answer in {TIMEOUT:.0f} s"
        raise MidplanError(f"GET {url} failed: {cause}") from error
    if response.status >= 300:
        raise MidplanError(f"GET {url}: {response.status} {text[:200]}")
    return text


async def read_body(response: aiohttp.ClientResponse) -> str:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > LIMIT:
            raise MidplanError(f"GET {response.url.path}: over {LIMIT >> 20} MiB")
    return body.decode(errors="replace")


@asynccontextmanager
async def forwarded(tools: Tools, command: Sequence[str | Path]) -> AsyncIterator[str]:
    """Runs a `kubectl port-forward` command for the block, and yields the address it serves."""
    kubectl = await tools.start(*command)
    assert kubectl.stdout
    said = b""
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(TIMEOUT * tools.scale):
                async for said in kubectl.stdout:
                    if said.startswith(b"Forwarding"):
                        break
        line = said.decode(errors="replace").strip()
        if not (found := re.match(r"Forwarding from (\S+)", line)):
            raise MidplanError(f"`kubectl port-forward` failed: {line or 'it said nothing'}")
        yield found[1]
    finally:
        await end_process(kubectl)
