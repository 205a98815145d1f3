"""The reference while it runs. The witness holds its run at the point for the fault."""

import asyncio
import signal
from contextlib import suppress
from typing import Self

from midplan.base.errors import MidplanError
from midplan.chaos.faults import Harm
from midplan.chaos.victim import Missed, Victim, chaos_firings
from midplan.chaos.witness import Gate, Hold
from midplan.controller.terraform.resource.status import TERRAFORMS
from midplan.kube import Json, Pod, Resource
from midplan.kube.resources import CONFIG_MAPS
from midplan.runtime.conditions import REQUESTED_AT
from midplan.testbed.history.entries import LockChanged, latest
from midplan.testbed.reference.observer import Observer
from midplan.testbed.reference.sandbox import ReferenceSandbox
from midplan.testbed.stage import WaitTimeout, together
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.workload import Step, Workload, with_deletion
from midplan.testbed.workload.signs import parse_sign

NAME = "demo"
_READY = parse_sign("condition=Ready")
_GATES: dict[str, Gate] = {"upload": "upload", "init": "init", "apply": "apply"}
# The rules come from a ConfigMap, because removing them from the spec would queue the object.
_RULES = {"configMapKeyRef": {"name": "chaos", "key": "rules", "optional": True}}
_POD_TEMPLATE = {"spec": {"env": [{"name": "MIDPLAN_CHAOS", "valueFrom": _RULES}]}}


class ReferenceOperator(Operator):
    sandbox: ReferenceSandbox

    def __init__(
        self, sandbox: ReferenceSandbox, trial: Trial, controller: Pod, chaos: str
    ) -> None:
        self.sandbox = sandbox
        self._trial, self._at = trial, trial.point.name
        self._controller, self._chaos = controller, chaos
        self._observer = Observer(sandbox, NAME, trial.timeline)
        self._holds: list[Hold] = []
        self._has_rules = asyncio.Event()
        self._worker: Pod | None = None
        sandbox.witness.on_visit = self._observer.visit

    @classmethod
    async def start(cls, sandbox: ReferenceSandbox, trial: Trial, chaos: str) -> Self:
        """Makes the source, and the workload that the point needs."""
        at, (controller,) = trial.point.name, await sandbox.controllers()
        files = sandbox.witness.module(NAME, init_gate=at == "init")
        await sandbox.put(CONFIG_MAPS, NAME, data=files)
        source = {"sourceRef": await sandbox.publish(NAME, files)} if at == "upload" else {}
        resource = sandbox.manifest(NAME, runnerPodTemplate=_POD_TEMPLATE, **source)
        steps = [Step("create", "create", resource, done=_READY)]
        if at == "drift":
            request = {"metadata": {"annotations": {REQUESTED_AT: "drift"}}}
            steps.append(Step("drift", "patch", resource, request, done=_READY))
        operator = cls(sandbox, trial, controller, chaos)
        operator.workload = Workload(with_deletion(*steps))
        return operator

    def pods(self) -> list[Pod]:
        return [self._controller]

    async def controller(self) -> Pod:
        return self._controller

    async def resource_of(self, step: Step, manifest: Json) -> Resource:
        return TERRAFORMS

    async def prepare(self, step: Step) -> None:
        trial, witness = self._trial, self.sandbox.witness
        if step.name != trial.point.step:
            return
        rules = [self._chaos, trial.fault.chaos_rules(trial.point, trial.stage.scale)]
        if trial.blank.harmed and self._at == "after-apply":
            rules.append("Apply:pause")
        elif trial.blank.harmed and not trial.point.write:
            self._holds.append(witness.hold(NAME, _GATES.get(self._at, "plan")))
            # A second hold keeps the pod alive until its log has been read.
            if self._at == "upload" and trial.fault.harm is Harm.NONE:
                self._holds.append(witness.hold(NAME, "plan"))
        if any(rules):
            await self.sandbox.put(
                CONFIG_MAPS, "chaos", data={"rules": ",".join(filter(None, rules))}
            )
            self._has_rules.set()

    async def follow(self) -> None:
        await together(self.sandbox.keep_approving(NAME), self._disarm_later_runners())

    async def held_worker(self) -> Pod:
        try:
            await self.sandbox.stage.eventually(f"the run to reach {self._at}", self._reached, 90)
            self._worker = await self.sandbox.runner(NAME)
        except WaitTimeout as error:
            last = self._trial.timeline.last("status")
            raise Missed(
                f"{error}; last seen: {last and last.text}\n{await self.describe()}"
            ) from None
        await self.sandbox.kube.delete(CONFIG_MAPS, self.sandbox.key("chaos"))
        if self._at in ("plan", "drift", "apply"):
            await self._wait_for_lock()
        return self._worker

    def still_held(self) -> bool:
        return self._at == "after-apply" or self._holds[0].holding

    def start_call(self) -> None:
        if self._at == "upload":
            self._holds[0].release()

    async def hang(self, victim: Victim) -> str:
        if self._at == "upload":
            return await victim.prove_chaos("hang")
        return "the call is held for good"

    async def release(self) -> None:
        for hold in self._holds:
            hold.release()
        if self._at == "after-apply" and self._worker:
            # The runner may have answered a re-attached call and exited already.
            with suppress(MidplanError):
                await self.sandbox.cluster.signal(self._worker, signal.SIGUSR1)

    async def sample(self) -> None:
        await self._observer.sample(self._controller)

    async def leaks(self) -> list[str]:
        return await self.sandbox.leaks_now(NAME)

    async def _disarm_later_runners(self) -> None:
        """Without the ConfigMap, the next runner starts with no chaos rules."""
        await self._has_rules.wait()
        with suppress(WaitTimeout):
            await self.sandbox.runner(NAME)
        await self.sandbox.kube.delete(CONFIG_MAPS, self.sandbox.key("chaos"))

    async def _reached(self) -> object:
        sandbox = self.sandbox
        if self._at != "after-apply":
            return self._holds[0].reached.is_set()
        if not sandbox.witness.effects(NAME):
            return False
        return chaos_firings(await sandbox.cluster.logs(await sandbox.runner(NAME)), "pause")

    async def _wait_for_lock(self) -> None:
        """Checks that tofu holds the state lock.

        It also waits for the watch to show the lock, so that the timeline has the lock before the
        fault.
        """
        if not (lock := await self.sandbox.lock(NAME)):
            raise Missed("tofu does not hold the state lock")

        def noted() -> bool:
            last = latest(self._trial.timeline.entries, LockChanged)
            return last is not None and last.id == lock.id

        await self.sandbox.stage.eventually("the watch to show the lock", noted)
