"""Starts the cluster's programs through the reaper, and reports any that dies unexpectedly."""

import asyncio
import json
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from midplan.base.errors import MidplanError
from midplan.cluster.local.directory import REAPER_MODULE, Layout
from midplan.cluster.local.processes import process_tree, signal_all

_TIMEOUT = 30.0


def describe_failure(what: str, log: Path) -> MidplanError:
    last = ""
    with suppress(OSError, IndexError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 4096))
        last = f"\nIts last line: {file.read().decode(errors='replace').splitlines()[-1][:400]}"
    return MidplanError(f"{what}. Log: {log}{last}")


class Supervisor:
    def __init__(
        self,
        reaper: subprocess.Popen[bytes],
        layout: Layout,
        on_failure: Callable[[MidplanError], None],
    ) -> None:
        self._keeper, self._layout, self._on_failure = reaper, layout, on_failure
        self._starting: dict[str, asyncio.Future[int]] = {}
        self._must_run: set[int] = set()
        self.detached = False

    async def start(
        self, name: str, argv: Sequence[str], environment: Mapping[str, str] = {}
    ) -> psutil.Process:
        """Starts a program. If it ends in any way other than by `kill`, the cluster has failed."""
        log = self._layout.log(name)
        started = self._starting[name] = asyncio.get_running_loop().create_future()
        self._send(name=name, argv=list(argv), environment=dict(environment), log=str(log))
        try:
            return psutil.Process(await asyncio.wait_for(started, _TIMEOUT))
        except (TimeoutError, psutil.NoSuchProcess):
            raise describe_failure(f"{name} did not start", log) from None

    async def kill(self, process: psutil.Process) -> None:
        """Kills a program and all of its descendants at once, as a power cut would."""
        self._must_run.discard(process.pid)
        await signal_all(lambda: process_tree(process), signal.SIGKILL)

    def detach(self) -> None:
        self._send(detach=True)
        self.detached = True

    def _send(self, **request: object) -> None:
        assert self._keeper.stdin
        with suppress(BrokenPipeError):  # `listen` reports a dead reaper.
            self._keeper.stdin.write(json.dumps(request).encode() + b"\n")

    async def listen(self, reports: asyncio.StreamReader) -> None:
        async for line in reports:
            report = json.loads(line)
            name, pid = report["name"], report["pid"]
            if "ended" not in report:
                self._must_run.add(pid)
                if not (started := self._starting.pop(name)).done():
                    started.set_result(pid)
            elif pid is None or pid in self._must_run:
                log = self._layout.log(name)
                self._on_failure(describe_failure(f"{name} {report['ended']}", log))
        log = self._layout.log("reaper")
        self._on_failure(describe_failure("the cluster was stopped from outside", log))


@asynccontextmanager
async def supervise(
    layout: Layout,
    *,
    temporary: bool,
    claims: Sequence[int],
    on_failure: Callable[[MidplanError], None],
) -> AsyncIterator[Supervisor]:
    """`claims` are descriptors that the reaper holds open for as long as the cluster lives."""
    lifetime = "temporary" if temporary else "kept"
    with layout.log("reaper").open("ab") as log:
        # asyncio's subprocess would kill the reaper on closing, so the cluster could never detach.
        reaper = subprocess.Popen(
            [sys.executable, "-P", "-m", REAPER_MODULE, str(layout.root), lifetime],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            pass_fds=claims,
            cwd=layout.root,
            start_new_session=True,
        )
    assert reaper.stdin
    layout.lock.write_text(str(reaper.pid))
    supervisor = Supervisor(reaper, layout, on_failure)
    reports = asyncio.StreamReader()
    with reaper.stdin:
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reports), reaper.stdout
        )
        listener = asyncio.create_task(supervisor.listen(reports), name="cluster supervisor")
        try:
            yield supervisor
        finally:
            listener.cancel()
            pipe.close()
            if supervisor.detached:
                # Without an exit code, Popen warns when it is collected that the reaper still runs.
                reaper.returncode = 0
            else:
                # This wait blocks for some milliseconds, so that a second Ctrl-C cannot cancel it.
                reaper.terminate()
                reaper.wait(_TIMEOUT)
            await asyncio.wait([listener], timeout=_TIMEOUT)
