"""Running experiments while a person watches."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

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

from midplan.cli.options import KubeContext
from midplan.cluster.existing import existing_cluster
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import run_all
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage
from midplan.testbed.stage.opening import open_stage
from midplan.testbed.verdict.entries import Entry
from midplan.testbed.verdict.outcome import Outcome

errors = Console(stderr=True, markup=False, highlight=False)
_WORTH_A_LINE = (
    *("aimed", "landed", "missed", "failed", "overdue", "nudged", "ended", "ready"),
    *("exited", "aborted", "comparing", "triggered", "resumed", "gave-up", "probed", "sibling"),
)


@asynccontextmanager
async def stage_for(
    settings: TestbedSettings, context: KubeContext | None = None, *, our_images: bool = True
) -> AsyncIterator[Stage]:
    if context is not None:
        opened = existing_cluster(context.name, helper_image=context.helper_image)
        async with opened as cluster, AsyncExitStack() as cleanup:
            errors.print(f"Using the context {context.name}, in namespaces of midplan's own...")
            yield Stage(cluster, settings.time_scale, say=errors.print, cleanup=cleanup)
        return
    errors.print(f"Starting the {settings.cluster or 'local'} cluster...")
    async with open_stage(settings, errors.print, our_images=our_images) as stage:
        yield stage


def watch(
    settings: TestbedSettings,
    experiments: Sequence[Experiment],
    jobs: int,
    context: KubeContext | None = None,
    salvage: Callable[[list[Outcome]], None] = lambda outcomes: None,
) -> list[Outcome]:
    """A few experiments get a live line each. Many get one bar.

    If Ctrl-C or an error ends it early, `salvage` gets every cell: the unfinished as inconclusive.
    """
    finished: dict[Experiment, Outcome] = {}

    async def main() -> list[Outcome]:
        ours = any(experiment.target.needs_our_images for experiment in experiments)
        async with stage_for(settings, context, our_images=ours) as stage:
            view = _Lines(experiments) if len(experiments) <= jobs else _Bar(experiments)

            def keep(experiment: Experiment, outcome: Outcome) -> None:
                finished[experiment] = outcome
                view.outcome(experiment, outcome)

            try:
                with view.progress:
                    return await run_all(stage, experiments, jobs, view.entry, keep)
            except BaseException:
                if finished:
                    why = "the matrix was stopped before this cell had finished"
                    salvage([finished.get(one) or one.abandoned(stage, why) for one in experiments])
                raise

    return asyncio.run(main())


def _label(experiment: Experiment) -> str:
    return f"{experiment.target.policy} + {experiment.fault.name} at {experiment.point.name}"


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
        if entry.kind not in ("visit", "event"):
            self.progress.update(self._tasks[experiment], now=text)
        if not errors.is_terminal and entry.kind in _WORTH_A_LINE:
            errors.print(f"{entry.t:5.1f}s {_label(experiment)}: {text[:120]}", soft_wrap=True)

    def outcome(self, experiment: Experiment, outcome: Outcome) -> None:
        self.progress.update(self._tasks[experiment], now=outcome.verdict, completed=1)


class _Bar:
    def __init__(self, experiments: Sequence[Experiment]) -> None:
        last = _text("{task.description}", 1)
        self.progress = _progress(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), last)
        self._task = self.progress.add_task("", total=len(experiments))

    def entry(self, experiment: Experiment, entry: Entry) -> None:
        pass

    def outcome(self, experiment: Experiment, outcome: Outcome) -> None:
        line = f"{_label(experiment)}: {outcome.verdict}"
        self.progress.update(self._task, advance=1, description=line)
        if not errors.is_terminal:
            task = self.progress.tasks[0]
            errors.print(f"[{task.completed:.0f}/{task.total}] {line}", soft_wrap=True)


def _progress(*columns: ProgressColumn) -> Progress:
    quiet = not errors.is_terminal
    return Progress(*columns, console=errors, transient=True, expand=True, disable=quiet)
