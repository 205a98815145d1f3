"""Runs startup, readiness and liveness probes."""

import asyncio
import os
import signal
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp

from midplan.cluster.agent.process import Process, ProcessSpec, StartError
from midplan.cluster.agent.sandbox import Sandbox
from midplan.cluster.agent.spec import ContainerSpec, Endpoint, Probe

HIGHEST_TTL = 255
_FAST_PERIOD, _FAST_FOR = 0.1, 10.0


@dataclass(frozen=True)
class Prober:
    container: ContainerSpec
    sandbox: Sandbox
    process_spec: ProcessSpec

    async def changes(self, probe: Probe, *, fast_start: bool = False) -> AsyncIterator[str | None]:
        """Yields None when the probe reaches its success threshold, and a reason when it fails.

        `fast_start` probes more often until the first success, and does not count the extra
        failures. A kubelet's period of whole seconds would otherwise be most of a pod's start.
        """
        await asyncio.sleep(probe.initial_delay_seconds)
        clock = asyncio.get_running_loop().time
        fast_until = clock() + _FAST_FOR if fast_start and not probe.exec else 0.0
        due = clock()
        reported: bool | None = None
        last, streak = False, 0
        while True:
            failure = await self._check(probe)
            passed = failure is None
            if passed or clock() >= due:
                due = clock() + probe.period_seconds
                streak = streak + 1 if passed == last else 1
                last = passed
                needed = probe.success_threshold if passed else probe.failure_threshold
                if streak >= needed and passed != reported:
                    reported = passed
                    yield failure
            if passed:
                fast_until = 0.0
            await asyncio.sleep(_FAST_PERIOD if clock() < fast_until else due - clock())

    async def _check(self, probe: Probe) -> str | None:
        try:
            async with asyncio.timeout(probe.timeout_seconds):
                if probe.exec:
                    return await self._run(probe.exec.command)
                if probe.http_get:
                    return await self._get(probe.http_get)
                if endpoint := probe.tcp_socket or probe.grpc:
                    await self._connect(endpoint)
        except TimeoutError:
            return f"no answer in {probe.timeout_seconds} s"
        except (OSError, ValueError, aiohttp.ClientError, StartError) as error:
            return str(error)
        return None

    async def _run(self, command: tuple[str, ...]) -> str | None:
        argv = [self.sandbox.rewrite(self.container, word) for word in command]
        process = await Process.start(
            replace(self.process_spec, argv=argv), "probe", Path(os.devnull)
        )
        try:
            code = await process.wait()
        finally:
            process.send(signal.SIGKILL)
        return f"{argv[0]} exited with code {code}" if code else None

    async def _get(self, endpoint: Endpoint) -> str | None:
        host, port = self._address(endpoint)
        url = f"{endpoint.scheme.lower()}://{host}:{port}/{endpoint.path.removeprefix('/')}"
        headers = [(header.name, header.value) for header in endpoint.http_headers]
        async with self.sandbox.node.http.get(
            url, headers=headers, allow_redirects=False
        ) as response:
            return None if response.status < 400 else f"HTTP status {response.status}"

    async def _connect(self, endpoint: Endpoint) -> None:
        with probe_socket() as client:
            await asyncio.get_running_loop().sock_connect(client, self._address(endpoint))

    def _address(self, endpoint: Endpoint) -> tuple[str, int]:
        if endpoint.host not in ("", "localhost", "127.0.0.1", self.sandbox.ip):
            raise ValueError(f"the local cluster probes only the pod itself, not {endpoint.host}")
        named = {port.name: port.container_port for port in self.container.ports}
        port = endpoint.port if isinstance(endpoint.port, int) else named.get(endpoint.port)
        if port is None:
            raise ValueError(f"the container has no port named {endpoint.port}")
        return self.sandbox.ip, port


def probe_socket(_: object = None) -> socket.socket:
    """Returns a socket whose packets pass a partition, as a kubelet's probes would.

    A partition drops only the packets whose TTL is below the highest.
    """
    made = socket.socket()
    made.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, HIGHEST_TTL)
    made.setblocking(False)
    return made


def probe_connector() -> aiohttp.TCPConnector:
    """Like a kubelet's prober, the connector keeps no connection and checks no certificate."""
    return aiohttp.TCPConnector(socket_factory=probe_socket, force_close=True, limit=0, ssl=False)
