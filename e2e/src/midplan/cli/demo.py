"""`midplan demo`."""

from typer import Exit

from midplan.cli import options

CELLS = [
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
    from midplan.cli.lesson import lesson
    from midplan.cli.live import watch
    from midplan.testbed.experiment.matrix import cells
    from midplan.testbed.reference import Reference
    from midplan.testbed.settings import TestbedSettings

    settings = TestbedSettings.load(cluster=cluster)
    experiments = [cells([Reference(policy)], [fault], ["plan"])[0] for policy, fault in CELLS]
    if not all(experiment.target.preset for experiment in experiments):
        raise UsageError(
            "the demo compares the presets as they are. "
            "Unset MIDPLAN_SERVICE_CONFIG and MIDPLAN_WAIT_FOR_READY, or use `midplan run`"
        )
    outcomes = watch(settings, experiments, len(experiments))
    console = Console(markup=False, highlight=False)
    if odd := [outcome for outcome in outcomes if not outcome.passed]:
        for outcome in odd:
            console.print(f"Not as documented: {outcome}")
        raise Exit(1)
    console.print(lesson(outcomes))
