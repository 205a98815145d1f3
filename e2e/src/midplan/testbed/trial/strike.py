"""Takes the step at which the fault is aimed: it picks the victim, injects, and ends the fault."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from midplan.base.errors import MidplanError
from midplan.chaos.faults import Harm
from midplan.chaos.victim import PROOF_TIMEOUT, Missed, Victim
from midplan.cluster.interface import SpareNode, Unsupported
from midplan.cluster.placement import new_pods_go_to
from midplan.kube import Key, Pod
from midplan.kube.resources import NAMESPACES
from midplan.testbed.history import usual_steps
from midplan.testbed.history.entries import Aimed, Busy, FaultEnded, Worked
from midplan.testbed.stage import WaitTimeout
from midplan.testbed.stage.pods import run_of
from midplan.testbed.trial.logs import Logs
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.waits import Waits
from midplan.testbed.trial.workers import Workers
from midplan.testbed.workload import Step

QUIET_PERIODS = 3
"""A silent fault lands after this many keepalive periods, since pings have been known to stop."""


class Strike:
    def __init__(
        self, trial: Trial, operator: Operator, workers: Workers, waits: Waits, logs: Logs
    ) -> None:
        self._trial, self._timeline, self._fault = trial, trial.timeline, trial.fault
        self._operator, self._sandbox = operator, operator.sandbox
        self._workers, self._waits, self._actions = workers, waits, waits.actions
        self._node: SpareNode | None = None
        self._placement, self._access, self._in_force = (AsyncExitStack() for _ in range(3))
        self._logs = logs

    @asynccontextmanager
    async def prepared(self, node: SpareNode | None) -> AsyncIterator[None]:
        """Sends new workers to the node until the victim is picked.

        A fault that wedges the operator stays in force to the end of this block.
        """
        self._node, kube, namespace = node, self._sandbox.kube, self._sandbox.workers_namespace
        async with self._placement, self._access, self._in_force:
            if node:
                if not await kube.find(NAMESPACES, Key("", namespace)):
                    raise Unsupported(f"it needs the namespace {namespace} first. List it in setup")
                await self._placement.enter_async_context(
                    new_pods_go_to(kube, namespace, node.name)
                )
                await self._operator.make_room()
            yield

    async def take(self, step: Step) -> None:
        timeline, fault, waits = self._timeline, self._fault, self._waits
        hanging = fault.harm is Harm.HANG
        if not self._trial.point.before:
            await self._actions.take(step, hanging=hanging)
        victim = await self._aim()
        timeline.note("fault", "injected", f"{fault.name} injected")
        proof = await self._in_force.enter_async_context(asynccontextmanager(fault.inject)(victim))
        timeline.note("fault", "landed", proof)
        self._operator.start_call()
        if self._trial.point.before:
            timeline.note("fault", "triggered", f"the action of the step {step.name} is taken")
            await self._actions.take(step, hanging=hanging)
        if fault.harm is Harm.NONE:
            await self._operator.release()
        in_time = await timeline.until(waits.has_reacted, within=self._patience())
        if not in_time and await waits.probe():
            return
        await self._end(victim)
        # An operator that was only waiting gets a second bound here.
        if await timeline.until(waits.has_reacted, within=self._patience()):
            await self._actions.end_hang()
            await waits.for_the_end()

    async def _end(self, victim: Victim) -> None:
        timeline, fault = self._timeline, self._fault
        if fault.lasting and self._waits.has_reacted():
            lasts = self._trial.timers.fault_duration
            await timeline.until(lambda: self._waits.step.done, within=lasts)
        await self._in_force.aclose()
        if fault.lasting:
            spared = False
            with suppress(MidplanError):  # A node that was destroyed cannot be asked.
                spared = await victim.cluster.process_state(victim.pod) == "running"
            timeline.add(FaultEnded(text=f"{fault.name} ended", spared=spared))
        if fault.run_can_finish:
            await self._operator.release()

    def _patience(self) -> float:
        """Returns the bound, plus the step's usual time if the fault does not stop all of it."""
        trial = self._trial
        usual = usual_steps(trial.point.step, trial.unharmed)
        several = any(len(each.busy) > 1 for each in usual)
        goes_on = several or trial.point.before or self._fault.run_can_finish
        return trial.blank.bound + (
            self._waits.usual_time if goes_on and not trial.point.call else 0
        )

    async def _aim(self) -> Victim:
        trial, operator, timers = self._trial, self._operator, self._trial.timers
        worker = await operator.held_worker() or await self._find_worker()
        pod = worker or await operator.controller()
        if self._fault.harm is Harm.RESTART:
            operator.refuse_a_blind_kill(await operator.controller())
        text = f"{pod.key.name} is the victim, at {trial.point.name}"
        self._timeline.add(Aimed(text=text, uid=run_of(worker) if worker else ""))
        if worker:
            self._sandbox.allow_deletion(worker)
        await self._placement.aclose()
        victim = Victim(
            trial.stage.cluster,
            trial.point,
            pod,
            operator.controller,
            timers.keepalive_time,
            trial.stage.scale,
            trial.blank.seed,
            self._node,
            trial.stage.proxy,
            operator.hang,
            operator.start_call,
        )
        longest = PROOF_TIMEOUT * trial.stage.scale + 3 * trial.blank.bound + timers.recovery
        await self._access.enter_async_context(await self._fault.access(victim, longest))
        if self._fault.harm.silent and trial.point.name != "upload":
            await asyncio.sleep(QUIET_PERIODS * timers.keepalive_time)
        await self._logs.mark_fault()
        await operator.sample()
        if worker and not await self._still_at_point(worker):
            raise Missed(f"the worker had left {trial.point.name} before the fault")
        return victim

    async def _find_worker(self) -> Pod | None:
        """Returns the worker to hit, or None for an operator that has none.

        Among several, the seed chooses.
        """
        trial, waits, busy = self._trial, self._waits, self._operator.workload.busy
        seed, within = trial.blank.seed, trial.timers.recovery

        def found() -> Pod | None:
            live, step = self._workers.live(), waits.step
            if trial.point.before:
                ready = [pod for pod in live if pod.ready]
                return ready[seed % len(ready)] if ready else None
            if step.done or step.gave_up:
                raise Missed("the step had ended before a worker was seen at work")
            count = min(len(each.busy) for each in usual_steps(step.name, trial.unharmed))
            runs = [each.uid for each in step.busy[seed % count :]]
            return next((pod for run in runs for pod in live if run_of(pod) == run), None)

        if not self._operator.workload.has_workers:
            if busy and (sign := busy.sign) and not trial.point.before:
                await self._timeline.until(
                    lambda: self._actions.signs.holds(sign) or waits.step.done, within=within
                )
                if waits.step.done or not self._actions.signs.holds(sign):
                    raise Missed(f"the operator was not seen busy, by this sign: {sign.text}")
            return None
        try:
            return await trial.stage.eventually(
                f"a worker at {trial.point.name}", found, within / trial.stage.scale, every=0.02
            )
        except WaitTimeout as error:
            raise Missed(str(error)) from None

    async def _still_at_point(self, worker: Pod) -> bool:
        alive = await self._sandbox.cluster.process_state(worker) == "running"
        step, run = self._waits.step, run_of(worker)
        said = [e.kind for e in step.entries if isinstance(e, Busy | Worked) and e.uid == run]
        finished = step.done or 0 < said.count("busy") <= said.count("worked")
        return alive and self._operator.still_held() and not finished
