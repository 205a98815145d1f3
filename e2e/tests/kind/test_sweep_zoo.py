"""Sweeps of operators whose bugs are known. No sweep is told at which write to look.

`make e2e-all` runs these on kind. They run on the local cluster too, if this file is named.
"""

import pytest
import pytest_asyncio
from sweeps import BUGS, sweep, sweep_file

from midplan.chaos.faults import WRITE_FAULTS
from midplan.testbed.external import load_target
from midplan.testbed.known_bad.controllers import COMMAND
from midplan.testbed.reference import Reference
from midplan.testbed.stage import together
from midplan.testbed.stage.routing import routed
from midplan.testbed.verdict.causes import by_cause

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.alone]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def stage(midplan_stage):
    async with routed(midplan_stage) as stage:
        yield stage


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def swept(stage, tmp_path_factory, request):
    """Sweeps each selected bug with the fault that shows it. They mostly wait, so they overlap."""
    tests = (item for item in request.session.items if "swept" in item.fixturenames)
    names, folder = [item.callspec.params["name"] for item in tests], tmp_path_factory.mktemp("zoo")
    sweeps = (
        sweep(stage, load_target(sweep_file(folder, name)), [BUGS[name][0]], patience=8, jobs=2)
        for name in names
    )
    return dict(zip(names, await together(*sweeps), strict=True))


@pytest.mark.parametrize("name", BUGS)
async def test_each_bug_is_found_and_replayed(swept, name):
    _, at, words = BUGS[name]
    found = {
        each.outcome.history.at: each for row in by_cause(swept[name]).values() for each in row
    }
    assert at in found, swept[name]
    assert words in found[at].cause
    assert "A second trial" in " ".join(found[at].outcome.why)
    assert f"--fault {BUGS[name][0]} --at " in found[at].outcome.history.replay


async def test_the_twin_passes_every_fault_at_every_write(stage, tmp_path):
    outcomes = await sweep(stage, load_target(sweep_file(tmp_path, "correct")), WRITE_FAULTS)
    assert [each for each in outcomes if not each.passed] == []
    assert {each.history.fault for each in outcomes} == set(WRITE_FAULTS)
    assert {at for _, at, _ in BUGS.values() if "*" not in at} <= {o.history.at for o in outcomes}


async def test_the_controller_that_drops_a_failed_status_write_is_found(stage):
    """With a short deadline on its calls, its client gives up on the write sooner."""
    variables = {"MIDPLAN_API_TIMEOUT": "5s"}
    rows = (Reference(command=command, variables=variables) for command in (COMMAND, ()))
    (bad,), (good,) = await together(
        *(sweep(stage, row, ["api-error"], ["Apply=True"]) for row in rows)
    )
    assert list(by_cause([bad])) == ["It breaks finished_apply_is_recorded"], bad
    assert good.passed, good
