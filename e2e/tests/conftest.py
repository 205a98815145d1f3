import pytest


@pytest.fixture(scope="module")
def gate(midplan_stage):
    """Holds the work of this module's target files."""
    from held_work import open_gate

    with open_gate(midplan_stage.cluster) as gate:
        yield gate
