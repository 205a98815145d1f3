"""Finds how pods can reach the testbed's servers, by trying it.

With an engine on this machine, the gateway of the nodes' network is one of our own addresses. With
Docker Desktop it belongs to a virtual machine, which forwards another address to our loopback.
Neither way opens a port to the network that this machine is on.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.kind.preflight import KindUnusable
from midplan.cluster.tools import ToolFailed

_DESKTOP_NAME = "host.docker.internal"


@dataclass(frozen=True)
class Route:
    listen: str
    advertise: str


async def find_route(node: NodeContainer) -> Route:
    failures = []
    async for route in _candidates(node):
        try:
            await _try(node, route)
        except (OSError, ToolFailed) as error:
            failures.append(f"By way of {route.advertise}: {error}")
        else:
            return route
    advice = (
        f"{node.name} cannot connect to this machine, so pods could not reach the witness. Use a "
        "Docker engine on this machine that is not rootless, and let its network `kind` through "
        "your firewall."
    )
    raise KindUnusable("\n".join([advice, *failures]))


async def _candidates(node: NodeContainer) -> AsyncIterator[Route]:
    for gateway in await node.gateways():
        yield Route(gateway, gateway)
    found: list[str] = []
    with suppress(ToolFailed):  # only Docker Desktop and its like define the name
        found = (await node.run("getent", "ahostsv4", _DESKTOP_NAME)).split()
    if found:
        yield Route("127.0.0.1", found[0])  # as an address, so that pods need no DNS


async def _try(node: NodeContainer, route: Route) -> None:
    token = secrets.token_hex(8)

    def greet(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(f"{token}\n".encode())
        writer.close()

    async with await asyncio.start_server(greet, route.listen, 0) as server:
        path = f"/dev/tcp/{route.advertise}/{server.sockets[0].getsockname()[1]}"
        patience = f"{5 * node.tools.scale:g}"
        answer = await node.run("timeout", patience, "bash", "-c", 'head -n 1 <"$0"', path)
    if answer.strip() != token:
        raise ConnectionError("something else answered")
