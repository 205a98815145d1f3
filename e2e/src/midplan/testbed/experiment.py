"""One experiment: wait until the worker is busy, strike, prove it, and watch what follows."""

import asyncio
import shlex
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager

from midplan.base.errors import UsageError, choose
from midplan.chaos.faults import FAULTS, ControllerKill, Fault, Hang
from midplan.chaos.victim import Missed, Victim
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.interface import Unsupported
from midplan.testbed.stage import Stage, running
from midplan.testbed.target import Scene, Subject, Target
from midplan.testbed.timeline import Entry, Recording, Timeline
from midplan.testbed.timers import Timers
from midplan.testbed.verdict import Outcome, judge

QUIET_PERIODS = 3
SAMPLE_PERIOD = 1.0


class Experiment:
    """Making one checks its names, so that a mistake is found before anything starts."""

    def __init__(
        self, target: Target, fault: str | Fault = "kill", at: str | None = None, seed: int = 0
    ) -> None:
        self.target, self.seed = target, seed
        self.fault = FAULTS[choose("fault", fault, FAULTS)] if isinstance(fault, str) else fault
        self.point = target.point(at)
        if not self.fault.applies_at(self.point.name):
            where = ", ".join(self.fault.points)
            raise UsageError(f"{self.fault.name} does not apply at {at}. Aim it at one of: {where}")

    async def run(
        self, stage: Stage, on_entry: Callable[[Entry], None] = lambda entry: None
    ) -> Outcome:
        timeline, timers = Timeline(on_entry), self.target.timers.scaled(stage.scale)
        logs: dict[str, str] = {}
        async with AsyncExitStack() as stack:
            subject = None
            try:
                self.target.admit(self.fault, stage.cluster)
                node = None
                if self.fault.needs_node:
                    node = await stack.enter_async_context(stage.cluster.spare_node())
                scene = Scene(stage, timeline, self.fault, self.point, node)
                subject = await stack.enter_async_context(self.target.deploy(scene))
                async with running(_keep_sampling(subject, stage.scale)):
                    await self._play(scene, subject, timers)
            except (Missed, Unsupported) as error:
                timeline.note(
                    "fault", "missed", str(error), unsupported=isinstance(error, Unsupported)
                )
            entries = timeline.entries
            # What follows the last look is the testbed tidying up, and is no evidence.
            end = next((i + 1 for i, e in enumerate(entries) if e.kind == "finished"), len(entries))
            if subject:
                logs = await subject.logs()
        return judge(self._recording(stage, timers, entries[:end], logs))

    async def _play(self, scene: Scene, subject: Subject, timers: Timers) -> None:
        timeline, fault = scene.timeline, self.fault
        victim = await self._aim(scene, subject, timers)
        timeline.note("fault", "injected", f"{fault.name} injected")
        async with asynccontextmanager(fault.strike)(victim) as proof:
            timeline.note("fault", "landed", proof)
            subject.start_call()
            if fault.harmless:
                await subject.release()
            if not await timeline.since_fault("failed", "ready", within=self._bound(timers)):
                await subject.sample()
                timeline.note("fault", "overdue", "the bound has passed")
                await subject.nudge()
                timeline.note("fault", "nudged", "annotated requestedAt")
                if not await timeline.since_fault("failed", "ready", within=timers.nudge):
                    await _finish(timeline, subject)
                    return
            if fault.lasting:
                await timeline.since_fault("ready", within=timers.lasts)
        if fault.lasting:
            timeline.note("fault", "ended", f"{fault.name} ended")
        if fault.spares_run:
            await subject.release()
        if await timeline.since_fault("ready", within=timers.recovery):
            await asyncio.sleep(timers.settle)
        await _finish(timeline, subject)

    async def _aim(self, scene: Scene, subject: Subject, timers: Timers) -> Victim:
        pod = await subject.busy_worker()
        scene.timeline.note(
            "fault", "aimed", f"{pod.metadata.name} is at {self.point.name}", uid=pod.uid
        )
        if self.fault.silent and self.point.name != "upload":
            await asyncio.sleep(QUIET_PERIODS * timers.keepalive_time)
        await subject.sample()
        if not subject.still_busy():
            raise Missed(f"the worker had left {self.point.name} before the fault")
        return Victim(
            scene.stage.cluster,
            self.point,
            pod,
            subject.controller,
            subject.start_call,
            scene.node,
            timers.keepalive_time,
            scene.stage.scale,
            self.seed,
        )

    def _bound(self, timers: Timers) -> float:
        if self.fault.harmless:
            return timers.recovery
        if isinstance(self.fault, Hang):
            return timers.deadline + timers.bound / 2
        return timers.bound + 2 * timers.lease_duration * isinstance(self.fault, ControllerKill)

    def _recording(
        self, stage: Stage, timers: Timers, entries: list[Entry], logs: dict[str, str]
    ) -> Recording:
        target, cluster = self.target, stage.cluster
        replay = f"{target.command} --fault {self.fault.name} --at {self.point.name}"
        replay += f" --seed {self.seed}" * bool(self.seed)
        replay += " --cluster kind" * (cluster.name == "kind")
        if isinstance(cluster, ExistingCluster):
            replay += f" --context {shlex.quote(cluster.context)}"
        return Recording(
            target=target.name,
            policy=target.policy,
            fault=self.fault.name,
            at=self.point.name,
            seed=self.seed,
            cluster=cluster.name,
            stand_ins=cluster.stand_ins,
            timers=target.timers_in_force(self.fault, stage.scale),
            bound=self._bound(timers),
            not_checked=target.not_checked,
            replay=f"MIDPLAN_TIME_SCALE={stage.scale:g} " * (stage.scale != 1) + replay,
            timeline=tuple(entries),
            logs=logs,
        )


async def _finish(timeline: Timeline, subject: Subject) -> None:
    last = timeline.last("ready", "not-ready")
    leaks = await subject.leaks() if last and last.kind == "ready" else []
    await subject.sample()
    timeline.note("fault", "finished", "last look", leaks=leaks)


async def _keep_sampling(subject: Subject, scale: float) -> None:
    while True:
        await subject.sample()
        await asyncio.sleep(SAMPLE_PERIOD * scale)
