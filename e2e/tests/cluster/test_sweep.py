"""Small sweeps. ../kind/test_sweep_zoo.py has whole ones."""

import pytest
import pytest_asyncio
import yaml
from sweeps import BUGS, sweep, sweep_file

from midplan.cluster.binaries import fetch_binaries
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.stage.routing import routed
from midplan.testbed.verdict.causes import by_cause

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def stage(midplan_stage):
    async with routed(midplan_stage) as stage:
        yield stage


async def test_a_retry_that_trips_over_its_own_first_try_is_found(stage, tmp_path):
    fault, at, words = BUGS["half-done"]
    target = load_target(sweep_file(tmp_path, "half-done"))
    outcomes = await sweep(stage, target, [fault], ["@delete"], patience=20)
    ((cause, (failure,)),) = by_cause(outcomes).items()
    assert (words in cause, failure.outcome.history.at) == (True, at), outcomes
    assert [each.passed for each in outcomes] == [True, False]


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
