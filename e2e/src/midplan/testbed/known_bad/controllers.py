"""The Terraform controller with one part swapped for a bad one. Run it as a module, with a name."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from midplan.controller.main import read_settings
from midplan.controller.terraform.api import CallRecord, Status
from midplan.controller.terraform.fencing import Fencing, Proof
from midplan.controller.terraform.inputs import Inputs
from midplan.controller.terraform.ledger import Ledger, NotWritten
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.reconciler import Reconciliation
from midplan.controller.terraform.runners import Runners
from midplan.controller.terraform.setbacks import Waiting
from midplan.controller.terraform.slots import Slots
from midplan.controller.wiring import serve
from midplan.kube import Key, Pod
from midplan.link import WorkerLost
from midplan.runtime import run


class SilenceIsProof(Fencing):
    async def proof(
        self, namespace: str, record: CallRecord, pod: Pod | None, *, vouched: bool = False
    ) -> Proof | None:
        return Proof("it has gone quiet")


class NeverDeletes(Runners):
    async def delete(self, key: Key, uid: str) -> None:
        pass


class NeverFrees(Slots):
    @contextmanager
    def hold(self, key: Key, look_again: float) -> Iterator[None]:
        self._running.add(key)
        yield


class HidesFailedApplies(Ledger):
    async def write(self, status: Status | None = None, **how: bool) -> None:
        status = status or self.status
        shown = (c for c in status.conditions if (c.type, c.status) != ("Apply", "False"))
        await super().write(status.replace(conditions=tuple(shown)), **how)


class LeavesReconciling(Ledger):
    async def write(self, status: Status | None = None, **how: bool) -> None:
        status = status or self.status
        if not status.condition("Reconciling") and (
            old := self._stored.status.condition("Reconciling")
        ):
            status = status.replace(conditions=(*status.conditions, old))
        await super().write(status, **how)


class CallsLossSuccess(Reconciliation):
    async def run(self, inputs: Inputs) -> None:
        try:
            await super().run(inputs)
        except WorkerLost:
            done = self.ledger.next.converged(inputs.goal, "Assumed", "All well", [])
            # With the call's record, any later reconcile would release the lock after all.
            await self.conclude(done.replace(calls=()))


class DropsFailedWrites(Ledger):
    async def write(self, status: Status | None = None, **how: bool) -> None:
        with suppress(NotWritten):
            await super().write(status, **how)


class Throttler(Slots):
    """One slot and a line for it, in memory alone."""

    def __init__(self) -> None:
        self._line: deque[Key] = deque()

    def in_use(self) -> int:
        return len(self._line) > 0

    def admit(self, key: Key) -> None:
        if key not in self._line:
            self._line.append(key)
        if self._line[0] != key:
            raise Waiting("Postponed", "Postponed by the parallelism limit.", in_run=True)

    @contextmanager
    def hold(self, key: Key, look_again: float) -> Iterator[None]:
        try:
            yield
        finally:
            self._line.remove(key)


class PostponesFirst(Reconciliation):
    """Asks for a slot before it looks at the last run's result, or at the deadline."""

    async def prepare(self) -> Inputs | None:
        assert isinstance(self.parts.slots, Throttler)
        if self.tf.ready:
            return None
        self.parts.slots.admit(self.tf.key)
        return await super().prepare()


def _untidy(parts: Parts) -> Parts:
    runners = NeverDeletes(parts.kube, parts.pods, parts.trust, parts.runners.options)
    return replace(parts, runners=runners)


PARTS: dict[str, Callable[[Parts], Parts]] = {
    "impatient": lambda p: replace(_untidy(p), fencing=SilenceIsProof(p.kube, p.pods, 0)),
    "lock-thief": lambda p: replace(p, judge_lock=lambda lock, records: "release"),
    "secretive": lambda p: replace(p, ledger=HidesFailedApplies),
    "untidy": _untidy,
    "hoarder": lambda p: replace(p, slots=NeverFrees(0, p.terraforms, lambda key: None)),
    "optimist": lambda p: p,
    "sloppy": lambda p: replace(p, ledger=LeavesReconciling),
    "forgetful": lambda p: replace(p, ledger=DropsFailedWrites, slots=Throttler()),
}
STEPS = {"optimist": CallsLossSuccess, "forgetful": PostponesFirst}


def command(name: str) -> list[str]:
    """For `Setup.command`."""
    return ["python3", "-m", "midplan.testbed.known_bad.controllers", name]


if __name__ == "__main__":
    steps = STEPS.get(sys.argv[1], Reconciliation)
    run(lambda: serve(read_settings([]), PARTS[sys.argv[1]], steps))
