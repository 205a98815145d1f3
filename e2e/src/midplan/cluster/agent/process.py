"""Runs a container once, as a real process under a shim that cleans up its descendants."""

import asyncio
import marshal
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from midplan.cluster import shim

_START_TIMEOUT = 60.0


class StartError(Exception):
    pass


@dataclass(frozen=True)
class ProcessSpec:
    argv: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)
    folder: str


class Process:
    def __init__(self, parent: asyncio.subprocess.Process, pid: int) -> None:
        self._shim = parent
        self.pid = pid

    @classmethod
    async def start(cls, process_spec: ProcessSpec, label: str, log: Path) -> Self:
        with log.open("ab") as output:
            parent = await asyncio.create_subprocess_exec(
                *(sys.executable, "-S", "-I", shim.__file__, label),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=output,
            )
        assert parent.stdin
        assert parent.stdout
        try:
            request = list(process_spec.argv), dict(process_spec.environment), process_spec.folder
            parent.stdin.write(marshal.dumps(request))
            parent.stdin.close()
            answer = await asyncio.wait_for(parent.stdout.readline(), _START_TIMEOUT)
        except BaseException:
            _send(parent.pid, signal.SIGTERM)
            await parent.wait()
            raise
        if not answer.strip().isdigit():
            await parent.wait()
            raise StartError(answer.decode(errors="replace").strip() or "the shim died")
        return cls(parent, int(answer))

    @property
    def alive(self) -> bool:
        return self._shim.returncode is None

    def send(self, sig: signal.Signals) -> None:
        if self.alive:
            _send(self.pid, sig)

    async def wait(self) -> int:
        """Returns the exit code, once no descendant is left."""
        code = await self._shim.wait()
        if code >= 0:
            return code
        # The shim was killed, so this kills the process group in its place. Any process that left
        # the group runs until the cluster stops, when the reaper kills it.
        _send(-self.pid, signal.SIGKILL)
        return 128 + signal.SIGKILL


def _send(pid: int, sig: signal.Signals) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, sig)
