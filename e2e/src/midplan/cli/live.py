"""Runs experiments and scenarios, and shows their progress in the terminal."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column

from midplan.chaos.faults import NO_FAULT
from midplan.cli.holding import Held, Holder
from midplan.cli.options import KubeContext, save
from midplan.cluster.existing import existing_cluster
from midplan.cluster.interface import Unsupported
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import run_all, run_unharmed, worth_running
from midplan.testbed.history.entries import Entry
from midplan.testbed.report.common import count
from midplan.testbed.scenarios import SCENARIOS, ScenarioResult, load_scenario
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage
from midplan.testbed.stage.opening import open_stage
from midplan.testbed.stage.routing import routed
from midplan.testbed.sweep.run import Sweep
from midplan.testbed.verdict.outcome import Outcome

stderr = Console(stderr=True, markup=False, highlight=False)
_LOGGED_KINDS = (
    *("step", "aimed", "landed", "missed", "failed", "overdue", "nudged", "ended", "ready"),
    *("exited", "aborted", "triggered", "busy", "gave-up", "sibling"),
)


@asynccontextmanager
async def stage_for(
    settings: TestbedSettings, context: KubeContext | None = None, *, our_images: bool = True
) -> AsyncIterator[Stage]:
    if context is not None:
        opened = existing_cluster(context.name, helper_image=context.helper_image)
        async with opened as cluster, AsyncExitStack() as cleanup:
            stderr.print(f"Using the context {context.name}, in namespaces of midplan's own...")
            yield Stage(cluster, settings.time_scale, say=stderr.print, cleanup=cleanup)
        return
    stderr.print(f"Starting the {settings.cluster or 'local'} cluster...")
    async with open_stage(settings, stderr.print, our_images=our_images) as stage:
        yield stage


@asynccontextmanager
async def routed_if_possible(stage: Stage, *, wanted: bool) -> AsyncIterator[Stage]:
    async with AsyncExitStack() as stack:
        try:
            stage = await stack.enter_async_context(routed(stage)) if wanted else stage
        except Unsupported as error:
            stderr.print(f"The operator's API calls will not be seen: {error}")
        yield stage


def _wants_proxy(stage: Stage, plan: Sequence[Experiment]) -> bool:
    """The proxy shows whether an operator that seems silent is retrying against the API server."""
    useful = any(not one.target.shows_its_calls for one in plan) and stage.cluster.exclusive
    return useful or any("proxy" in one.fault.needs for one in plan)


def run_with_progress(
    settings: TestbedSettings,
    experiments: Sequence[Experiment],
    jobs: int,
    context: KubeContext | None = None,
    on_abort: Callable[[list[Outcome]], object] = lambda outcomes: None,
    *,
    prune: bool = False,
    holder: Holder | None = None,
) -> list[Outcome]:
    """Runs the experiments, with a progress line each, or one bar if they outnumber `jobs`.

    If Ctrl-C or an error ends the run after some have finished, `on_abort` gets an outcome for
    every experiment. The unfinished ones are inconclusive. With `prune`, the points at which there
    is no worker to hit are left out. If `holder` holds a failure, the cells so far are returned.
    """
    finished: dict[Experiment, Outcome] = {}

    async def main() -> list[Outcome]:
        ours = any(experiment.target.needs_our_images for experiment in experiments)
        async with (
            stage_for(settings, context, our_images=ours) as plain,
            routed_if_possible(plain, wanted=_wants_proxy(plain, experiments)) as stage,
        ):
            stage = holder.on(stage) if holder else stage
            if any(one.fault is not NO_FAULT for one in experiments):
                stderr.print("Running with no fault, twice, to compare with...")
            with stderr.status("The unharmed runs"):
                await run_unharmed(stage, experiments, jobs)
            plan = worth_running(stage, experiments) if prune else experiments
            view = _Lines(plan) if len(plan) <= jobs else Bar(plan)

            def keep(experiment: Experiment, outcome: Outcome) -> None:
                finished[experiment] = outcome
                view.outcome(experiment, outcome)

            if holder:
                holder.pause = view.progress.stop
            try:
                with view.progress:
                    return await run_all(stage, plan, 1 if holder else jobs, view.entry, keep)
            except Held as held:
                return [*finished.values(), held.outcome]
            except BaseException:
                if finished:
                    why = "the matrix was stopped before this cell had finished"
                    on_abort([finished.get(one) or one.abandoned(stage, why) for one in plan])
                raise

    return asyncio.run(main())


def run_scenario(name: str, settings: TestbedSettings, json_file: Path | None) -> int:
    """Runs a scenario, prints its results, and returns the exit status."""

    async def main() -> list[ScenarioResult]:
        async with stage_for(settings) as stage:
            with stderr.status(f"Playing {name}"):
                return await load_scenario(name)(stage)

    results = asyncio.run(main())
    typer.echo(f"{name}: {SCENARIOS[name]}")
    for number, result in enumerate(results, 1):
        verdict = "as described" if result.as_described else f"NOT as described ({result.expected})"
        typer.secho(f"\n{number}. {result.title}: {result.observed}, {verdict}", bold=True)
        for line in "\n".join(result.evidence).splitlines():
            typer.echo(f"   {line}")
    passed = all(result.as_described for result in results)
    if json_file:
        result_json = {"version": 1, "scenario": name, "as_described": passed}
        save(
            json_file,
            json.dumps(result_json | {"acts": [asdict(result) for result in results]}, indent=1),
        )
    return 0 if passed else 1


def _label(experiment: Experiment) -> str:
    return f"{experiment.target.label} + {experiment.fault.name} at {experiment.point.name}"


def _text(template: str, ratio: int | None = None) -> TextColumn:
    column = Column(no_wrap=True, overflow="ellipsis", ratio=ratio)
    return TextColumn(template, markup=False, table_column=column)


class _Lines:
    def __init__(self, experiments: Sequence[Experiment]) -> None:
        columns = _text("{task.description}"), TimeElapsedColumn(), _text("{task.fields[now]}", 1)
        self.progress = _progress(*columns)
        self._tasks = {
            one: self.progress.add_task(_label(one), total=1, now="starting the operator")
            for one in experiments
        }

    def entry(self, experiment: Experiment, entry: Entry) -> None:
        text = entry.text.partition("\n")[0]
        if entry.kind not in ("visit", "event", "wrote"):
            self.progress.update(self._tasks[experiment], now=text)
        if not stderr.is_terminal and entry.kind in _LOGGED_KINDS:
            stderr.print(f"{entry.t:5.1f}s {_label(experiment)}: {text[:120]}", soft_wrap=True)

    def outcome(self, experiment: Experiment, outcome: Outcome) -> None:
        self.progress.update(self._tasks[experiment], now=outcome.verdict, completed=1)


class Bar:
    def __init__(self, experiments: Sequence[Experiment], sweep: Sweep | None = None) -> None:
        """For a sweep, it shows the time that is left."""
        last = _text("{task.description}", 1)
        self.progress = _progress(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), last)
        self._task = self.progress.add_task("", total=len(experiments))
        self._sweep, self._began, self._left = sweep, time.monotonic(), len(experiments)
        self._total = len(experiments)

    def entry(self, experiment: Experiment, entry: Entry) -> None:
        pass

    def outcome(self, experiment: Experiment, outcome: Outcome) -> None:
        self._left -= 1
        line = f"{_label(experiment)}: {outcome.verdict}"
        if self._sweep and self._left:
            due = f", and {count(n, 'replay')}" if (n := self._sweep.replays_due) else ""
            line = f"about {minutes(self._seconds_left(self._sweep))} left{due}. {line}"
        self.progress.update(self._task, advance=1, description=line)
        if not stderr.is_terminal:
            stderr.print(f"[{self._total - self._left}/{self._total}] {line}", soft_wrap=True)

    def _seconds_left(self, sweep: Sweep) -> float:
        """The estimate gives way to the measured pace as cells finish."""
        share_left = self._left / self._total
        whole = time.monotonic() - self._began + share_left * sweep.likely_seconds
        return share_left * whole


def minutes(seconds: float) -> str:
    return f"{math.ceil(seconds / 60)} min" if seconds > 90 else f"{math.ceil(seconds / 10)}0 s"


def _progress(*columns: ProgressColumn) -> Progress:
    quiet = not stderr.is_terminal
    return Progress(*columns, console=stderr, transient=True, expand=True, disable=quiet)
