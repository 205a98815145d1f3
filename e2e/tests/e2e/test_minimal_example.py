"""The minimal example with all its guards. ../cluster/test_minimal_guards.py has the controls."""

import shutil
from pathlib import Path

import pytest

from midplan.chaos.faults import FAULTS
from midplan.testbed import load_target
from midplan.testbed.experiment.matrix import cells, run_all

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.spare_node]

ROOT = Path(__file__).parents[3]


async def test_it_recovers_from_every_fault_that_applies(midplan_stage, gate, tmp_path):
    target = gate.copy_minimal_example(tmp_path / "examples/minimal") / "target.yaml"
    # Its Dockerfile copies these too.
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    shutil.copytree(ROOT / "controller/src", tmp_path / "controller/src")
    faults = [name for name, fault in FAULTS.items() if "runner" not in fault.needs]
    experiments = cells([load_target(target)], faults, ["busy"])
    outcomes = await run_all(midplan_stage, experiments, jobs=5)
    print(*outcomes, sep="\n\n")
    verdicts = {outcome.history.fault: outcome.verdict for outcome in outcomes}
    assert verdicts == dict.fromkeys(faults, "recovered")
