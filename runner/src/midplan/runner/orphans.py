"""Finds and kills what tofu leaves running.

tofu stays in the runner's process group, so that a signal to the group hits both, as the loss of a
container would. Its leftovers are found by parentage instead, which catches daemons too.
"""

import asyncio
import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import structlog

log = structlog.get_logger()

_PR_SET_CHILD_SUBREAPER = 36
_DEADLINE = 5.0


def adopt_orphans() -> None:
    """Makes this process the parent of its orphaned descendants, as PID 1 already is."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


async def kill_orphans() -> None:
    """Kills every child, so no tofu may be running. Each round adopts the next generation."""
    deadline = time.monotonic() + _DEADLINE
    while _reap():
        if time.monotonic() > deadline:
            log.warning("orphans.survived", pids=_children())
            return
        for pid in _children():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        await asyncio.sleep(0.01)


def _reap() -> bool:
    """Collects the dead children, and says whether any live ones remain."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _children() -> list[int]:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            # The fields follow the command's name, which may hold anything.
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                children.append(int(process.name))
    return children
