"""Runs a sweep for the command line: its plan, its progress and its report."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from typer import echo

from midplan.base.durations import format_duration
from midplan.base.errors import UsageError
from midplan.chaos.faults import NO_FAULT, WRITE_FAULTS
from midplan.cli.holding import Held, Holder
from midplan.cli.live import Bar, minutes, stage_for, stderr
from midplan.cli.options import Files
from midplan.cli.reports import publish, publish_one
from midplan.cli.rerun import only_failed
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.target import Target
from midplan.testbed.history import History
from midplan.testbed.report.common import count, grouped
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage
from midplan.testbed.stage.routing import routed
from midplan.testbed.sweep.plan import Plan, plan_of
from midplan.testbed.sweep.run import Sweep
from midplan.testbed.verdict.baseline import Baseline
from midplan.testbed.verdict.judge import judge
from midplan.testbed.verdict.outcome import exit_code


@dataclass(frozen=True)
class Choices:
    faults: Sequence[str]
    at: Sequence[str]
    jobs: int
    patience: float | None
    deadline: float | None
    """This is a reading of `time.monotonic`."""
    dry_run: bool
    baseline: Baseline
    rerun: tuple[Baseline, Path] | None
    """The cells to run, and the file that lists them."""
    hold: bool


def run_sweep(settings: TestbedSettings, target: Target, choices: Choices, files: Files) -> int:
    """Returns the exit status."""

    async def main() -> int:
        async with stage_for(settings, our_images=target.needs_our_images) as plain:
            if reason := WRITE_FAULTS["api-error"].why_unavailable(target.lacks(plain.cluster)):
                raise UsageError(f"{target.name} cannot be swept: {reason}")
            async with routed(plain) as stage:
                stderr.print("Running with no fault, twice, to list the operator's writes...")
                with stderr.status("The unharmed runs"):
                    unharmed = await Experiment(target, NO_FAULT).run_unharmed(stage)
                if failed := [each for each in map(judge, unharmed) if not each.passed]:
                    stderr.print("There is nothing to sweep, since it fails with no fault.")
                    publish_one(failed[0], files)
                    return exit_code(failed)
                return await _sweep(stage, target, unharmed, choices, files)

    return asyncio.run(main())


async def _sweep(
    stage: Stage, target: Target, unharmed: Sequence[History], choices: Choices, files: Files
) -> int:
    plan = plan_of(unharmed)
    cells = [
        Experiment(target, fault, point.name, patience=choices.patience)
        for fault, point in plan.cells(choices.faults, choices.at)
    ]
    if not cells:
        raise UsageError(_why_empty(plan))
    if choices.rerun:
        cells = only_failed(cells, *choices.rerun)
    holder = Holder(choices.baseline)
    stage = holder.on(stage) if choices.hold else stage
    sweep = Sweep(stage, cells, unharmed, choices.jobs, hurried=bool(choices.deadline))
    by_point = grouped(cells, lambda cell: cell.point.name)
    size = f"{count(len(cells), 'cell')} at {count(len(by_point), 'write')}"
    size += f", in about {minutes(sweep.likely_seconds)} if all pass. A cell that fails may wait "
    size += f"{format_duration(cells[0].bound(stage))}, and then as long again in its replay."
    if choices.dry_run:
        for name in (point.name for point in plan.points if point.name in by_point):
            echo(f"{name}\n    {', '.join(cell.fault.name for cell in by_point[name])}")
        echo("\n".join(["", *(f"Left out {text}" for text in plan.omissions), ""]))
        echo(size)
        return 0
    stderr.print(size)
    bar = Bar(cells, sweep)
    holder.pause, show = bar.progress.stop, partial(publish, files=files, baseline=choices.baseline)
    try:
        with bar.progress, suppress(TimeoutError):
            async with asyncio.timeout(choices.deadline and choices.deadline - time.monotonic()):
                await sweep.run(bar.outcome)
    except Held as held:
        rest = sweep.outcomes("--hold stopped the sweep", on_purpose=True)
        title = held.outcome.history.title
        return show([held.outcome if each.history.title == title else each for each in rest])
    except BaseException:
        show(sweep.outcomes("the sweep was stopped before this cell had finished"))
        raise
    return show(sweep.outcomes("--max-time ran out", on_purpose=True))


def _why_empty(plan: Plan) -> str:
    if plan.points:
        names = "".join(f"\n  {point.name}" for point in plan.points)
        return f"no cell matches --fault and --at. The operator's writes are:{names}"
    return (
        "no write of the operator was seen. It must call the API server with its pod's token, by "
        "the usual address. If it has several pods, name the one that writes under operator"
    )
