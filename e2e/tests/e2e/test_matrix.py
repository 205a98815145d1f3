"""The presets' 52 verdicts. Both clusters are held to the one table, and so to each other."""

import asyncio

import pytest

from midplan.chaos.faults import FAULTS
from midplan.controller.policies import PRESETS
from midplan.testbed.experiment.matrix import cells, run_all
from midplan.testbed.reference import Reference

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.heavy]

# A column for each preset: incident, fail-fast, keepalive and hardened.
VERDICTS = {
    "kill": "wedged recovered recovered recovered",
    "vanish": "wedged recovered recovered recovered",
    "delete": "wedged recovered recovered recovered",
    "force-delete": "wedged recovered recovered recovered",
    "evict": "wedged recovered recovered recovered",
    "node-loss": "wedged wedged recovered recovered",
    "freeze": "wedged wedged recovered recovered",
    "partition": "wedged wedged recovered recovered",
    "hang": "wedged wedged wedged recovered",
    "controller-kill": "recovered recovered recovered recovered",
    "blip": "survived survived survived survived",
    "slow-start": "survived survived survived survived",
    "slow-plan": "survived survived survived survived",
}


def with_marks(fault):
    return pytest.param(fault, marks=[pytest.mark.spare_node] if fault == "node-loss" else [])


@pytest.mark.parametrize("fault", [with_marks(fault) for fault in VERDICTS])
async def test_each_preset_gets_its_documented_verdict(midplan_experiment, fault):
    # The seed decides how a node loss ends, so both endings are covered.
    runs = (
        midplan_experiment(Reference(name), fault, "plan", seed)
        for seed, name in enumerate(PRESETS)
    )
    outcomes = await asyncio.gather(*runs)
    verdicts = [outcome.verdict for outcome in outcomes]
    assert verdicts == VERDICTS[fault].split(), "\n".join(map(str, outcomes))


@pytest.mark.core
@pytest.mark.spare_node
async def test_every_fault_lands_and_the_default_policy_comes_through(midplan_stage):
    experiments = cells([Reference("hardened")], list(FAULTS), ["plan"])
    outcomes = await run_all(midplan_stage, experiments, jobs=3)
    print(*outcomes, sep="\n\n")
    landed = {each.history.fault: each.verdict for each in outcomes if each.entries("landed")}
    assert landed == {fault: row.split()[-1] for fault, row in VERDICTS.items()}
