import pytest


@pytest.mark.asyncio
async def test_the_operator_recovers_when_its_worker_is_killed(midplan_experiment):
    outcome = await midplan_experiment("fixed.yaml", fault="kill")
    assert outcome.verdict == "recovered", outcome
