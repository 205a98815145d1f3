import asyncio
import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from midplan.base.pki import Authority
from midplan.link import Endpoint, channel

PATIENCE = 30
ALLOW_PINGS = [("grpc.http2.min_ping_interval_without_data_ms", 50)]


class Worker:
    """A real gRPC server in a process of its own, behind mutual TLS."""

    def __init__(self, process, authority, host):
        self.process = process
        self._authority = authority
        with socket.socket() as probe:
            probe.bind((host, 0))
            port = probe.getsockname()[1]
        ours = authority.issue("controller", client=True)
        self.endpoint = Endpoint(
            host, port, "worker", authority.certificate, ours.certificate, ours.key
        )

    async def listen(self, *, options=ALLOW_PINGS, health="SERVING", tls=True):
        pair = self._authority.issue("worker", server=True, hosts=["worker"])
        settings = {
            "address": self.endpoint.address,
            "ca": self._authority.certificate.decode(),
            "certificate": pair.certificate.decode(),
            "key": pair.key.decode(),
            "options": dict(options),
            "tls": tls,
            "health": health,
        }
        self.process.stdin.write(json.dumps(settings).encode() + b"\n")
        assert await self.said() == "listening"

    async def said(self):
        async with asyncio.timeout(PATIENCE):
            return (await self.process.stdout.readline()).decode().strip()

    async def last_words(self):
        await self.kill()
        return (await self.process.stdout.read()).decode().splitlines()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()


@pytest.fixture
async def unstarted():
    """A worker that has booted and not yet opened its port."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        Path(__file__).with_name("worker.py"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env={**os.environ, "GRPC_ENABLE_FORK_SUPPORT": "0"},
    )
    # An address that nothing else uses, so that nothing takes the port before or after the worker.
    host = f"127.201.{process.pid >> 8 & 255}.{process.pid & 255}"
    worker = Worker(process, Authority.create("test"), host)
    try:
        assert await worker.said() == "booted"
        yield worker
    finally:
        await worker.kill()


@pytest.fixture
async def worker(unstarted):
    await unstarted.listen()
    return unstarted


@pytest.fixture
def without_option(monkeypatch):
    """For controls: links that are dialled after this call lack one channel option."""
    complete = channel.channel_options

    def drop(name):
        def options(endpoint, policy):
            remaining = complete(endpoint, policy)
            del remaining[name]
            return remaining

        monkeypatch.setattr(channel, "channel_options", options)

    return drop


@pytest.fixture
async def python():
    """Starts Python with the given arguments, and kills it when the test ends."""
    processes = []

    async def start(*arguments, **options):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, stdout=pipe, **options
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.wait()
