"""Finds the processes behind a pod or a node, and signals them."""

import asyncio
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from midplan.base.errors import MidplanError
from midplan.cluster.interface import ProcessState

_SIGNAL_TIMEOUT = 10.0
_EFFECTS: dict[signal.Signals, ProcessState] = {
    signal.SIGKILL: "gone",
    signal.SIGSTOP: "stopped",
    signal.SIGCONT: "running",
}


def state_of(process: psutil.Process) -> ProcessState:
    with suppress(psutil.NoSuchProcess):
        status = process.status()
        if process.is_running() and status not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            return "stopped" if status == psutil.STATUS_STOPPED else "running"
    return "gone"


def descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def process_tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *descendants(process)]


def find_main(container_id: str, pod_uid: str) -> tuple[psutil.Process, psutil.Process] | None:
    """Returns a container's main process and its shim. The shim's label rules out a reused PID."""
    with suppress(psutil.Error, ValueError):
        main = psutil.Process(int(container_id.removeprefix("process://")))
        if (shim := main.parent()) and shim.cmdline()[-1:] == [pod_uid]:
            return main, shim
    return None


async def signal_all(find: Callable[[], Iterable[psutil.Process]], sig: signal.Signals) -> None:
    """Signals the processes that `find` returns.

    KILL, STOP and CONT are repeated until they have taken effect, even on processes that were
    forked meanwhile.
    """
    effect = _EFFECTS.get(sig)
    targets = list(find())
    try:
        async with asyncio.timeout(_SIGNAL_TIMEOUT):
            while targets:
                for process in targets:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(sig)
                if effect is None:
                    return
                await asyncio.sleep(0.005)
                candidates = dict.fromkeys([*targets, *find()])
                targets = [
                    process for process in candidates if not _has_taken_effect(process, effect)
                ]
    except TimeoutError:
        pids = [process.pid for process in targets]
        raise MidplanError(f"{sig.name} had no effect on processes {pids}") from None


def _has_taken_effect(process: psutil.Process, effect: ProcessState) -> bool:
    if state_of(process) in (effect, "gone"):
        return True
    # A parent inside vfork waits for its child, which we stopped, and so cannot stop in turn.
    with suppress(psutil.NoSuchProcess):
        return effect == "stopped" and process.status() == psutil.STATUS_DISK_SLEEP
    return True
