"""An experiment is a target, a fault and a point. Its trial is compared with unharmed ones."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.metadata import version

from midplan.base.durations import format_duration
from midplan.base.errors import MidplanError, UsageError, choose
from midplan.chaos.faults import CHOICES, NO_FAULT, WRITE_FAULTS, Fault
from midplan.chaos.points import Point
from midplan.chaos.victim import Missed
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.existing.helper import IMAGE
from midplan.cluster.interface import Unsupported
from midplan.testbed.check.finding import GOOD
from midplan.testbed.check.reactions import first_notice
from midplan.testbed.experiment.target import Target
from midplan.testbed.history import History, usual_steps
from midplan.testbed.history.entries import LONGEST_RUN, Entry, FaultMissed, Settled, latest
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage import Stage, together
from midplan.testbed.stage.routing import routed
from midplan.testbed.trial.operator import Trial
from midplan.testbed.trial.run import TrialRun
from midplan.testbed.verdict.judge import judge, problem_of, rests_on_time
from midplan.testbed.verdict.outcome import Outcome

OnEntry = Callable[[Entry], None]
_VERSION = version("midplan")


class Experiment:
    """The constructor checks the names, so that a mistake is found before anything starts."""

    def __init__(
        self,
        target: Target,
        fault: str | Fault | None = None,
        at: str | None = None,
        seed: int = 0,
        notice_budget: float | None = None,
        patience: float | None = None,
    ) -> None:
        """`patience` is how long the operator has to come through a fault at a write."""
        self.target, self.seed, self.patience = target, seed, patience
        self.notice_budget = notice_budget or target.notice_budget
        self.expected: tuple[str, ...] = (*GOOD, "gave-up") if "gave-up" in target.allow else ()
        """The verdicts that pass, if they are not survived and recovered."""
        self.point = target.point(at)
        self.fault = fault if isinstance(fault, Fault) else _fault_at(self.point, fault, target)
        self.workload_key = target.workload_key(self.point)
        if not self.fault.applies_at(self.point):
            where = ", ".join(each.name for each in target.points if self.fault.applies_at(each))
            raise UsageError(f"{self.fault.name} does not apply at {at}. Aim it at one of: {where}")

    async def run(self, stage: Stage, on_entry: OnEntry = lambda entry: None) -> Outcome:
        if self.fault is NO_FAULT:
            history, *_ = self._unharmed(stage) or [await self.trial(stage, on_entry)]
            seen = {
                name: getattr(history, name) for name in ("timeline", "logs", "resource", "pods")
            }
            return judge(self._blank(stage).model_copy(update=seen))
        if reason := self.why_unavailable(stage):
            return self.skipped(stage, reason)
        if "proxy" in self.fault.needs and not stage.proxy:
            async with routed(stage) as with_proxy:
                return await self.run(with_proxy, on_entry)
        if problem_of(await self.run_unharmed(stage, on_entry)):
            return self.judge(stage, self._blank(stage))
        if not self.has_a_victim(stage):
            reason = f"with no fault there is no worker to hit {self.point.summary}"
            return self.skipped(stage, reason)
        history = await self.trial(stage, on_entry)
        again = await self.trial(stage, on_entry) if self.must_be_replayed(stage, history) else None
        return self.judge(stage, history, again)

    def judge(self, stage: Stage, history: History, again: History | None = None) -> Outcome:
        repeat = again.timeline if again else ()
        return judge(history.model_copy(update={"repeat": repeat}), self._unharmed(stage))

    def must_be_replayed(self, stage: Stage, history: History) -> bool:
        """A failure counts only if it repeats, where it is at a write or load could explain it."""
        if self.point.write:
            return self.judge(stage, history).failed
        return rests_on_time(history, self._unharmed(stage))

    async def run_unharmed(
        self, stage: Stage, on_entry: OnEntry = lambda entry: None, *, overlap: bool = True
    ) -> Sequence[History]:
        """Returns two runs with no fault, which are made once on a stage."""
        target, runs = self.target, stage.unharmed[self.workload_key]
        async with runs.lock:
            if not runs.histories:
                one = Experiment(target, NO_FAULT, self.point.name)
                first = one.trial(stage, on_entry, probed=not target.shows_its_calls)
                if overlap and not target.one_at_a_time:
                    runs.histories = await together(first, one.trial(stage))
                elif problem_of(histories := [await first]):
                    runs.histories = histories
                else:
                    runs.histories = [*histories, await one.trial(stage)]
        return runs.histories

    def why_unavailable(self, stage: Stage) -> str:
        return self.fault.why_unavailable(self.target.lacks(stage.cluster))

    def has_a_victim(self, stage: Stage) -> bool:
        """Returns whether the unharmed runs had something to hit at the point."""
        if self.point.call or self.point.write or not self.target.has_workers:
            return True
        usual = usual_steps(self.point.step, self._unharmed(stage))
        if not self.point.before:
            return bool(usual) and all(step.busy for step in usual)
        at_rest = [latest(step.earlier, Settled) for step in usual]
        return bool(usual) and all(settled and settled.workers for settled in at_rest)

    def abandoned(self, stage: Stage, why: str) -> Outcome:
        """Returns an inconclusive outcome, for the report of an experiment that did not finish."""
        return self._not_run(stage, Entry(lane="fault", kind="aborted", text=why))

    def skipped(self, stage: Stage, why: str) -> Outcome:
        return self._not_run(stage, FaultMissed(text=why, unsupported=True))

    def _unharmed(self, stage: Stage) -> Sequence[History]:
        return stage.unharmed[self.workload_key].histories

    def _not_run(self, stage: Stage, reason: Entry) -> Outcome:
        return judge(self._blank(stage).model_copy(update={"timeline": (reason,)}))

    async def trial(
        self, stage: Stage, on_entry: OnEntry = lambda entry: None, *, probed: bool = False
    ) -> History:
        timers, blank = self.target.timers.scaled(stage.scale), self._blank(stage)
        if self.point.write:
            timers = replace(
                timers, recovery=max(timers.recovery, blank.bound), cleanup=blank.bound
            )
        unharmed = self._unharmed(stage) if blank.harmed else ()
        trial = Trial(
            stage, Timeline(on_entry), self.fault, self.point, timers, blank, unharmed, probed
        )
        history = None
        with _recording_errors(trial.timeline):
            spare = stage.cluster.spare_node() if "node" in self.fault.needs else nullcontext()
            async with spare as node, self.target.deploy(trial) as operator:
                with _recording_errors(trial.timeline):
                    history = await TrialRun(trial, operator).run(node)
                logs = await operator.sandbox.logs() if history is None else history.logs
                history = (history or trial.history()).model_copy(update={"logs": logs})
        history = history or trial.history()
        return history.model_copy(update={"notice_seconds": self._time_to_notice(history, stage)})

    def _time_to_notice(self, history: History, stage: Stage) -> float | None:
        if self.point.write or not (step := history.harmed_step):
            return None
        noticed, injected = first_notice(step, self._unharmed(stage)), step.first("injected")
        if not (injected and (end := noticed or step.first("overdue"))):
            return None
        took = end.t - injected.t
        seconds = self.target.time_to_notice(self.fault, self.point, stage.scale, noticed, took)
        return None if seconds is None else round(min(seconds, LONGEST_RUN), 3)

    def _replay(self, stage: Stage) -> str:
        """Returns the command line that repeats this experiment."""
        words = [f"MIDPLAN_TIME_SCALE={stage.scale:g}"] if stage.scale != 1 else []
        words += [
            self.target.command,
            "--fault",
            self.fault.name,
            "--at",
            shlex.quote(self.point.name),
        ]
        if self.patience:
            words.append(f"--patience {format_duration(self.patience)}")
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

    def bound(self, stage: Stage) -> float:
        if not self.point.write:
            return self.target.bound(self.fault, self.point, stage.scale, self.notice_budget)
        # The work may have to be done again, which takes up to as long as the target allows it.
        usual = max(self.fault.patience, self.target.timers.recovery)
        return (self.patience or usual) * stage.scale

    def _blank(self, stage: Stage) -> History:
        target, cluster = self.target, stage.cluster
        return History(
            midplan_version=_VERSION,
            target=target.name,
            policy=target.label,
            fault=self.fault.name,
            harm=self.fault.harm,
            at=self.point.name,
            seed=self.seed,
            cluster=cluster.name,
            stand_ins=cluster.stand_ins,
            timers=target.timers_in_force(self.fault, stage.scale),
            bound=self.bound(stage),
            allow=target.allow,
            mask=target.mask,
            not_checked=target.not_checked,
            notice_budget=min(self.notice_budget, LONGEST_RUN) if self.notice_budget else None,
            expected=self.expected,
            replay=self._replay(stage),
            timeline=(),
        )


def _fault_at(point: Point, name: str | None, target: Target) -> Fault:
    usual = next(iter(WRITE_FAULTS)) if point.write else target.default_fault
    name = choose("fault", name or usual, CHOICES | WRITE_FAULTS)
    if found := (WRITE_FAULTS if point.write else CHOICES).get(name):
        return found
    if point.write:
        raise UsageError(f"{name} cannot land at a write. Use one of: {', '.join(WRITE_FAULTS)}")
    raise UsageError(f"{name} lands at a write. Give one with --at, or use `midplan sweep`")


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
