"""Takes the step in which the fault is aimed at one of the operator's writes."""

from contextlib import AsyncExitStack, asynccontextmanager

from midplan.chaos.api_proxy.calls import RESET
from midplan.chaos.api_proxy.trap import Trap
from midplan.chaos.faults import Harm
from midplan.chaos.victim import Missed, Victim
from midplan.testbed.trial.calls import Calls
from midplan.testbed.trial.logs import Logs
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.waits import Waits
from midplan.testbed.workload import Step


class Ambush:
    def __init__(
        self, trial: Trial, operator: Operator, calls: Calls, waits: Waits, logs: Logs
    ) -> None:
        self._trial, self._operator = trial, operator
        self._calls, self._waits, self._logs = calls, waits, logs
        self._in_force = AsyncExitStack()

    async def take(self, step: Step) -> None:
        trial, timeline, waits = self._trial, self._trial.timeline, self._waits
        assert trial.point.write
        trap = self._calls.trap = Trap(trial.point.write)
        # A write must not be held past the end, since other trials may need the operator.
        self._in_force.callback(trap.answer, RESET)
        await waits.actions.take(step)
        if not await waits.patiently(lambda: trap.write, waits.ample_time):
            raise Missed(f"the operator did not make the write {trial.point.write}")
        victim = self._victim(trap)
        await self._logs.mark_fault()
        if trial.fault.harm is Harm.DELETION:
            waits.actions.begin(self._operator.workload.steps[-1])
        timeline.note("fault", "injected", f"{trial.fault.name} injected")
        injection = asynccontextmanager(trial.fault.inject)(victim)
        timeline.note("fault", "landed", await self._in_force.enter_async_context(injection))
        await waits.for_the_end()

    async def aclose(self) -> None:
        await self._in_force.aclose()

    def _victim(self, trap: Trap) -> Victim:
        trial, operator = self._trial, self._operator
        if not (pod := next((p for p in operator.pods() if p.uid == trap.call.pod_uid), None)):
            raise Missed("the operator's pod went while its write was held")
        return Victim(
            trial.stage.cluster,
            trial.point,
            pod,
            operator.controller,
            trial.timers.keepalive_time,
            trial.stage.scale,
            trial.blank.seed,
            proxy=trial.stage.proxy,
            trap=trap,
            shared=operator.shared,
            delete_resource=self._waits.actions.delete_everything,
        )
