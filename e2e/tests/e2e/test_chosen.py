"""The one experiment that MIDPLAN_POLICY, MIDPLAN_FAULT, MIDPLAN_AT and MIDPLAN_SEED name."""

import pytest
from rich.console import Console

from midplan.testbed.experiment import Experiment
from midplan.testbed.matrix import documented
from midplan.testbed.reference import Reference
from midplan.testbed.report import story
from midplan.testbed.settings import TestbedSettings

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_the_chosen_experiment_ends_as_documented_or_else_well(midplan_experiment):
    settings = TestbedSettings.load()
    chosen = Reference(chaos=settings.chaos), settings.fault, settings.at, settings.seed
    outcome = await midplan_experiment(*chosen)
    Console().print(story(outcome))
    assert outcome.verdict in (documented(Experiment(*chosen)) or ("recovered", "survived"))
