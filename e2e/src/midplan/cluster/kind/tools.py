"""Runs `docker` and `kind`, each time with a deadline."""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from midplan.base.errors import MidplanError

NAME = "midplan"
"""The kind cluster's."""
_QUOTED_LINES = 20


class ToolFailed(MidplanError):
    """The program ran to its end, and its exit code was not 0."""


@dataclass(frozen=True)
class Tools:
    kubeconfig: Path
    """The only one that kind is shown, since it edits whichever it finds."""
    scale: float = 1.0
    """Multiplies every deadline."""
    say: Callable[[str], None] = lambda line: None
    """Is told of slow steps."""

    async def run(self, *argv: str | Path, timeout: float = 60.0) -> str:
        """The program's standard output."""
        words, limit = [str(word) for word in argv], timeout * self.scale
        name = " ".join(words[:3])
        try:
            process = await asyncio.create_subprocess_exec(
                *words,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C must not reach a command that is cleaning up
            )
        except OSError as error:
            raise MidplanError(f"cannot run {words[0]}: {error.strerror}") from None
        try:
            async with asyncio.timeout(limit):
                output, errors = await process.communicate()
        except TimeoutError:
            raise MidplanError(
                f"`{name}` did not finish in {limit:g} s. "
                "On a slow machine, raise MIDPLAN_TIME_SCALE"
            ) from None
        finally:
            await _end(process)
        if process.returncode:
            last = (errors or output).decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
            raise ToolFailed("\n".join([f"`{name}` exited with {process.returncode}:", *last]))
        return output.decode(errors="replace")

    def _environment(self) -> dict[str, str]:
        return os.environ | {
            "KUBECONFIG": str(self.kubeconfig),
            "KIND_EXPERIMENTAL_PROVIDER": "docker",  # the nodes are reached by `docker exec`
            # An attestation holds the time, so an unchanged image would get a new ID.
            "BUILDX_NO_DEFAULT_ATTESTATIONS": "1",
        }


@contextmanager
def open_tools(scale: float, say: Callable[[str], None]) -> Iterator[Tools]:
    """With a temporary kubeconfig, in a folder that only this user can read."""
    with tempfile.TemporaryDirectory(prefix="midplan-kind-") as folder:
        yield Tools(Path(folder, "kubeconfig"), scale, say)


async def _end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, TimeoutError):
            process.kill()
            await asyncio.wait_for(process.wait(), 5)  # its children may hold the pipes open
