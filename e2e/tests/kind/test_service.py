"""An operator that Helm installs, and that dials its worker by the DNS name of a Service."""

import pytest
from zoo_targets import run_and_uninstall, zoo_file

from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.core]


async def test_the_name_leads_to_the_new_worker_when_the_old_one_vanishes(
    midplan_stage, gate, tmp_path
):
    target = load_target(zoo_file(tmp_path, gate, "service", metrics={"port": 8080}))
    (outcome,) = await run_and_uninstall(midplan_stage, [Experiment(target, "vanish")], jobs=1)
    assert outcome.verdict == "recovered", outcome
    victim, successor = dict.fromkeys(entry.data["name"] for entry in outcome.entries("pod"))
    busy = [entry.text for entry in outcome.entries("busy")]
    assert busy == [f"{victim} is busy", f"{successor} is busy"]
    assert victim in outcome.entries("aimed")[0].text
