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
    target: Annotated[
        Path | None, Option(metavar="FILE", help="Test the operator that this file describes.")
    ] = None,
    fault: Annotated[str | None, Option(metavar="NAME", help="The fault. [MIDPLAN_FAULT]")] = None,
    at: Annotated[str | None, Option(metavar="POINT", help="Where it lands. [MIDPLAN_AT]")] = None,
    seed: options.Seed = None,
    cluster: options.Cluster = None,
    context: options.Context = None,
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
    from midplan.testbed.external import load_target
    from midplan.testbed.reference import Reference
    from midplan.testbed.report import story
    from midplan.testbed.scenarios import EXPERIMENT, SCENARIOS
    from midplan.testbed.settings import TestbedSettings
    from midplan.testbed.verdict import EXIT_CODES, VERDICTS

    settings = TestbedSettings.load(
        fault=fault, at=None if target else at, seed=seed, cluster=cluster
    )
    options.check_target(target, policy, context, cluster)
    options.check_writable(json_file, html, junit)
    if (scenario := choose("scenario", scenario, SCENARIOS)) != EXPERIMENT:
        if any([policy, target, fault, at, expect, html, junit]):
            raise UsageError(
                f"{scenario} takes only --cluster and --json: the rest is for {EXPERIMENT}"
            )
        raise Exit(play(scenario, settings, json_file))
    wanted = expect and choose("verdict", expect, VERDICTS)
    tested = load_target(target) if target else Reference(policy, settings.chaos)
    experiment = Experiment(tested, settings.fault, at if target else settings.at, settings.seed)
    (outcome,) = watch(settings, [experiment], 1, context)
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
    target: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Repeatable. Your operator, not ours.")
    ] = None,
    fault: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeatable. Default: all.")
    ] = None,
    at: Annotated[
        list[str] | None, Option(metavar="POINT", help="Repeatable, or all. [MIDPLAN_AT]")
    ] = None,
    seed: options.Seed = None,
    cluster: options.Cluster = None,
    context: options.Context = None,
    jobs: Annotated[int | None, Option(min=1, help="Cells at once. Default: 4 a core.")] = None,
    json_file: options.JsonFile = None,
    html: options.HtmlFile = None,
    junit: options.JunitFile = None,
) -> None:
    """Run policies, or your own operators, against faults.

    Exits 0 if every cell was judged, the presets' cells are as documented, and a target's passed.
    """
    from rich.console import Console

    from midplan.chaos.faults import FAULTS
    from midplan.cli.live import watch
    from midplan.controller.policies import PRESETS
    from midplan.testbed.external import load_target
    from midplan.testbed.matrix import as_documented, cells
    from midplan.testbed.reference import Reference
    from midplan.testbed.report import table
    from midplan.testbed.settings import TestbedSettings
    from midplan.testbed.verdict import EXIT_CODES

    settings = TestbedSettings.load(seed=seed, cluster=cluster)
    options.check_target(target, policy, context, cluster)
    options.check_writable(json_file, html, junit)
    targets = [load_target(path) for path in dict.fromkeys(target or ())] or [
        Reference(name, settings.chaos) for name in dict.fromkeys(policy or PRESETS)
    ]
    every = [point.name for point in targets[0].points]
    points = every if at == ["all"] else at or (every if target else [settings.at])
    experiments = cells(targets, fault or list(FAULTS), points, settings.seed)
    outcomes = watch(settings, experiments, jobs or min(4 * (os.cpu_count() or 1), 16), context)
    odd = [
        outcome
        for experiment, outcome in zip(experiments, outcomes, strict=True)
        if outcome.verdict != "skipped"
        and (EXIT_CODES[outcome.verdict] if target else not as_documented(experiment, outcome))
    ]
    console = Console(markup=False, highlight=False)
    console.print(table(outcomes))
    skipped = [outcome for outcome in outcomes if outcome.verdict == "skipped"]
    for outcome in skipped + odd:
        console.print(str(outcome))
    amiss = "did not pass" if target else "not as documented"
    console.print(f"{len(outcomes)} cells, {len(odd)} {amiss}, {len(skipped)} skipped.")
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
