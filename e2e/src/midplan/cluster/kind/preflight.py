"""Checks that kind can work on this machine, and says how to fix it if it cannot."""

import asyncio
import platform
import secrets
import shutil
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from midplan.base.errors import MidplanError
from midplan.cluster.kind.node import NodeContainer
from midplan.cluster.tools import ToolFailed, Tools

INOTIFY = Path("/proc/sys/fs/inotify/max_user_instances")
# Every node's systemd, kubelet and containerd use inotify instances, and under cgroup v2 so does
# each container. With the usual limit of 128, pods fail part of the way through the suite.
INOTIFY_NEEDED = 256
_DESKTOP_NAME = "host.docker.internal"


class KindUnusable(MidplanError):
    """kind cannot work on this machine, though the local cluster may."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot use kind: {reason}\nOr set MIDPLAN_CLUSTER=local.")
        self.reason = reason


async def check_machine(tools: Tools) -> None:
    """Raises KindUnusable if Docker, kind or enough inotify instances are missing."""
    for program in ("docker", "kind"):
        if shutil.which(program) is None:
            raise KindUnusable(f"there is no {program} on PATH. Install it.")
    try:
        kernel = await tools.run("docker", "version", "--format", "{{.Server.KernelVersion}}")
    except MidplanError as error:
        if "permission denied" in str(error).lower():
            raise KindUnusable(
                "you may not use the Docker engine. Run `sudo usermod -aG docker $USER`, and "
                f"log in again.\n{error}"
            ) from None
        raise KindUnusable(
            "no Docker engine answers. Start Docker Desktop, or run `sudo systemctl start docker`."
            f"\n{error}"
        ) from None
    # An engine in a virtual machine has limits of its own, which cannot be read from here.
    shares_our_kernel = kernel.strip() == platform.release() and INOTIFY.exists()
    if shares_our_kernel and (limit := int(INOTIFY.read_text())) < INOTIFY_NEEDED:
        raise KindUnusable(
            f"this machine allows {limit} inotify instances, and three nodes full of pods need "
            f"{INOTIFY_NEEDED}. Run `sudo sysctl fs.inotify.max_user_instances=512`."
        )


@dataclass(frozen=True)
class Route:
    """The testbed's servers bind to `listen`, and pods reach them at `advertise`."""

    listen: str
    advertise: str


async def find_route(node: NodeContainer) -> Route:
    """Finds how pods can reach the testbed's servers, by connecting from the node.

    If Docker runs on this machine, the gateway of the nodes' network is one of our own addresses.
    With Docker Desktop the gateway is a virtual machine, which forwards another address to our
    loopback. Neither way opens a port to the network that this machine is on.
    """
    failures = []
    async for route in _candidate_routes(node):
        try:
            await _check_route(node, route)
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


async def _candidate_routes(node: NodeContainer) -> AsyncIterator[Route]:
    for gateway in await node.gateways():
        yield Route(gateway, gateway)
    found: list[str] = []
    with suppress(ToolFailed):  # Only Docker Desktop and its like define the name.
        found = (await node.run("getent", "ahostsv4", _DESKTOP_NAME)).split()
    if found:
        yield Route("127.0.0.1", found[0])  # Pods get the address, so that they need no DNS.


async def _check_route(node: NodeContainer, route: Route) -> None:
    token = secrets.token_hex(8)

    def greet(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(f"{token}\n".encode())
        writer.close()

    async with await asyncio.start_server(greet, route.listen, 0) as server:
        path = f"/dev/tcp/{route.advertise}/{server.sockets[0].getsockname()[1]}"
        timeout = f"{5 * node.tools.scale:g}"
        answer = await node.run("timeout", timeout, "bash", "-c", 'head -n 1 <"$0"', path)
    if answer.strip() != token:
        raise ConnectionError("something else answered")
