"""`midplan run`, `midplan matrix` and `midplan report`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from midplan.base.errors import UsageError, choose
from midplan.cli import options

if TYPE_CHECKING:
    from midplan.testbed.verdict import Outcome

Expect = Annotated[str | None, Option(metavar="VERDICT", help="Exit 0 on this verdict alone.")]


def run(
    scenario: Annotated[str, Argument(help="See `midplan list`.")] = "runner-killed",
    policy: options.Policy = None,
    fault: Annotated[str | None, Option(metavar="NAME", help="The fault. [MIDPLAN_FAULT]")] = None,
    at: Annotated[str | None, Option(metavar="POINT", help="Where it lands. [MIDPLAN_AT]")] = None,
    seed: options.Seed = None,
    cluster: options.Cluster = None,
    expect: Expect = None,
    json_file: options.JsonFile = None,
    html: options.HtmlFile = None,
    junit: options.JunitFile = None,
) -> None:
    """Run one experiment or scenario.

    Exits 0 on survived or recovered; 1 on wedged, stuck or unsafe; 3 if the fault did not land.
    """
    from rich.console import Console

    from midplan.cli.live import watch
    from midplan.cli.scenario import play
    from midplan.testbed.experiment import Experiment
    from midplan.testbed.reference import Reference
    from midplan.testbed.report import story
    from midplan.testbed.scenarios import EXPERIMENT, SCENARIOS
    from midplan.testbed.settings import TestbedSettings
    from midplan.testbed.verdict import EXIT_CODES, VERDICTS

    settings = TestbedSettings.load(fault=fault, at=at, seed=seed, cluster=cluster)
    options.check_writable(json_file, html, junit)
    if (scenario := choose("scenario", scenario, SCENARIOS)) != EXPERIMENT:
        if any([policy, fault, at, expect, html, junit]):
            raise UsageError(
                f"{scenario} takes only --cluster and --json: the rest is for {EXPERIMENT}"
            )
        raise Exit(play(scenario, settings, json_file))
    wanted = expect and choose("verdict", expect, VERDICTS)
    target = Reference(policy, settings.chaos)
    (outcome,) = watch(
        settings, [Experiment(target, settings.fault, settings.at, settings.seed)], 1
    )
    code = EXIT_CODES[outcome.verdict]
    if wanted:
        code = 0 if outcome.verdict == wanted else code or 1
    Console().print(story(outcome))
    if json_file:
        options.save(json_file, json.dumps(outcome.to_json(), indent=1))
    _save([outcome], None, html, junit, lambda _: code == 0)
    raise Exit(code)


def matrix(
    policy: Annotated[
        list[str] | None, Option(metavar="NAME|FILE", help="Repeatable. Default: every preset.")
    ] = None,
    fault: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeatable. Default: all.")
    ] = None,
    at: Annotated[
        list[str] | None, Option(metavar="POINT", help="Repeatable, or all. [MIDPLAN_AT]")
    ] = None,
    seed: options.Seed = None,
    cluster: options.Cluster = None,
    jobs: Annotated[int | None, Option(min=1, help="Cells at once. Default: 4 a core.")] = None,
    json_file: options.JsonFile = None,
    html: options.HtmlFile = None,
    junit: options.JunitFile = None,
) -> None:
    """Run policies against faults.

    Exits 0 if every cell was judged, and the presets' cells are as documented.
    """
    from rich.console import Console

    from midplan.chaos.faults import FAULTS
    from midplan.chaos.points import POINTS
    from midplan.cli.live import watch
    from midplan.controller.policies import PRESETS
    from midplan.testbed.matrix import as_documented, cells
    from midplan.testbed.reference import Reference
    from midplan.testbed.report import table
    from midplan.testbed.settings import TestbedSettings

    settings = TestbedSettings.load(seed=seed, cluster=cluster)
    options.check_writable(json_file, html, junit)
    targets = [Reference(name, settings.chaos) for name in dict.fromkeys(policy or PRESETS)]
    points = list(POINTS) if at == ["all"] else at or [settings.at]
    experiments = cells(targets, fault or list(FAULTS), points, settings.seed)
    outcomes = watch(settings, experiments, jobs or min(4 * (os.cpu_count() or 1), 16))
    odd = [
        outcome
        for experiment, outcome in zip(experiments, outcomes, strict=True)
        if outcome.verdict != "skipped" and not as_documented(experiment, outcome)
    ]
    console = Console(markup=False, highlight=False)
    console.print(table(outcomes))
    skipped = [outcome for outcome in outcomes if outcome.verdict == "skipped"]
    for outcome in skipped + odd:
        console.print(str(outcome))
    console.print(f"{len(outcomes)} cells, {len(odd)} not as documented, {len(skipped)} skipped.")
    _save(outcomes, json_file, html, junit, lambda outcome: outcome not in odd)
    if odd or skipped == outcomes:
        raise Exit(3 if all(outcome.verdict == "inconclusive" for outcome in odd) else 1)


def report(
    file: Annotated[Path, Argument(help="What --json saved, from run or matrix.")],
    json_file: options.JsonFile = None,
    html: options.HtmlFile = None,
    junit: options.JunitFile = None,
) -> None:
    """Judge a saved run again, and render it. It needs no cluster."""
    from rich.console import Console

    from midplan.testbed.report import load, story, table
    from midplan.testbed.verdict import EXIT_CODES

    options.check_writable(json_file, html, junit)
    outcomes = load(file)
    Console().print(story(outcomes[0]) if len(outcomes) == 1 else table(outcomes))
    _save(outcomes, json_file, html, junit, lambda outcome: not EXIT_CODES[outcome.verdict])


def _save(
    outcomes: Sequence[Outcome],
    json_file: Path | None,
    html: Path | None,
    junit: Path | None,
    passes: Callable[[Outcome], bool],
) -> None:
    from midplan.testbed.report import to_html, to_json, to_junit

    if json_file:
        options.save(json_file, to_json(outcomes))
    if html:
        options.save(html, to_html(outcomes))
    if junit:
        options.save(junit, to_junit(outcomes, passes))
