"""The Terraform controller of the lost-status-write scenario, with its bugs patched in."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from unittest.mock import patch

from midplan.controller import wiring
from midplan.controller.main import read_settings
from midplan.controller.terraform.prerequisites.inputs import Inputs
from midplan.controller.terraform.prerequisites.slots import Slots
from midplan.controller.terraform.reconciler import Reconciler
from midplan.controller.terraform.resource.status import Status
from midplan.controller.terraform.resource.transitions import Waiting
from midplan.controller.terraform.resource.writer import StatusWriter
from midplan.controller.terraform.run.steps import Run
from midplan.kube import Key
from midplan.runtime import RetryError, run

COMMAND = ("python3", "-m", "midplan.testbed.known_bad.controllers")


class DropsFailedWrites(StatusWriter):
    async def write(self, status: Status | None = None, **how: bool) -> None:
        with suppress(RetryError):
            await super().write(status, **how)


_line: deque[Key] = deque()
"""The objects that want the one slot, which belongs to the first. It is kept only in memory."""


class PostponesFirst(Reconciler):
    """Asks for a slot before it looks at the last run's result, or at the deadline."""

    async def _prepare(self, writer: StatusWriter) -> Inputs | None:
        if writer.tf.ready:
            return None
        if writer.tf.key not in _line:
            _line.append(writer.tf.key)
        if _line[0] != writer.tf.key:
            raise Waiting("Postponed", "Postponed by the parallelism limit.", in_run=True)
        return await super()._prepare(writer)

    @asynccontextmanager
    async def _start_run(self, writer: StatusWriter, inputs: Inputs) -> AsyncIterator[Run]:
        try:
            async with super()._start_run(writer, inputs) as started:
                yield started
        finally:
            _line.remove(writer.tf.key)


class NoLimit(Slots):
    def acquire(self, key: Key) -> bool:
        return True


if __name__ == "__main__":
    patch("midplan.controller.terraform.reconciler.StatusWriter", DropsFailedWrites).start()
    patch("midplan.controller.wiring.Reconciler", PostponesFirst).start()
    patch("midplan.controller.wiring.Slots", NoLimit).start()
    run(lambda: wiring.serve(read_settings([])))
