"""Builds examples/go, runs it against real faults, and prints the Go tables of docs/wedges.md.

All trials run side by side with the example's own timers, so the whole takes about 90 seconds.
"""

import asyncio
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import platformdirs
import psutil

from midplan.cluster.waiting import poll

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[2] / "examples" / "go"
POLICIES = ("incident", "fail-fast", "keepalive", "hardened")
FAULTS = ("killed", "frozen", "stuck")
PENDING_AFTER = 90
"""The slowest guard, which is the deadline, takes 50 seconds."""
TIME_BANDS = (0, 8, 25, 45, PENDING_AFTER)
"""Calls end after about 0, 11, 30, 35 or 50 seconds. A table gives the band, to be repeatable."""
NO_TOOLCHAIN = 3
_LOOPBACK_HOSTS = (f"127.0.77.{number}" for number in itertools.count(1))


def build(folder):
    """Leaves the programs `client` and `worker` in the folder."""
    source = shutil.copytree(EXAMPLE, folder / "source")
    shutil.copy(HERE / "controls.go", source)
    environment = os.environ | {"CGO_ENABLED": "0"}

    def run(*command):
        subprocess.run(
            command, cwd=source, env=environment, stdout=sys.stderr, check=True, timeout=900
        )

    if Path("/usr/share/keyrings/debian-archive-keyring.gpg").exists():
        debian = platformdirs.user_cache_path("midplan", ensure_exists=True) / "go-trixie"
        if not debian.exists():
            run("bash", HERE / "unpack-debian.sh", debian)
        go = debian / "usr/lib/go-1.24/bin/go"
        environment |= {
            "GO111MODULE": "off",
            "GOROOT": str(go.parents[1]),
            "GOPATH": str(debian / "usr/share/gocode"),
        }
    elif go := shutil.which("go"):
        run(go, "mod", "tidy")
    else:
        print("Go is not installed. Install Go 1.25 or later.", file=sys.stderr)
        sys.exit(NO_TOOLCHAIN)
    run(go, "build", "-o", folder / "client", ".")
    run(go, "build", "-o", folder / "worker", "./worker")


class Program:
    """A running client or worker, and the lines that it has printed."""

    def __init__(self, process):
        self.process = process
        self.lines = []

    async def expect(self, pattern, seconds=60):
        """Reads up to the next line that matches. Raises TimeoutError."""
        async with asyncio.timeout(seconds):
            async for line in self.process.stdout:
                self.lines.append(line.decode().strip())
                if found := re.match(pattern, self.lines[-1]):
                    return found
        raise AssertionError(f"it exited without printing {pattern!r}: {self.lines}")

    async def outcome(self, method):
        """How the client's call ended, as a table's cell."""
        try:
            ended = await self.expect(rf"{method} ended with (\w+) after (\S+) s", PENDING_AFTER)
        except TimeoutError:
            # Go prints every goroutine's stack on SIGQUIT, which proves where the client waits.
            self.process.send_signal(signal.SIGQUIT)
            await self.expect(r"google\.golang\.org/grpc\.\(\*ClientConn\)\.Invoke")
            return "**still pending**"
        if ended[1] == "OK":
            return "`OK`"
        for low, high in itertools.pairwise(TIME_BANDS):
            if float(ended[2]) < high:
                return f"`{ended[1]}` in {low}-{high} s" if low else f"`{ended[1]}` at once"
        return f"`{ended[1]}` in {ended[2]} s"

    async def kill(self):
        self.process.kill()
        assert await asyncio.wait_for(self.process.wait(), 60) == -signal.SIGKILL

    async def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        await poll(self.is_frozen, "the worker did not stop", every=0.01)

    def is_frozen(self):
        return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED


@asynccontextmanager
async def start(program, address, **flags):
    arguments = [f"-{name}={value}" for name, value in {"address": address, **flags}.items()]
    process = await asyncio.create_subprocess_exec(
        f"./{program}", *arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        yield Program(process)
    finally:
        # Process.kill would reap a child that has just exited, and asyncio would warn of that.
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        await asyncio.wait_for(process.communicate(), 60)


def new_address():
    """Each trial has an IP of its own, as a pod does, so none can take over a dead one's port."""
    with socket.create_server((next(_LOOPBACK_HOSTS), 0)) as reserved:
        return "{}:{}".format(*reserved.getsockname())


@asynccontextmanager
async def call_in_flight(worker_keepalive=True, **flags):
    """Yields the client, the worker and its address, once the worker's handler has begun."""
    address = new_address()
    async with start("worker", address, keepalive=worker_keepalive) as worker:
        await worker.expect("listening")
        async with start("client", address, **flags) as client:
            await worker.expect("handler began")
            yield client, worker, address


async def kill_worker(policy):
    async with call_in_flight(policy=policy) as (client, worker, _):
        await worker.kill()
        return await client.outcome("Plan")


async def freeze_worker(policy, method="Plan", delete_pod=False):
    async with call_in_flight(policy=policy, method=method) as (client, worker, _):
        await worker.freeze()
        if delete_pod:
            client.process.send_signal(signal.SIGUSR1)
        outcome = await client.outcome(method)
        assert worker.is_frozen()
        return outcome


async def stick_handler(policy):
    async with call_in_flight(policy=policy, work="stuck") as (client, _, address):
        outcome = await client.outcome("Plan")
        # Only the handler is stuck: the same worker still serves another client.
        async with start("client", address, work="0s") as other:
            assert await other.outcome("Plan") == "`OK`"
        return outcome


async def start_worker_late(policy):
    address = new_address()
    async with start("client", address, policy=policy) as client:
        await client.expect("Check began")
        await asyncio.sleep(5)  # This delay is the fault.
        async with start("worker", address):
            return await client.outcome("Check")


async def never_start_worker():
    async with start("client", new_address()) as client:
        return await client.outcome("Check")


async def count_reconnects(policy):
    """The server hangs up on every connection, as a worker that keeps crashing would."""
    connections = asyncio.Queue()

    def hang_up(_, writer):
        writer.close()
        connections.put_nowait(None)

    address = new_address()
    server = await asyncio.start_server(hang_up, *address.split(":"))
    async with server, start("client", address, policy=policy):
        await asyncio.wait_for(connections.get(), 60)
        attempts = 1
        with suppress(TimeoutError):
            async with asyncio.timeout(20):
                while attempts <= 100:
                    await connections.get()
                    attempts += 1
    if attempts > 100:
        return "over 100 attempts in 20 s"
    return "under 10 attempts in 20 s" if attempts < 10 else f"{attempts} attempts in 20 s"


async def work_quietly(worker_keepalive):
    flags = {"policy": "keepalive", "method": "Apply", "work": "60s"}
    async with call_in_flight(worker_keepalive, **flags) as (client, _, _):
        outcome = await client.outcome("Apply")
        if outcome == "`OK`":
            return outcome
        await client.expect(".*too_many_pings")
        return f"{outcome}, for `too_many_pings`"


async def freeze_client(worker_keepalive):
    flags = {"policy": "keepalive", "work": "1h"}
    async with call_in_flight(worker_keepalive, **flags) as (client, worker, _):
        await client.freeze()
        try:
            await worker.expect("handler cancelled", PENDING_AFTER)
        except TimeoutError:
            return "the handler is **still running**"
        return "the handler is cancelled"


async def count_attempts(method):
    async with call_in_flight(method=method, work="unavailable") as (client, worker, _):
        await client.expect(f"{method} ended with Unavailable")
        await worker.kill()
        attempts = 1 + (await worker.process.stdout.read()).count(b"handler began")
    return f"{method} runs once" if attempts == 1 else f"{method} runs {attempts} times"


def policy_rows():
    yield "Policy", *(f"The worker is {fault}" for fault in FAULTS)
    for policy in POLICIES:
        yield f"`{policy}`", kill_worker(policy), freeze_worker(policy), stick_handler(policy)


def control_rows():
    yield "Trial", "As in the example", "The control", "With the control"
    yield (
        "The worker starts 5 s late",
        start_worker_late("hardened"),
        "`Check` without `WaitForReady(true)`",
        start_worker_late("check-fails-fast"),
    )
    yield "The worker never starts", never_start_worker(), "", ""
    yield (
        "The worker hangs up on each connection",
        count_reconnects("hardened"),
        "`ConnectParams` without `Backoff`",
        count_reconnects("zero-backoff"),
    )
    yield (
        "The worker is killed",
        kill_worker("hardened"),
        "`WaitForReady(true)` as a default call option, and no deadline",
        kill_worker("wait-by-default"),
    )
    yield (
        "The worker is frozen",
        freeze_worker("hardened"),
        "The default `MinConnectTimeout`",
        freeze_worker("default-connect-timeout"),
    )
    yield (
        "The worker is frozen during Apply",
        freeze_worker("hardened", "Apply"),
        "Keepalive's `Time` and `Timeout` at 1 s",
        freeze_worker("fast-pings", "Apply"),
    )
    yield (
        "The worker is frozen and its pod deleted",
        freeze_worker("hardened", delete_pod=True),
        "No pod watch",
        freeze_worker("keepalive", delete_pod=True),
    )
    yield (
        "A healthy Apply is quiet for 60 s, with no deadline",
        work_quietly(worker_keepalive=True),
        "A server with default options",
        work_quietly(worker_keepalive=False),
    )
    yield (
        "The client is frozen, with no deadline",
        freeze_client(worker_keepalive=True),
        "A server with default options",
        freeze_client(worker_keepalive=False),
    )
    yield (
        "The worker answers `Unavailable`",
        count_attempts("Apply"),
        "A method with a `retryPolicy`",
        count_attempts("Plan"),
    )


async def table(rows):
    """Runs every trial among the cells at once, and returns the table in Markdown."""
    async with asyncio.TaskGroup() as trials:
        started = [
            [cell if isinstance(cell, str) else trials.create_task(cell) for cell in row]
            for row in rows
        ]
    done = [[cell if isinstance(cell, str) else cell.result() for cell in row] for row in started]
    header, *body = (f"| {' | '.join(row)} |" for row in done)
    return "\n".join([header, "|" + "---|" * len(done[0]), *body])


async def tables():
    return await asyncio.gather(table(policy_rows()), table(control_rows()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch))
        os.chdir(scratch)
        print("\n\n".join(asyncio.run(tables())))
