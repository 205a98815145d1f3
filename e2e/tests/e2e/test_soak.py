import pytest

from midplan.testbed.reference.sandbox import Setup
from midplan.testbed.soak.run import soak

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.heavy]


async def test_a_short_soak_ends_well(midplan_stage):
    result = await soak(midplan_stage, Setup(), seed=3, objects=4, duration=10)
    assert result.problems == []
    assert "controller-kill" in result.landed
    assert len(result.landed) > 2
