"""`--rerun`: narrows a matrix or a sweep to the cells that did not pass before."""

from collections.abc import Sequence
from pathlib import Path

from typer import Exit, echo

from midplan.base.errors import UsageError
from midplan.testbed.experiment import Experiment
from midplan.testbed.report import load_baseline
from midplan.testbed.report.common import printable
from midplan.testbed.verdict.baseline import Baseline


def read_failed(path: Path) -> Baseline:
    """Ends the command if there is nothing to run."""
    if not (failed := load_baseline(path)).known:
        echo(f"No cell failed in {path}, so there is nothing to run again.")
        raise Exit(0)
    return failed


def only_failed(cells: Sequence[Experiment], failed: Baseline, path: Path) -> list[Experiment]:
    """A fix may remove a write, and so a cell. Such a cell is named, since it is not tested."""
    named = {one: (one.target.label, one.fault.name, one.point.name) for one in cells}
    lost = [each for each in failed.known if not any(each.names(*n) for n in named.values())]
    names = printable(", ".join(f"{each.fault} at {each.at or 'any point'}" for each in lost))
    if not (chosen := [one for one, name in named.items() if failed.names(*name)]):
        raise UsageError(
            f"--rerun: this run has none of the cells that failed in {path}: {names}. Give the "
            "same command and target as then, or run it whole if the operator's writes changed"
        )
    if lost:
        echo(f"Not run again, since this run has no such cell: {names}", err=True)
    return chosen
