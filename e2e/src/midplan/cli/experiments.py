"""`midplan demo`, `midplan run`, `midplan matrix`, `midplan report` and `midplan list`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo, secho

from midplan.base.errors import UsageError, choose
from midplan.cli import options

Expect = Annotated[str | None, Option(metavar="VERDICT", help="Exit 0 on this verdict alone.")]

_DEMO_CELLS = [
    ("incident", "kill"),
    ("fail-fast", "kill"),
    ("fail-fast", "freeze"),
    ("hardened", "kill"),
    ("hardened", "freeze"),
]


def demo(cluster: options.Cluster = None) -> None:
    """Show the wedge and the cure side by side, on a real control plane."""
    from rich.console import Console

    from midplan.base.errors import UsageError
    from midplan.cli.demo_summary import demo_summary
    from midplan.cli.live import run_with_progress
    from midplan.testbed.experiment.matrix import cells
    from midplan.testbed.reference import Reference
    from midplan.testbed.settings import TestbedSettings

    settings = TestbedSettings.load(cluster=cluster)
    experiments = [
        cells([Reference(policy)], [fault], ["plan"])[0] for policy, fault in _DEMO_CELLS
    ]
    if not all(experiment.target.preset for experiment in experiments):
        raise UsageError(
            "the demo compares the presets as they are. "
            "Unset MIDPLAN_SERVICE_CONFIG and MIDPLAN_WAIT_FOR_READY, or use `midplan run`"
        )
    outcomes = run_with_progress(settings, experiments, len(experiments))
    console = Console(markup=False, highlight=False)
    if unexpected := [outcome for outcome in outcomes if not outcome.passed]:
        for outcome in unexpected:
            console.print(f"Not as documented: {outcome}")
        raise Exit(1)
    console.print(demo_summary(outcomes))


def run(
    scenario: Annotated[str, Argument(help="See `midplan list`.")] = "runner-killed",
    policy: options.Policy = None,
    target: Annotated[
        Path | None, Option(metavar="FILE", help="Test the operator that this file describes.")
    ] = None,
    fault: Annotated[str | None, Option(metavar="NAME", help="The fault. [MIDPLAN_FAULT]")] = None,
    at: Annotated[
        str | None, Option(metavar="POINT", help="Where it lands. [MIDPLAN_AT, unless --target]")
    ] = None,
    seed: options.Seed = None,
    cluster: options.Cluster = None,
    context: options.Context = None,
    helper_pods: options.HelperPods = False,
    helper_image: options.HelperImage = None,
    expect: Expect = None,
    hold: options.Hold = False,
    patience: options.Patience = None,
    notice_budget: options.NoticeBudget = None,
    as_written: options.AsWritten = False,
    json_file: options.JsonFile = None,
    html: options.HtmlFile = None,
    junit: options.JunitFile = None,
    markdown: options.MarkdownFile = None,
) -> None:
    """Run one experiment or scenario.

    Exits 0 on survived or recovered; 1 on any other verdict, or over the budget; 3 if it proves
    nothing.
    """
    from midplan.cli.holding import Holder
    from midplan.cli.live import run_scenario, run_with_progress
    from midplan.cli.reports import publish_one
    from midplan.testbed.check.finding import VERDICTS
    from midplan.testbed.experiment import Experiment
    from midplan.testbed.external import load_target
    from midplan.testbed.reference import Reference
    from midplan.testbed.scenarios import EXPERIMENT, SCENARIOS
    from midplan.testbed.settings import TestbedSettings
    from midplan.testbed.verdict.baseline import Baseline
    from midplan.testbed.verdict.outcome import exit_code

    settings = TestbedSettings.load(
        fault=fault,
        at=None if target else at,
        seed=seed,
        cluster=cluster,
        notice_budget=notice_budget,
    )
    options.check_target(target, policy, context, cluster)
    where = options.kube_context(context, helper_pods, helper_image)
    files = options.Files(json_file, html, junit, markdown)
    if (scenario := choose("scenario", scenario, SCENARIOS)) != EXPERIMENT:
        others = policy, target, fault, at, expect, hold, patience, notice_budget, as_written
        if any([*others, html, junit, markdown]):
            raise UsageError(
                f"{scenario} takes only --cluster and --json: the rest is for {EXPERIMENT}"
            )
        raise Exit(run_scenario(scenario, settings, json_file))
    wanted = choose("verdict", expect, VERDICTS) if expect else None
    tested = (
        load_target(target) if target else Reference(policy, settings.chaos, as_written=as_written)
    )
    point = at if target else settings.at
    chosen = settings.fault if "fault" in settings.model_fields_set else None
    waits = options.seconds("--patience", patience)
    experiment = Experiment(tested, chosen, point, settings.seed, settings.notice_budget, waits)
    if waits and not experiment.point.write:
        raise UsageError("--patience is for a fault at a write. Drop it, or set the file's bound")
    if experiment.point.write and where:
        raise UsageError(
            f"{experiment.fault.name} at a write does not run with --context. Use kind"
        )
    if wanted:  # With --expect the verdict alone decides, unless the user also set a budget.
        experiment.expected = tuple(verdict for verdict in VERDICTS if verdict == wanted)
        experiment.notice_budget = settings.notice_budget
    holder = Holder(Baseline()) if hold else None
    (outcome,) = run_with_progress(settings, [experiment], 1, where, holder=holder)
    publish_one(outcome, files)
    raise Exit(exit_code([outcome]))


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
        list[str] | None,
        Option(metavar="POINT", help="Repeatable, or all. [MIDPLAN_AT, unless --target]"),
    ] = None,
    seed: options.Seed = None,
    cluster: options.Cluster = None,
    context: options.Context = None,
    helper_pods: options.HelperPods = False,
    helper_image: options.HelperImage = None,
    jobs: options.Jobs = None,
    baseline: options.BaselineFile = None,
    rerun: options.RerunFile = None,
    hold: options.Hold = False,
    notice_budget: options.NoticeBudget = None,
    as_written: options.AsWritten = False,
    json_file: options.JsonFile = None,
    html: options.HtmlFile = None,
    junit: options.JunitFile = None,
    markdown: options.MarkdownFile = None,
) -> None:
    """Run policies, or your own operators, against faults.

    Exits 0 if every cell that ran passed: it survived or recovered within the budget, or it is a
    preset's and is as documented.
    """
    from midplan.chaos.faults import CHOICES, FAULTS
    from midplan.cli.holding import Holder
    from midplan.cli.live import run_with_progress
    from midplan.cli.reports import publish
    from midplan.cli.rerun import only_failed, read_failed
    from midplan.controller.policies import PRESETS
    from midplan.testbed.experiment.matrix import cells
    from midplan.testbed.external import load_target
    from midplan.testbed.reference import Reference
    from midplan.testbed.report import load_baseline
    from midplan.testbed.settings import TestbedSettings
    from midplan.testbed.verdict.baseline import Baseline

    settings = TestbedSettings.load(seed=seed, cluster=cluster, notice_budget=notice_budget)
    options.check_target(target, policy, context, cluster)
    where = options.kube_context(context, helper_pods, helper_image)
    files = options.Files(json_file, html, junit, markdown)
    targets = [load_target(path) for path in dict.fromkeys(target or ())] or [
        Reference(name, settings.chaos, as_written=as_written)
        for name in dict.fromkeys(policy or PRESETS)
    ]
    every = [point.name for each in targets for point in each.points]
    default_points = every if target or rerun else [settings.at]
    points = every if at == ["all"] else at or default_points
    faults = fault or list(FAULTS if all(each.preset for each in targets) else CHOICES)
    experiments = cells(targets, faults, points, settings.seed, settings.notice_budget)
    if rerun:
        experiments = only_failed(experiments, read_failed(rerun), rerun)

    known = load_baseline(baseline) if baseline else Baseline()
    show = partial(publish, files=files, baseline=known)
    outcomes = run_with_progress(
        settings,
        experiments,
        jobs or options.usual_jobs(),
        where,
        show,
        prune=points is every,
        holder=Holder(known) if hold else None,
    )
    raise Exit(show(outcomes))


def report(
    file: Annotated[Path, Argument(help="What --json saved, from run, matrix or sweep.")],
    baseline: options.BaselineFile = None,
    write_baseline: Annotated[
        Path | None, Option(metavar="FILE", help="List its failures as known, in a new file.")
    ] = None,
    json_file: options.JsonFile = None,
    html: options.HtmlFile = None,
    junit: options.JunitFile = None,
    markdown: options.MarkdownFile = None,
) -> None:
    """Judge a saved run again, and render it. It needs no cluster."""
    from midplan.cli.reports import marked, publish, publish_one
    from midplan.testbed.report import load, load_baseline
    from midplan.testbed.verdict.baseline import Baseline

    files = options.Files(json_file, html, junit, markdown)
    options.check_writable(write_baseline)
    outcomes = marked(load(file), load_baseline(baseline)) if baseline else load(file)
    if write_baseline and write_baseline.exists():
        raise UsageError(f"{write_baseline} is there already, with its reasons. Name another file")
    if write_baseline:
        options.save(write_baseline, Baseline.of(outcomes).to_yaml())
        echo(f"Wrote {write_baseline}. Give each of its entries a reason.", err=True)
    if len(outcomes) == 1 and not outcomes[0].known:
        publish_one(outcomes[0], files, alone=False)
    else:
        publish(outcomes, files)


def list_all() -> None:
    """List the scenarios, faults, points and policies."""
    from midplan.chaos.faults import CHOICES, WRITE_FAULTS
    from midplan.chaos.points import POINTS
    from midplan.controller.policies import PRESETS, resolve
    from midplan.link import Policy
    from midplan.testbed.scenarios import SCENARIOS

    def guards(policy: Policy) -> str:
        waits = any(entry.get("waitForReady") for entry in policy.service_config["methodConfig"])
        has = {
            "keepalive": policy.keepalive,
            "deadlines": policy.deadlines,
            "pod watch": policy.pod_watch,
        }
        return ", ".join(
            [f"waitForReady {str(waits).lower()}", *(n for n, on in has.items() if on)]
        )

    sections = {
        "Scenarios": SCENARIOS,
        "Faults": {name: type(fault).__doc__ or "" for name, fault in CHOICES.items()},
        "Faults at a write": {
            name: type(each).__doc__ or "" for name, each in WRITE_FAULTS.items()
        },
        "Points": {name: point.summary for name, point in POINTS.items()},
        "Points of a target": {
            "busy": "while a worker is busy in the first step",
            "idle": "while the worker is idle, before the target file's trigger",
            "during-STEP": "while a worker is busy in a later step, such as delete",
            "before-STEP": "while the operator is at rest, before that step",
            "VERB:RESOURCE/NAME": "at that write of the operator's. See `midplan sweep --dry-run`",
        },
        "Policies": {name: guards(resolve(name)) for name in PRESETS},
    }
    for title, rows in sections.items():
        secho(title, bold=True)
        echo("".join(f"  {name:<19}{text}\n" for name, text in rows.items()))
