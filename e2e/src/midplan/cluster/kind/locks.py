"""File locks that keep the processes on this machine from disturbing each other on kind.

The kernel frees a lock when its holder dies, so a killed run never blocks the next one.
"""

import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TextIO

import psutil

from midplan.base.errors import MidplanError
from midplan.cluster.waiting import poll

FOLDER = Path("/tmp")
"""The path is fixed: runs that share a Docker engine may differ in TMPDIR and in their cache."""
_LONGEST_WAIT = 3600.0  # A matrix may queue many experiments for the one spare node.


@contextmanager
def claim_cluster(name: str) -> Iterator[bool]:
    """Yields True to the run that owns the cluster, and False to the processes that it started.

    Any other run is refused, since the owner removes whatever experiments it finds there.
    """
    with _open(f"{name}-kind.lock") as file:
        if _try_lock(file):
            file.truncate(0)
            file.write(str(os.getpid()))
            file.flush()
            yield True
            return
        owner, me = file.read(), psutil.Process()
        if owner not in [str(process.pid) for process in (me, *me.parents())]:
            who = "another run"
            with suppress(ValueError, psutil.Error):  # The owner may be just starting or ending.
                who = f"process {owner} ({' '.join(psutil.Process(int(owner)).cmdline())[:200]})"
            raise MidplanError(
                f"the kind cluster {name} is in use by {who}. "
                "Wait for it to end, or set MIDPLAN_CLUSTER=local"
            )
        yield False


@asynccontextmanager
async def named_lock(name: str, *, shared: bool = False, every: float = 0.1) -> AsyncIterator[None]:
    """Waits until no other task or process holds the lock of that name, and then holds it.

    Those who ask for it as `shared` may hold it together. It is tried each `every` seconds.
    """
    with _open(f"{name}.lock") as file:
        take = partial(_try_lock, file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        await poll(take, f"{name} was not free", within=_LONGEST_WAIT, every=every)
        yield


def _open(name: str) -> TextIO:
    path = FOLDER / name
    try:
        return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644), "r+")
    except OSError as error:
        raise MidplanError(
            f"cannot open the lock {path}: {error.strerror}. If it is another user's, wait until "
            f"their run has ended, and then run: sudo rm {path}"
        ) from None


def _try_lock(file: TextIO, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
