"""An experiment is a target, a fault and a point. Running it gives a recording, which is judged."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager

from midplan.base.durations import format_duration
from midplan.base.errors import MidplanError, UsageError, choose
from midplan.chaos.faults import CHOICES, ControllerKill, Fault, Hang, NoFault
from midplan.chaos.victim import Missed
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.existing.helper import IMAGE
from midplan.cluster.interface import Unsupported
from midplan.testbed.experiment.steps import Steps
from midplan.testbed.experiment.target import Snapshot, Target, Trial
from midplan.testbed.experiment.timers import Timers
from midplan.testbed.stage import Stage
from midplan.testbed.verdict.entries import LONGEST_RUN, Entry, FaultMissed, Finished, select
from midplan.testbed.verdict.judge import as_baseline, judge
from midplan.testbed.verdict.outcome import GOOD, Outcome
from midplan.testbed.verdict.timeline import Recording, Timeline, Unharmed, first_since_fault


class Experiment:
    """The constructor checks the names, so that a mistake is found before anything starts."""

    def __init__(
        self,
        target: Target,
        fault: str | Fault | None = None,
        at: str | None = None,
        seed: int = 0,
        notice_budget: float | None = None,
    ) -> None:
        self.target, self.seed = target, seed
        self.notice_budget = notice_budget or target.notice_budget
        self.expected: tuple[str, ...] = (*GOOD, *target.also_passes) if target.also_passes else ()
        """The verdicts that pass, if they are not survived and recovered."""
        fault = fault or target.default_fault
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
        """Runs the experiment and judges it.

        `unharmed` is the result of a run with no fault. If it is not given and the verdict depends
        on it, that run is made too.
        """
        timeline, snapshot, logs = Timeline(on_entry), Snapshot(), dict[str, str]()
        with _recording_errors(timeline):
            self.target.check_supported(self.fault, stage.cluster)
            if not unharmed and self.target.unharmed_first and not isinstance(self.fault, NoFault):
                unharmed = await self._run_unharmed(stage, timeline)
                timeline = Timeline(on_entry)
        supported = not timeline.last("missed", "aborted")
        if supported and not (unharmed and unharmed.problem):
            with _recording_errors(timeline):
                snapshot, logs = await self._run_trial(stage, timeline, unharmed)
        entries = timeline.entries
        # Entries after `finished` come from the testbed's own clean-up, so they are not evidence.
        end = next((i + 1 for i, e in enumerate(entries) if e.kind == "finished"), len(entries))
        seen = {"logs": logs, "resource": snapshot.resource, "pods": snapshot.pods}
        recording = self._recording(stage, entries[:end]).model_copy(update=seen)
        if not unharmed and self._needs_baseline(judge(recording)):
            unharmed = await self._run_unharmed(stage, timeline)
        return judge(recording.model_copy(update={"unharmed": unharmed}))

    def unharmed(self) -> "Experiment":
        """Returns the experiment with no fault that this one is compared with."""
        return Experiment(self.target, NoFault(), self.target.unharmed_point(self.point))

    def abandoned(self, stage: Stage, why: str) -> Outcome:
        """Returns an inconclusive outcome, for the report of an experiment that did not finish."""
        entry = Entry(t=0, lane="fault", kind="aborted", text=why)
        return judge(self._recording(stage, [entry]))

    def _needs_baseline(self, outcome: Outcome) -> bool:
        """Returns whether the verdict depends on how the operator behaves with no fault.

        A clean recovery does not, since it shows that the operator can finish. Nor does a wedge of
        a preset, since the presets are known to finish.
        """
        if isinstance(self.fault, NoFault):
            return False
        ready = outcome.entries("ready")
        return (
            outcome.verdict == "stuck"
            or (outcome.verdict == "wedged" and not self.target.preset)
            or bool(outcome.entries("unworked"))
            or bool(outcome.entries("exited") and outcome.verdict == "unsafe" and not ready)
            or any(last.leftovers for last in select(outcome.recording.timeline, Finished))
        )

    async def _run_unharmed(self, stage: Stage, timeline: Timeline) -> Unharmed:
        timeline.note("fault", "comparing", "running it with no fault, to compare")
        return as_baseline(await self.unharmed().run(stage))

    async def _run_trial(
        self, stage: Stage, timeline: Timeline, unharmed: Unharmed | None
    ) -> tuple[Snapshot, dict[str, str]]:
        """Returns the final snapshot and the pods' logs."""
        async with AsyncExitStack() as stack:
            node = None
            if self.fault.needs_node:
                node = await stack.enter_async_context(stage.cluster.spare_node())
            trial = Trial(stage, timeline, self.fault, self.point, node, unharmed)
            operator = await stack.enter_async_context(self.target.deploy(trial))
            timers, snapshot = self.target.timers.scaled(stage.scale), Snapshot()
            with _recording_errors(timeline):
                snapshot = await Steps(
                    trial, operator, timers, self._bound(timers), self.seed
                ).run()
            return snapshot, await operator.logs()

    def _bound(self, timers: Timers) -> float:
        """Returns the seconds within which the operator must react to the fault."""
        if self.fault.harmless:
            return timers.recovery
        if isinstance(self.fault, ControllerKill):
            return timers.bound + 2 * timers.lease_duration
        # The extra time is capped at the budget, because a run that takes longer has failed anyway.
        if extra := self.target.extra_bound(self.point):
            return timers.bound + min(extra, self.notice_budget or extra)
        if isinstance(self.fault, Hang) and timers.deadline:
            return timers.deadline + timers.bound / 2
        return timers.bound

    def _time_to_notice(self, entries: list[Entry], scale: float) -> float | None:
        first = first_since_fault(entries)
        end = first.get("failed") or first.get("overdue")
        if not end or isinstance(self.fault, NoFault):
            return None
        took = end.t - first["injected"].t
        seconds = self.target.time_to_notice(
            self.fault, self.point, scale, first.get("failed"), took
        )
        return None if seconds is None else round(min(seconds, LONGEST_RUN), 3)

    def _replay(self, stage: Stage) -> str:
        """Returns the command line that repeats this experiment."""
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
            if image := stage.cluster.helper_image:
                words.append("--helper-pods")
                if image != IMAGE:
                    words.append(f"--helper-image {shlex.quote(image)}")
        return " ".join(words)

    def _recording(self, stage: Stage, entries: list[Entry]) -> Recording:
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
            notice_budget=min(self.notice_budget, LONGEST_RUN) if self.notice_budget else None,
            expected=self.expected,
            replay=self._replay(stage),
            timeline=tuple(entries),
        )


@contextmanager
def _recording_errors(timeline: Timeline) -> Iterator[None]:
    """Records an error in the timeline, so that it ends this experiment and no other.

    Only a UsageError, which is the user's mistake, is raised.
    """
    try:
        yield
    except UsageError:
        raise
    except (Missed, Unsupported) as error:
        timeline.add(FaultMissed(text=str(error), unsupported=isinstance(error, Unsupported)))
    except (MidplanError, TimeoutError) as error:
        timeline.note("fault", "aborted", str(error) or "a step of the testbed timed out")
