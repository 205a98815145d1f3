"""In midplan's own suite the kopf example's test runs on a copy whose work cannot end too soon."""

import pytest
from held_work import open_gate


@pytest.fixture
def midplan_experiment(midplan_experiment, midplan_stage, tmp_path):
    with open_gate(midplan_stage.cluster) as gate:
        copy = gate.copy_kopf_example(tmp_path / "example")
        yield lambda name, **aim: midplan_experiment(copy / name, **aim)
