"""Takes the step in which the fault is aimed at one of the operator's writes."""

from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from midplan.chaos.api_proxy.calls import RESET
from midplan.chaos.api_proxy.trap import Trap
from midplan.chaos.faults import Harm
from midplan.chaos.victim import Missed, Victim
from midplan.testbed.history.entries import ApiCalled, select
from midplan.testbed.history.names import Names
from midplan.testbed.trial.calls import Calls
from midplan.testbed.trial.logs import Logs
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.waits import Waits
from midplan.testbed.workload import Step

_USUAL_BACK_OFF = 65.0
"""kopf tries a handler again after a minute."""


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
        trap = self._calls.trap = Trap(partial(Names(trial.unharmed).is_meant, trial.point.write))
        # A write must not be held past the end, since other trials may need the operator.
        self._in_force.callback(trap.answer, RESET)
        await waits.actions.take(step)
        began = timeline.now()
        while not await timeline.until(lambda: trap.write, within=1):
            if self._time_left(began) <= 0:
                raise Missed(f"the operator did not make the write {trial.point.write}")
        victim = self._victim(trap)
        await self._logs.mark_fault()
        if trial.fault.harm is Harm.DELETION:
            waits.actions.begin(self._operator.workload.steps[-1])
        timeline.note("fault", "injected", f"{trial.fault.name} injected")
        injection = asynccontextmanager(trial.fault.inject)(victim)
        timeline.note("fault", "landed", await self._in_force.enter_async_context(injection))
        await waits.for_the_end()
        if waits.step.done:
            await self._wait_for_its_next_move(trap)

    async def aclose(self) -> None:
        await self._in_force.aclose()

    def _time_left(self, began: float) -> float:
        """The write is waited for as long as the operator goes on making others.

        Its first write may take longer, since it may have to wait for its Lease.
        """
        waits = self._waits
        writes = [call.t for call in select(waits.step.entries, ApiCalled) if call.changed]
        in_all = waits.time_left(began, self._trial.timers.recovery + waits.ample_time)
        return min(in_all, waits.time_left(writes[-1], waits.ample_time)) if writes else in_all

    async def _wait_for_its_next_move(self, trap: Trap) -> None:
        """A step can be done before the operator is back, or has retried. Either may do harm."""
        trial, write = self._trial, trap.write
        assert write

        def later_calls() -> list[ApiCalled]:
            calls = select(self._waits.step.since("injected"), ApiCalled)
            return [call for call in calls if not (call.routine or call.injected or call.left_out)]

        generated = write.verb == "create" and "*" in Names(trial.unharmed).steady(write.name)
        unheard = any(call.applied for call in select(self._waits.step.entries, ApiCalled))
        if trial.fault.harm is Harm.RESTART:
            await trial.timeline.until(later_calls, within=trial.timers.bound)
        elif generated and unheard:
            await trial.timeline.until(
                lambda: any(call.resource == write.resource for call in later_calls()),
                within=min(_USUAL_BACK_OFF * trial.stage.scale, trial.timers.recovery),
            )

    def _victim(self, trap: Trap) -> Victim:
        trial, operator = self._trial, self._operator
        if not (pod := next((p for p in operator.pods() if p.uid == trap.call.pod_uid), None)):
            raise Missed("the operator's pod went while its write was held")
        if trial.fault.harm is Harm.RESTART:
            operator.refuse_a_blind_kill(pod)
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
