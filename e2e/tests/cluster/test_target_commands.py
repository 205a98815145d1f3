"""A target file's `command` and `images`, which only the local cluster has."""

import asyncio
import json
import re

import pytest
import pytest_asyncio
from held_work import open_gate

from midplan.cluster.local.start import local_cluster
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.stage import Stage

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stage():
    async with local_cluster() as cluster:
        yield Stage(cluster)


@pytest.fixture
def gate(stage):
    with open_gate(stage.cluster) as gate:
        yield gate


@pytest.fixture
def run(stage):
    return lambda path: Experiment(load_target(path), "delete").run(stage)


def target(folder, gate, name, **keys):
    """A file of version 1, whose resource is a pod of the image `shared` that prints its name."""
    path = folder / f"{name}.yaml"
    metadata = {"name": "demo", "labels": {"app": "worker"}}
    *command, url = gate.command(name)
    container = {"name": "main", "image": "shared", "args": [url]}
    spec = {"containers": [container], "restartPolicy": "Never"}
    usual = {
        "version": 1,
        "images": {"shared": command},
        "resource": {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
        "workers": "app=worker",
        "busy": {"log": name},
        "done": {"field": "status.phase", "equals": "Succeeded"},
        "bound": "1s",
        "concurrent": True,
    }
    path.write_text(json.dumps(usual | keys))
    return path


async def test_the_broken_example_is_wedged_when_its_command_starts_it(run, gate, tmp_path):
    outcome = await run(gate.copy_kopf_example(tmp_path / "example") / "broken.yaml")
    assert outcome.verdict == "wedged", outcome


async def test_two_targets_each_get_their_own_meaning_of_an_image(run, gate, tmp_path):
    """Each is busy only on a line that its own command prints."""
    runs = (run(target(tmp_path, gate, name)) for name in ("one", "two"))
    for outcome in await asyncio.gather(*runs):
        assert outcome.entries("landed"), outcome


async def test_only_the_namespace_and_the_address_are_replaced_in_a_command(run, gate, tmp_path):
    words = "$$ $(HOME) $(NAMESPACE) $(POD_IP)"
    dies = ["python", "-c", "import sys; sys.exit(sys.argv[1:])", words]
    outcome = await run(target(tmp_path, gate, "dies", command=dies, busy={"log": "never"}))
    assert outcome.verdict == "inconclusive"
    printed = r"log ends:\n\['\$\$ \$\(HOME\) midplan-none-\w+ 127\.[\d.]+'\]"
    assert re.search(printed, outcome.why[0]), outcome
