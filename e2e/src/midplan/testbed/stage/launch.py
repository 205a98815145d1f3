"""Runs a small controller as a real process, so that it gets real signals, and reads its log."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from midplan.kube import Json
from midplan.testbed.stage import Stage, WaitTimeout

_TIMEOUT = 60.0


class Launched:
    def __init__(self, stage: Stage, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.log: list[Json] = []
        self.text: list[str] = []
        """The lines that are not JSON, such as the error with which the process exits."""
        self._stage = stage
        self._closed = asyncio.Event()

    def logged(self, event: str, **fields: object) -> list[Json]:
        wanted = (fields | {"event": event}).items()
        return [line for line in self.log if wanted <= line.items()]

    async def until_logged(self, event: str, **fields: object) -> Json:
        """Waits for a log line with this event and these fields, and returns the first."""

        def probe() -> list[Json]:
            if not (lines := self.logged(event, **fields)) and self._closed.is_set():
                last = "\n".join(self.text[-20:]) or self.log[-1:]
                raise WaitTimeout(f"the controller ended before it logged {event}: {last}")
            return lines

        return (await self._stage.eventually(f"the log line {event}", probe, _TIMEOUT))[0]

    async def exit_code(self) -> int:
        try:
            async with asyncio.timeout(_TIMEOUT * self._stage.scale):
                await self._closed.wait()
                return await self.process.wait()
        except TimeoutError:
            raise WaitTimeout(f"process {self.process.pid} did not exit") from None

    async def _read(self) -> None:
        assert self.process.stdout
        async for line in self.process.stdout:
            try:
                self.log.append(dict(json.loads(line)))
            except (ValueError, TypeError):
                self.text.append(line.decode(errors="replace").rstrip())
        self._closed.set()


@asynccontextmanager
async def launch(
    stage: Stage, *arguments: object, kubeconfig: Path | None = None
) -> AsyncIterator[Launched]:
    """Runs Python with `arguments`, as the cluster's admin unless `kubeconfig` is given."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *map(str, arguments),
        env=os.environ | {"KUBECONFIG": str(kubeconfig or stage.cluster.kubeconfig)},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    launched = Launched(stage, process)
    reader = asyncio.create_task(launched._read())
    try:
        yield launched
    finally:
        try:
            # SIGTERM comes first, because SIGKILL would leave behind the Kubernetes client's
            # temporary copy of the admin's key.
            with suppress(ProcessLookupError):
                process.terminate()
            await asyncio.wait([reader], timeout=5 * stage.scale)
        finally:
            reader.cancel()
            if not launched._closed.is_set():
                with suppress(ProcessLookupError):
                    process.kill()
            await asyncio.wait_for(process.wait(), _TIMEOUT)
