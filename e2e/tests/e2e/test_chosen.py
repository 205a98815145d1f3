"""The one experiment that MIDPLAN_POLICY, MIDPLAN_FAULT, MIDPLAN_AT and MIDPLAN_SEED name."""

from dataclasses import replace

import pytest
from rich.console import Console

from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import documented
from midplan.testbed.reference import Reference
from midplan.testbed.report import run_details
from midplan.testbed.settings import TestbedSettings

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.core]


async def test_the_chosen_experiment_ends_as_documented_or_else_well(midplan_experiment):
    settings = TestbedSettings.load()
    subject = Reference(chaos=settings.chaos)
    subject.notice_budget = settings.notice_budget or subject.notice_budget
    chosen = subject, settings.fault, settings.at, settings.seed
    outcome = await midplan_experiment(*chosen)
    Console().print(run_details(outcome), crop=False)
    expected = outcome.history.model_copy(update={"expected": documented(Experiment(*chosen))})
    assert replace(outcome, history=expected).passed, outcome
