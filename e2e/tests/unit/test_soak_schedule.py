import pytest

from midplan.base.errors import UsageError
from midplan.cli.soak import soak
from midplan.testbed.soak.faults import NODE_FAULTS, schedule


@pytest.mark.parametrize("rate", [1, 3])
def test_the_rate_sets_how_many_faults_there_are_but_not_how_many_need_a_node(rate):
    steps = schedule(1, 600, rate)
    assert len(steps) == pytest.approx(600 * rate, rel=0.15)
    on_nodes = [step.fault for step in steps if step.fault in NODE_FAULTS]
    assert (len(on_nodes), set(on_nodes)) == (20, {"node-loss", "node-deletion"})
    assert steps[-1].at < 600


@pytest.mark.parametrize("rate", [0, -1, 1000, float("nan")])
def test_a_rate_out_of_range_is_refused(rate):
    with pytest.raises(UsageError, match="--rate must be"):
        soak(rate=rate)
