"""Runs `docker`, `kind`, `kubectl` and `helm`, each time with a deadline."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from midplan.base.errors import MidplanError

_QUOTED_LINES = 20


class ToolFailed(MidplanError):
    """The program ran to its end, and its exit code was not 0."""

    def __init__(self, name: str, ending: str = "failed") -> None:
        super().__init__(f"`{name}` {ending}")
        self.ending = ending
        """The exit code and the last lines of output."""


@dataclass(frozen=True)
class Tools:
    kubeconfig: Path
    """The programs see no other kubeconfig, because kind edits whichever one it finds."""
    scale: float = 1.0
    """Every deadline is multiplied by this."""
    say: Callable[[str], None] = lambda line: None
    """This is called with a line of progress before each slow step."""

    async def run(
        self, *argv: str | Path, timeout: float = 60.0, folder: Path | None = None
    ) -> str:
        """Runs the program to its end, and returns its standard output."""
        limit = timeout * self.scale
        name = " ".join([Path(argv[0]).name, *map(str, argv[1:3])])
        process = await self._spawn(argv, subprocess.DEVNULL, subprocess.PIPE, folder)
        try:
            async with asyncio.timeout(limit):
                output, errors = await process.communicate()
        except TimeoutError:
            raise MidplanError(
                f"`{name}` did not finish in {limit:g} s. "
                "On a slow machine, raise MIDPLAN_TIME_SCALE"
            ) from None
        finally:
            await end_process(process)
        if process.returncode:
            last = (errors or output).decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
            raise ToolFailed(name, "\n".join([f"exited with {process.returncode}:", *last]))
        return output.decode(errors="replace")

    async def start(self, *argv: str | Path) -> asyncio.subprocess.Process:
        """Starts a program with pipes, and with stderr merged into stdout. The caller ends it."""
        return await self._spawn(argv, subprocess.PIPE, subprocess.STDOUT, None)

    async def _spawn(
        self, argv: Sequence[str | Path], stdin: int, stderr: int, folder: Path | None
    ) -> asyncio.subprocess.Process:
        try:
            return await asyncio.create_subprocess_exec(
                *map(str, argv),
                cwd=folder,
                env=self._environment(),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,  # Ctrl-C must not reach a command that is cleaning up.
            )
        except OSError as error:
            raise MidplanError(f"cannot run {argv[0]}: {error.strerror}") from None

    def _environment(self) -> dict[str, str]:
        return os.environ | {
            "KUBECONFIG": str(self.kubeconfig),
            "KIND_EXPERIMENTAL_PROVIDER": "docker",  # Faults reach the nodes by `docker exec`.
            # An attestation holds a timestamp, so an unchanged image would get a new ID.
            "BUILDX_NO_DEFAULT_ATTESTATIONS": "1",
        }


@contextmanager
def open_tools(scale: float, say: Callable[[str], None]) -> Iterator[Tools]:
    """Yields tools with a temporary kubeconfig, in a folder that only this user can read."""
    with tempfile.TemporaryDirectory(prefix="midplan-kind-") as folder:
        yield Tools(Path(folder, "kubeconfig"), scale, say)


async def end_process(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, TimeoutError):
            process.kill()
            await asyncio.wait_for(process.wait(), 5)  # Its children may hold the pipes open.
