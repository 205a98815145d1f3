"""Takes the step in which the fault is aimed at one of the operator's writes."""

from contextlib import AsyncExitStack, asynccontextmanager

from midplan.chaos.api_proxy.trap import Trap
from midplan.chaos.faults import Harm
from midplan.chaos.victim import Missed, Victim
from midplan.testbed.trial.calls import Calls
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.waits import Waits
from midplan.testbed.workload import Step


async def ambush(
    step: Step,
    trial: Trial,
    operator: Operator,
    calls: Calls,
    waits: Waits,
    in_force: AsyncExitStack,
) -> None:
    """The fault ends when `in_force` is closed."""
    timeline, fault, actions = trial.timeline, trial.fault, waits.actions
    assert trial.point.write
    trap = calls.trap = Trap(trial.point.write)
    await actions.take(step)
    # A write may follow the sign of done, as when the operator tidies up.
    await timeline.until(lambda: trap.write or waits.step.done, within=trial.timers.recovery)
    if not await timeline.until(lambda: trap.write, within=trial.timers.bound):
        raise Missed(f"the operator did not make the write {trial.point.write}")
    if not (pod := next((p for p in operator.pods() if p.uid == trap.call.pod_uid), None)):
        raise Missed("the operator's pod went while its write was held")
    if fault.harm is Harm.DELETION:
        actions.begin(operator.workload.steps[-1])
    victim = Victim(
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
        delete_resource=actions.delete_everything,
    )
    timeline.note("fault", "injected", f"{fault.name} injected")
    proof = await in_force.enter_async_context(asynccontextmanager(fault.inject)(victim))
    timeline.note("fault", "landed", proof)
    await waits.for_the_end()
