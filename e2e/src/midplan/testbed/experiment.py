"""One experiment: wait until the worker is busy, strike, prove it, and watch what follows."""

import asyncio
import shlex
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from midplan.base.durations import format_duration
from midplan.base.errors import MidplanError, UsageError, choose
from midplan.chaos.faults import CHOICES, ControllerKill, Fault, Hang, NoFault
from midplan.chaos.victim import Missed, Victim
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.interface import Unsupported
from midplan.testbed.stage import Stage, running
from midplan.testbed.target import Scene, Subject, Target
from midplan.testbed.timeline import LONGEST_RUN, Entry, Recording, Timeline, Unharmed
from midplan.testbed.timers import Timers
from midplan.testbed.verdict import Outcome, Verdict, as_baseline, judge

QUIET_PERIODS = 3
SAMPLE_PERIOD = 1.0


class Experiment:
    """Making one checks its names, so that a mistake is found before anything starts."""

    def __init__(
        self,
        target: Target,
        fault: str | Fault = "kill",
        at: str | None = None,
        seed: int = 0,
        notice_budget: float | None = None,
    ) -> None:
        self.target, self.seed = target, seed
        self.notice_budget = notice_budget or target.notice_budget
        self.expected: tuple[Verdict, ...] = ()
        """The verdicts that pass, if they are not survived and recovered."""
        self.fault = CHOICES[choose("fault", fault, CHOICES)] if isinstance(fault, str) else fault
        self.point = target.point(at)
        if not self.fault.applies_at(self.point.name):
            where = ", ".join(self.fault.points)
            raise UsageError(f"{self.fault.name} does not apply at {at}. Aim it at one of: {where}")

    async def run(
        self,
        stage: Stage,
        on_entry: Callable[[Entry], None] = lambda entry: None,
        unharmed: Unharmed | None = None,
    ) -> Outcome:
        """With no `unharmed` given, it makes that run afterwards if the verdict depends on it."""
        timeline = Timeline(on_entry)
        logs: dict[str, str] = {}
        with _noting_errors(timeline):
            self.target.admit(self.fault, stage.cluster)
            if not (unharmed and unharmed.problem):
                logs = await self._deploy_and_play(stage, timeline, unharmed)
        entries = timeline.entries
        # What follows the last look is the testbed tidying up, and is no evidence.
        end = next((i + 1 for i, e in enumerate(entries) if e.kind == "finished"), len(entries))
        recording = self._recording(stage, entries[:end], logs)
        if not unharmed and self._needs_baseline(judge(recording)):
            timeline.note("fault", "comparing", "running it again with no fault, to compare")
            unharmed = as_baseline(await Experiment(self.target, NoFault()).run(stage))
        return judge(recording.model_copy(update={"unharmed": unharmed}))

    def abandoned(self, stage: Stage, why: str) -> Outcome:
        """Stands for it in a report, if it was never run to its end."""
        entry = Entry(t=0, lane="fault", kind="aborted", text=why)
        return judge(self._recording(stage, [entry], {}))

    def _needs_baseline(self, outcome: Outcome) -> bool:
        """A clean recovery shows that the subject can finish, and the presets are known to."""
        if isinstance(self.fault, NoFault):
            return False
        ready = outcome.entries("ready")
        return (
            outcome.verdict == "stuck"
            or (outcome.verdict == "wedged" and not self.target.preset)
            or bool(outcome.entries("unworked"))
            or bool(outcome.entries("exited") and outcome.verdict == "unsafe" and not ready)
            or any(entry.data["leftovers"] for entry in outcome.entries("finished"))
        )

    async def _deploy_and_play(
        self, stage: Stage, timeline: Timeline, unharmed: Unharmed | None
    ) -> dict[str, str]:
        """Returns the subject's logs."""
        async with AsyncExitStack() as stack:
            node = None
            if self.fault.needs_node:
                node = await stack.enter_async_context(stage.cluster.spare_node())
            scene = Scene(stage, timeline, self.fault, self.point, node, unharmed)
            subject = await stack.enter_async_context(self.target.deploy(scene))
            with _noting_errors(timeline):
                async with running(_keep_sampling(subject, stage.scale), subject.follow()):
                    await self._play(scene, subject, self.target.timers.scaled(stage.scale))
            return await subject.logs()

    async def _play(self, scene: Scene, subject: Subject, timers: Timers) -> None:
        timeline, fault = scene.timeline, self.fault
        victim = await self._aim(scene, subject, timers)
        timeline.note("fault", "injected", f"{fault.name} injected")
        async with asynccontextmanager(fault.strike)(victim) as proof:
            timeline.note("fault", "landed", proof)
            subject.start_call()
            if fault.harmless:
                await subject.release()
            if not isinstance(fault, NoFault) and not await timeline.since_fault(
                "failed", "ready", within=self._bound(timers)
            ):
                await subject.sample()
                timeline.note("fault", "overdue", "the bound has passed")
                await subject.nudge()
                timeline.note("fault", "nudged", "annotated requestedAt")
                if not await timeline.since_fault("failed", "ready", within=timers.nudge):
                    await _finish(scene, subject)
                    return
            if fault.lasting:
                await timeline.since_fault("ready", within=timers.lasts)
        if fault.lasting:
            timeline.note("fault", "ended", f"{fault.name} ended")
        if fault.spares_run:
            await subject.release()
        if await timeline.since_fault("ready", within=timers.recovery):
            await asyncio.sleep(timers.settle)
        await _finish(scene, subject)

    async def _aim(self, scene: Scene, subject: Subject, timers: Timers) -> Victim:
        pod = await subject.busy_worker()
        scene.timeline.note(
            "fault", "aimed", f"{pod.metadata.name} is at {self.point.name}", uid=pod.uid
        )
        if self.fault.silent and self.point.name != "upload":
            await asyncio.sleep(QUIET_PERIODS * timers.keepalive_time)
        await subject.sample()
        if not subject.still_busy() and not isinstance(self.fault, NoFault):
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
        if isinstance(self.fault, ControllerKill):
            return timers.bound + 2 * timers.lease_duration
        if extra := self.target.extra_bound(self.point):  # past the budget it has failed anyway
            return timers.bound + min(extra, self.notice_budget or extra)
        return timers.deadline + timers.bound / 2 if isinstance(self.fault, Hang) else timers.bound

    def _time_to_notice(self, entries: list[Entry], scale: float) -> float | None:
        start = next((i for i, e in enumerate(entries) if e.kind == "injected"), len(entries))
        first = {entry.kind: entry for entry in reversed(entries[start:])}
        end = first.get("failed") or first.get("overdue")
        if not end or isinstance(self.fault, NoFault):
            return None
        took = end.t - first["injected"].t
        seconds = self.target.time_to_notice(
            self.fault, self.point, scale, first.get("failed"), took
        )
        return None if seconds is None else round(min(seconds, LONGEST_RUN), 3)

    def _replay(self, stage: Stage) -> str:
        words = [f"MIDPLAN_TIME_SCALE={stage.scale:g}"] if stage.scale != 1 else []
        words.append(f"{self.target.command} --fault {self.fault.name} --at {self.point.name}")
        if self.seed:
            words.append(f"--seed {self.seed}")
        if self.notice_budget and self.notice_budget != self.target.notice_budget:
            words.append(f"--notice-budget {format_duration(self.notice_budget)}")
        if stage.cluster.name == "kind":
            words.append("--cluster kind")
        if isinstance(stage.cluster, ExistingCluster):
            words.append(f"--context {shlex.quote(stage.cluster.context)}")
        return " ".join(words)

    def _recording(self, stage: Stage, entries: list[Entry], logs: dict[str, str]) -> Recording:
        target, cluster = self.target, stage.cluster
        return Recording(
            target=target.name,
            policy=target.policy,
            fault=self.fault.name,
            at=self.point.name,
            seed=self.seed,
            cluster=cluster.name,
            stand_ins=cluster.stand_ins,
            timers=target.timers_in_force(self.fault, stage.scale),
            bound=self._bound(target.timers.scaled(stage.scale)),
            not_checked=target.not_checked,
            notice_seconds=self._time_to_notice(entries, stage.scale),
            notice_budget=self.notice_budget and min(self.notice_budget, LONGEST_RUN),
            expected=self.expected,
            replay=self._replay(stage),
            timeline=tuple(entries),
            logs=logs,
        )


@contextmanager
def _noting_errors(timeline: Timeline) -> Iterator[None]:
    """Only the user's mistake is raised. Any other ends this experiment, and spares the rest."""
    try:
        yield
    except UsageError:
        raise
    except (Missed, Unsupported) as error:
        timeline.note("fault", "missed", str(error), unsupported=isinstance(error, Unsupported))
    except (MidplanError, TimeoutError) as error:
        timeline.note("fault", "aborted", str(error) or "a step of the testbed timed out")


async def _finish(scene: Scene, subject: Subject) -> None:
    timeline = scene.timeline
    await subject.conclude()
    last = timeline.last("ready", "not-ready")
    ready = last is not None and last.kind == "ready"
    leaks = await subject.leaks() if ready else []
    leftovers = await subject.leftovers() if ready else []
    pods = await subject.describe_pods() if isinstance(scene.fault, NoFault) and not ready else ""
    await subject.sample()
    timeline.note("fault", "finished", "last look", leaks=leaks, leftovers=leftovers, pods=pods)


async def _keep_sampling(subject: Subject, scale: float) -> None:
    while True:
        await subject.sample()
        await asyncio.sleep(SAMPLE_PERIOD * scale)
