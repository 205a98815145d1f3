"""The steps of a trial: pick the victim, inject the fault, watch, and record the end state."""

import asyncio
import json
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from midplan.chaos.faults import NoFault
from midplan.chaos.victim import PROOF_TIMEOUT, Missed, Victim
from midplan.kube import Pod
from midplan.testbed.experiment.target import Operator, Snapshot, Trial
from midplan.testbed.experiment.timers import Timers
from midplan.testbed.stage import running
from midplan.testbed.verdict.entries import Aimed, Finished
from midplan.testbed.verdict.timeline import REACTIONS

QUIET_PERIODS = 3
SAMPLE_PERIOD = 1.0


@dataclass(frozen=True)
class Steps:
    trial: Trial
    operator: Operator
    timers: Timers
    bound: float
    seed: int

    async def run(self) -> Snapshot:
        operator, timeline = self.operator, self.trial.timeline
        async with running(self._keep_sampling(), operator.follow()):
            pod = await operator.victim()
            timeline.add(Aimed(text=f"{pod.key.name} is at {self.trial.point.name}", uid=pod.uid))
            async with await self._open_node_access(pod):
                return await self._inject_and_observe(await self._prepare_victim(pod))

    async def _open_node_access(self, pod: Pod) -> AbstractAsyncContextManager[None]:
        """Opens the access to a node that the fault needs.

        If that takes a helper pod, the pod lives for as long as the trial can last.
        """
        trial, timers = self.trial, self.timers
        if not (reaches := trial.fault.reaches):
            return nullcontext()
        longest = PROOF_TIMEOUT * trial.stage.scale + 2 * self.bound + timers.recovery
        pod = await self.operator.controller() if reaches == "controller" else pod
        return trial.stage.cluster.reach(pod, longest, network=reaches == "network")

    async def _prepare_victim(self, pod: Pod) -> Victim:
        trial, operator = self.trial, self.operator
        if trial.fault.silent and trial.point.name != "upload":
            await asyncio.sleep(QUIET_PERIODS * self.timers.keepalive_time)
        await operator.sample()
        if not operator.still_at_point() and not isinstance(trial.fault, NoFault):
            raise Missed(f"the worker had left {trial.point.name} before the fault")
        return Victim(
            trial.stage.cluster,
            trial.point,
            pod,
            operator.controller,
            operator.start_call,
            trial.node,
            self.timers.keepalive_time,
            trial.stage.scale,
            self.seed,
            operator.hang,
        )

    async def _inject_and_observe(self, victim: Victim) -> Snapshot:
        operator, timeline, fault = self.operator, self.trial.timeline, self.trial.fault
        timeline.note("fault", "injected", f"{fault.name} injected")
        async with asynccontextmanager(fault.inject)(victim) as proof:
            timeline.note("fault", "landed", proof)
            operator.start_call()
            await operator.trigger()
            if fault.harmless:
                await operator.release()
            if not await self._reacts() and not await self._may_go_on_after_nudge():
                return await self._finish()
            if fault.lasting and timeline.seen(*REACTIONS):
                await timeline.wait_for("ready", within=self.timers.fault_duration)
        if fault.lasting:
            timeline.note("fault", "ended", f"{fault.name} ended")
        if fault.run_can_finish:
            await operator.release()
        if await self._reacts():  # An operator that was only waiting gets a second bound here.
            await self._wait_for_result()
        return await self._finish()

    async def _reacts(self) -> bool:
        if isinstance(self.trial.fault, NoFault):
            return True
        return await self.trial.timeline.wait_for(*REACTIONS, within=self.bound)

    async def _may_go_on_after_nudge(self) -> bool:
        """Nudges an operator that missed the bound, and returns whether it may still recover."""
        operator, timeline = self.operator, self.trial.timeline
        await operator.sample()
        timeline.note("fault", "overdue", "the bound has passed")
        await operator.nudge()
        timeline.note("fault", "nudged", "changed the object")
        await timeline.wait_for("nudge-handled", *REACTIONS, within=self.timers.nudge)
        return await operator.may_be_waiting() or timeline.seen(*REACTIONS)

    async def _wait_for_result(self) -> None:
        """Waits until the object is Ready, or the operator has given up and tries nothing more."""
        timeline, timers = self.trial.timeline, self.timers

        def gave_up() -> bool:
            last = timeline.last("gave-up", "tried-again", "requeued")
            return last is not None and last.kind == "gave-up"

        deadline = timeline.now() + timers.recovery
        while await timeline.until(
            lambda: timeline.seen("ready") or gave_up(), within=deadline - timeline.now()
        ):
            if timeline.seen("ready"):
                await asyncio.sleep(timers.stay_ready)
                return
            if not await timeline.until(lambda: not gave_up(), within=timers.nudge / 2):
                return

    async def _finish(self) -> Snapshot:
        operator, timeline = self.operator, self.trial.timeline
        await operator.conclude()
        last = timeline.last("ready", "not-ready")
        ready = last is not None and last.kind == "ready"
        leaks = await operator.leaks() if ready else []
        leftovers = await operator.leftovers() if ready else []
        failed_unharmed = isinstance(self.trial.fault, NoFault) and not ready
        pods = await operator.describe_pods() if failed_unharmed else ""
        snapshot = await operator.snapshot()
        stack = await operator.run_final_probes()
        await operator.sample()
        status = (snapshot.resource or {}).get("status")
        timeline.add(
            Finished(
                text="last look",
                leaks=leaks,
                leftovers=leftovers,
                pods=pods,
                status=json.dumps(status, ensure_ascii=False) if status else "",
                error=snapshot.error,
                stack=stack,
            )
        )
        return snapshot

    async def _keep_sampling(self) -> None:
        while True:
            await self.operator.sample()
            await asyncio.sleep(SAMPLE_PERIOD * self.trial.stage.scale)
