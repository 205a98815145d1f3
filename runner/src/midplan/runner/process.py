"""Runs one tofu process, signals it, and kills whatever it leaves running.

tofu stays in the runner's process group, so that a signal to the group hits both, as the loss of a
container would. Its leftover processes are found by their parent instead, which finds daemons too.
"""

import asyncio
import ctypes
import os
import signal
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import structlog

from midplan.runner.jobs import is_set_within, wait_for_any

log = structlog.get_logger()

STDOUT, STDERR = 1, 2

# A cancelled command gets these signals in turn, and so many seconds to exit after each. A plan
# that is blocked in a read ignores one interrupt. It unlocks on the second, or gives up 5 s later.
# A blocked init ignores both.
_ESCALATION = ((signal.SIGINT, 0.5), (signal.SIGINT, 6.0), (signal.SIGKILL, 5.0))
_PIPE_DEADLINE = 2.0
_ORPHAN_DEADLINE = 5.0
_PR_SET_CHILD_SUBREAPER = 36


Guard = Callable[["Process"], Coroutine[Any, Any, None]]
"""Runs beside a process for as long as it lives, and may signal it."""


def adopt_orphans() -> None:
    """Makes this process the parent of its orphaned descendants, as PID 1 already is."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


async def run_process(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    on_output: Callable[[int, bytes], None],
    interrupt: Sequence[asyncio.Event] = (),
    guard: Guard | None = None,
    stdin: bytes = b"",
) -> int:
    """Returns the exit status, once nothing that the process started is left.

    The first of the `interrupt` events sends one SIGINT. A second would make an apply drop its
    state, so only `guard` cuts the wait short. Cancellation escalates until the process has gone.
    """
    transport, child = await asyncio.get_running_loop().subprocess_exec(
        lambda: Process(on_output),
        *argv,
        cwd=cwd,
        env=env,
        stdin=asyncio.subprocess.PIPE if stdin else asyncio.subprocess.DEVNULL,
    )
    if stdin:
        pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(0))
        pipe.write(stdin)
        pipe.close()  # The transport flushes its buffer before it closes.
    pid = child.pid = transport.get_pid()
    log.info("tofu.started", command=argv[1], pid=pid)
    guards = [asyncio.create_task(guard(child))] if guard else []
    try:
        if interrupt:
            await wait_for_any(child.exited, *interrupt)
            child.send(signal.SIGINT)
        await child.exited.wait()
    finally:
        for number, seconds in _ESCALATION:
            child.send(number)
            await is_set_within(child.exited, seconds)
        for task in guards:
            task.cancel()
        await _kill_orphans()
        await is_set_within(child.drained, _PIPE_DEADLINE)
        transport.close()
        status = transport.get_returncode()
        log.info("tofu.finished", command=argv[1], pid=pid, status=status)
    assert status is not None
    return status


class Process(asyncio.SubprocessProtocol):
    """Reports the exit apart from the end of output, because an orphan can keep a pipe open."""

    def __init__(self, on_output: Callable[[int, bytes], None]) -> None:
        self.pid = 0
        self.exited = asyncio.Event()
        self.drained = asyncio.Event()
        self._on_output = on_output

    def send(self, number: signal.Signals) -> None:
        # The transport's own send_signal polls first, and so can steal the exit status.
        if not self.exited.is_set():
            log.info("tofu.signalled", pid=self.pid, signal=number.name)
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def kill_helpers(self) -> None:
        """Kills the providers, the provisioners and whatever they started. Stop tofu first."""
        import psutil

        def kill(process: psutil.Process) -> bool:
            with suppress(psutil.Error):
                if process.pid != self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    return True
            return False

        deadline = time.monotonic() + _ORPHAN_DEADLINE
        while time.monotonic() < deadline:
            if not sum(map(kill, psutil.Process().children(recursive=True))):
                return
            await asyncio.sleep(0.01)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._on_output(fd, data)

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set()


async def _kill_orphans() -> None:
    """Kills every child of the runner, so call it only when no tofu is running.

    The children of a killed process become the runner's own, and the next round kills them.
    """
    deadline = time.monotonic() + _ORPHAN_DEADLINE
    while _reap_children():
        import psutil  # Few commands leave an orphan, so it is kept out of the runner's start.

        children = psutil.Process().children()
        if time.monotonic() > deadline:
            log.warning("orphans.survived", pids=[child.pid for child in children])
            return
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        await asyncio.sleep(0.01)


def _reap_children() -> bool:
    """Collects the dead children, and returns whether any live ones remain."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
