"""`midplan sweep`: a fault at each write that an operator makes."""

import time
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from midplan.base.errors import UsageError, choose
from midplan.cli import options


def sweep(
    target: Annotated[
        Path | None, Option(metavar="FILE", help="Your operator. Default: midplan's own.")
    ] = None,
    policy: options.Policy = None,
    fault: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeatable. Default: all but api-stall.")
    ] = None,
    at: Annotated[
        list[str] | None,
        Option(metavar="POINT", help="Repeatable. A point, or a part of its name."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Run unharmed, and list the cells and their likely time.")
    ] = False,
    max_time: Annotated[
        str | None, Option(metavar="DURATION", help="Stop then. The most telling cells go first.")
    ] = None,
    patience: options.Patience = None,
    jobs: options.Jobs = None,
    baseline: options.BaselineFile = None,
    rerun: options.RerunFile = None,
    hold: options.Hold = False,
    cluster: options.Cluster = None,
    context: Annotated[str | None, Option(hidden=True)] = None,
    json_file: options.JsonFile = None,
    html: options.HtmlFile = None,
    junit: options.JunitFile = None,
    markdown: options.MarkdownFile = None,
) -> None:
    """Try each API fault at each write that an operator makes.

    Exits 0 if every cell that ran passed, 1 on a finding, and 3 if it proves nothing.
    """
    from midplan.chaos.faults import WRITE_FAULTS
    from midplan.cli.rerun import read_failed
    from midplan.cli.sweeping import Choices, run_sweep
    from midplan.testbed.external import load_target
    from midplan.testbed.reference import Reference
    from midplan.testbed.report import load_baseline
    from midplan.testbed.settings import TestbedSettings
    from midplan.testbed.sweep.plan import USUAL_FAULTS
    from midplan.testbed.verdict.baseline import Baseline

    if context is not None:
        raise UsageError(
            "a sweep does not run with --context, because it reroutes the API calls of every pod. "
            "Use --cluster kind"
        )
    settings = TestbedSettings.load(cluster=cluster)
    options.check_target(target, policy, None, cluster)
    files = options.Files(json_file, html, junit, markdown)
    limit = options.seconds("--max-time", max_time)
    if limit and hold:
        raise UsageError("--max-time would cut --hold short. Keep one")
    names = fault or (WRITE_FAULTS if rerun else USUAL_FAULTS)
    choices = Choices(
        faults=[choose("fault of a sweep", name, WRITE_FAULTS) for name in names],
        at=at or (),
        jobs=1 if hold else jobs or options.usual_jobs(),
        patience=options.seconds("--patience", patience),
        deadline=time.monotonic() + limit if limit else None,
        dry_run=dry_run,
        baseline=load_baseline(baseline) if baseline else Baseline(),
        rerun=(read_failed(rerun), rerun) if rerun else None,
        hold=hold,
    )
    tested = load_target(target) if target else Reference(policy, settings.chaos)
    raise Exit(run_sweep(settings, tested, choices, files))
