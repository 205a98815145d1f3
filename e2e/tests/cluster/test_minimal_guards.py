"""Holds the minimal example's README to its tables, by making their edits in copies of it."""

import re
from pathlib import Path

import pytest
from held_work import replace_once

from midplan.testbed import load_target
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import run_all

# Twelve controllers start at once, which would starve the tests beside them.
pytestmark = [pytest.mark.alone, pytest.mark.asyncio(loop_scope="session")]

EXAMPLE = Path(__file__).parents[3] / "examples/minimal"
IMAGE = "midplan-minimal:dev"


def table(first_heading):
    readme = (EXAMPLE / "README.md").read_text()
    text = re.search(rf"^\| {first_heading} \|.*?\n\n", readme, re.M | re.S)[0]
    rows = text.strip().splitlines()[2:]
    return [[cell.strip(" *`") for cell in row.split("|")[1:-1]] for row in rows]


def copy_without(guards, gate, folder):
    gate.copy_minimal_example(folder)
    edits = {guard: edit for guard, *edit in table("Guard")}
    for guard in guards:
        name, old, new = edits[guard]
        replace_once(folder / name, old, new)
    # Copies that shared an image's name would have to take turns.
    for file in (folder / name for name in ("controller.py", "manifests.yaml", "target.yaml")):
        file.write_text(file.read_text().replace(IMAGE, f"{folder.name}:dev"))
    return folder / "target.yaml"


def first_loss(outcome):
    found = re.search(r"Work ended with (\w+)", "\n".join(outcome.history.logs.values()))
    return found[1] if found else ""


async def test_each_row_of_the_readme_is_true(midplan_stage, gate, tmp_path):
    rows = table("Removed")
    removed = [row[0].split(", ") for row in rows]
    assert set().union(*removed) == {row[0] for row in table("Guard")}
    experiments = [
        Experiment(load_target(copy_without(guards, gate, tmp_path / f"row-{number}")), row[1])
        for number, (guards, row) in enumerate(zip(removed, rows, strict=True))
    ]
    outcomes = await run_all(midplan_stage, experiments, jobs=12)
    print(*outcomes, sep="\n\n")
    found = [
        [row[0], row[1], outcome.verdict, first_loss(outcome)]
        for row, outcome in zip(rows, outcomes, strict=True)
    ]
    assert found == [row[:4] for row in rows]
