"""Sweeps of operators whose bugs are known. No sweep is told at which write to look."""

import pytest
import pytest_asyncio
import yaml
from sweeps import BUGS, sweep, sweep_file

from midplan.chaos.faults import WRITE_FAULTS
from midplan.cluster.binaries import fetch_binaries
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.known_bad.controllers import COMMAND
from midplan.testbed.reference import Reference
from midplan.testbed.stage import together
from midplan.testbed.stage.routing import routed
from midplan.testbed.sweep.causes import by_cause

pytestmark = pytest.mark.asyncio(loop_scope="session")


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


@pytest.mark.heavy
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


@pytest.mark.heavy
async def test_the_twin_passes_every_fault_at_every_write(stage, tmp_path):
    outcomes = await sweep(stage, load_target(sweep_file(tmp_path, "correct")), WRITE_FAULTS)
    assert [each for each in outcomes if not each.passed] == []
    assert {each.history.fault for each in outcomes} == set(WRITE_FAULTS)
    assert {at for _, at, _ in BUGS.values() if "*" not in at} <= {o.history.at for o in outcomes}


async def test_a_write_that_is_never_made_proves_nothing(stage, tmp_path):
    path = sweep_file(tmp_path, "correct", bound="3s")
    outcome = await Experiment(load_target(path), "api-error", "create:secrets/none").run(stage)
    assert outcome.verdict == "inconclusive"
    assert "did not make the write create secrets/none" in outcome.why[0]


async def test_a_go_controller_that_speaks_protobuf_is_swept(stage, tmp_path):
    """The local cluster's own controller manager leaves ReplicationControllers alone."""
    program = await fetch_binaries() / "kube-controller-manager"
    flags = "--controllers=replicationcontroller-controller --leader-elect=false --secure-port=0"
    container = {
        "name": "c",
        "image": "python:3.13-slim",
        "args": ["-Sc", "import signal as s; s.pause()"],
    }
    pod = {"containers": [container], "terminationGracePeriodSeconds": 1}
    keys = {
        "version": 2,
        "command": ["sh", "-c", f'exec "$0" --kubeconfig "$KUBECONFIG" {flags}', str(program)],
        "resource": {
            "apiVersion": "v1",
            "kind": "ReplicationController",
            "metadata": {"name": "web"},
            "spec": {"template": {"metadata": {"labels": {"app": "web"}}, "spec": pod}},
        },
        "done": "jsonpath={.status.readyReplicas}=1",
        "sibling": False,
    }
    (path := tmp_path / "manager.yaml").write_text(yaml.safe_dump(keys))
    encodings = set()

    class Onlooker:
        def sees(self, call):
            if (
                call.from_go
                and call.verb in ("create", "update")
                and call.place.resource != "events"
            ):
                encodings.add(call.headers["Content-Type"])
            return False

    stage.proxy.taps.insert(0, onlooker := Onlooker())
    try:
        at = ["create:pods/web-*", "status.availableReplicas"]
        outcomes = await sweep(stage, load_target(path), ["api-error", "api-conflict"], at)
    finally:
        stage.proxy.taps.remove(onlooker)
    assert encodings == {"application/vnd.kubernetes.protobuf"}
    assert [each for each in outcomes if not each.passed] == []
    assert len(outcomes) == 3
    failed_creates = [e for e in outcomes[0].entries("api") if e.injected]
    assert [(call.name, call.status) for call in failed_creates] == [("web-*", 500)]


async def test_the_controller_that_drops_a_failed_status_write_is_found(stage):
    """With a short deadline on its calls, its client gives up on the write sooner."""
    variables = {"MIDPLAN_API_TIMEOUT": "5s"}
    rows = (Reference(command=command, variables=variables) for command in (COMMAND, ()))
    (bad,), (good,) = await together(
        *(sweep(stage, row, ["api-error"], ["Apply=True"]) for row in rows)
    )
    assert list(by_cause([bad])) == ["It breaks finished_apply_is_recorded"], bad
    assert good.passed, good
