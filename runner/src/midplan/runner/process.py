"""One tofu process: its output, its signals and its end."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

import structlog

from midplan.runner.jobs import either, is_set_within
from midplan.runner.orphans import kill_orphans

log = structlog.get_logger()

STDOUT, STDERR = 1, 2

# Each signal, and the seconds allowed for it to work. A plan that is blocked in a read ignores one
# interrupt. It unlocks on the second, or gives up 5 s later. A blocked init ignores both.
_ESCALATION = ((signal.SIGINT, 0.5), (signal.SIGINT, 6.0), (signal.SIGKILL, 5.0))
_PIPE_DEADLINE = 2.0


async def run_process(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    on_output: Callable[[int, bytes], None],
    interrupt: Sequence[asyncio.Event] = (),
    kill: asyncio.Event | None = None,
    stdin: bytes = b"",
) -> int:
    """Returns the exit status, once nothing that the process started is left.

    The first of the `interrupt` events sends one SIGINT. A second would make an apply drop its
    state, so only `kill` cuts the wait short. Cancellation escalates until the process has gone.
    """
    transport, child = await asyncio.get_running_loop().subprocess_exec(
        lambda: _Child(on_output),
        *argv,
        cwd=cwd,
        env=env,
        stdin=asyncio.subprocess.PIPE if stdin else asyncio.subprocess.DEVNULL,
    )
    if stdin:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        pipe.write(stdin)
        pipe.close()  # once it has all been read
    pid = transport.get_pid()
    log.info("tofu.started", command=argv[1], pid=pid)

    async def kill_when_told() -> None:
        await (kill or child.exited).wait()
        child.send(pid, signal.SIGKILL)

    killer = asyncio.create_task(kill_when_told())
    try:
        if interrupt:
            await either(child.exited, *interrupt)
            child.send(pid, signal.SIGINT)
        await child.exited.wait()
    finally:
        for number, patience in _ESCALATION:
            child.send(pid, number)
            await is_set_within(child.exited, patience)
        killer.cancel()
        await kill_orphans()
        await is_set_within(child.drained, _PIPE_DEADLINE)
        transport.close()
        status = transport.get_returncode()
        log.info("tofu.finished", command=argv[1], pid=pid, status=status)
    assert status is not None
    return status


class _Child(asyncio.SubprocessProtocol):
    """Tells exit from end of output, which `Process.wait` does not: an orphan can hold a pipe."""

    def __init__(self, on_output: Callable[[int, bytes], None]) -> None:
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()
        self._on_output = on_output

    def send(self, pid: int, number: signal.Signals) -> None:
        # The transport's own send_signal polls first, and so can steal the exit status.
        if not self.exited.is_set():
            log.info("tofu.signalled", pid=pid, signal=number.name)
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._on_output(fd, data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()
