"""The Terraform controller with one bug patched in, as a negative control for an invariant.

Run this file with the name of a bug.
"""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from unittest.mock import patch

from midplan.controller import wiring
from midplan.controller.main import read_settings
from midplan.controller.terraform.prerequisites.inputs import Inputs
from midplan.controller.terraform.prerequisites.slots import Slots
from midplan.controller.terraform.reconciler import Reconciler
from midplan.controller.terraform.recovery.fencing import Fencing, Proof
from midplan.controller.terraform.resource.status import CallRecord, Status
from midplan.controller.terraform.resource.writer import StatusWriter
from midplan.controller.terraform.run.pods import RunnerPods
from midplan.controller.terraform.run.steps import Run
from midplan.kube import Key, Pod
from midplan.link import WorkerLost
from midplan.runtime import run


class SilenceIsProof(Fencing):
    async def proof(
        self, namespace: str, record: CallRecord, pod: Pod | None, *, force_unlock: bool = False
    ) -> Proof | None:
        return Proof("it has gone quiet")


class NeverDeletes(RunnerPods):
    async def delete(self, pod: Pod) -> None:
        pass


class NeverReleases(Slots):
    @contextmanager
    def releasing(self, key: Key) -> Iterator[None]:
        yield


class HidesFailedApplies(StatusWriter):
    async def write(self, status: Status | None = None, **how: bool) -> None:
        status = status or self.status
        shown = (c for c in status.conditions if (c.type, c.status) != ("Apply", "False"))
        await super().write(status.replace(conditions=tuple(shown)), **how)


class LeavesReconciling(StatusWriter):
    async def write(self, status: Status | None = None, **how: bool) -> None:
        status = status or self.status
        old = self._stored.status.condition("Reconciling")
        if old and not status.condition("Reconciling"):
            status = status.replace(conditions=(*status.conditions, old))
        await super().write(status, **how)


class CallsLossSuccess(Reconciler):
    @asynccontextmanager
    async def _start_run(self, writer: StatusWriter, inputs: Inputs) -> AsyncIterator[Run]:
        try:
            async with super()._start_run(writer, inputs) as started:
                yield started
        except WorkerLost:
            done = writer.next.converged(inputs.goal, "Assumed", "All well", [])
            # If the call's record were kept, a later reconcile would release the lock after all.
            await self._finish(writer, done.replace(calls=()))


# Each bug replaces some names in the package midplan.controller.
BUGS: dict[str, dict[str, object]] = {
    "impatient": {"wiring.RunnerPods": NeverDeletes, "wiring.Fencing": SilenceIsProof},
    "lock-thief": {"terraform.run.locks.may_release": lambda *_: True},
    "secretive": {"terraform.reconciler.StatusWriter": HidesFailedApplies},
    "reckless": {"terraform.run.approval.doubt_about": lambda *_: None},
    "untidy": {"wiring.RunnerPods": NeverDeletes},
    "hoarder": {"wiring.Slots": NeverReleases},
    "optimist": {"wiring.Reconciler": CallsLossSuccess},
    "sloppy": {"terraform.reconciler.StatusWriter": LeavesReconciling},
}


def command(name: str) -> list[str]:
    """Returns the command for the controller's container, whose image does not hold this file."""
    return ["python3", "-c", Path(__file__).read_text(), name]


if __name__ == "__main__":
    for name, replacement in BUGS[sys.argv[1]].items():
        patch(f"midplan.controller.{name}", replacement).start()
    run(lambda: wiring.serve(read_settings([])))
