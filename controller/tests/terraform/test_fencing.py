import pytest

from midplan.controller.terraform.fencing import Fencing
from midplan.kube import Key, Pod
from midplan.kube.models import OUT_OF_SERVICE, timestamp
from midplan.runtime import Change


class World:
    """Stands for the API server and the pod cache."""

    def __init__(self):
        self.objects = {"nodes": {"metadata": {"name": "n"}}}
        self.renew(0)

    def renew(self, at):
        spec = {"renewTime": timestamp(at, micro=True), "leaseDurationSeconds": 40}
        self.objects["leases"] = {"spec": spec}

    async def find(self, resource, key):
        return self.objects.get(resource.plural)

    def on_change(self, handler):
        self.tell = handler


def pod(phase="Running", **state):
    sidecar = {"name": "a-sidecar", "state": {"terminated": {"exitCode": 0}}}
    status = {"phase": phase, "containerStatuses": [sidecar, {"name": "runner", "state": state}]}
    return Pod.model_validate({"metadata": {"name": "p", "uid": "pod-uid"}, "status": status})


@pytest.fixture
def world():
    return World()


@pytest.fixture
def proof(world, record):
    fencing = Fencing(world, world, delay=10)
    return lambda pod: fencing.proof(record("Apply"), pod)


async def test_only_the_kubelets_word_ends_a_pod_that_exists(proof):
    assert await proof(pod(running={})) is None
    assert await proof(pod("Failed", running={})) is None
    assert "137" in (await proof(pod(terminated={"exitCode": 137}))).why


async def test_an_end_that_was_seen_counts_after_the_pod_has_gone(world, proof):
    assert await proof(None) is None
    world.tell(Change(Key("", "p"), pod(terminated={"exitCode": 0}), None))
    assert await proof(None)


async def test_a_deleted_or_out_of_service_node_is_proof(world, proof):
    world.objects["nodes"]["spec"] = {"taints": [{"key": "node.kubernetes.io/unreachable"}]}
    assert await proof(pod(running={})) is None
    world.objects["nodes"]["spec"] = {"taints": [{"key": OUT_OF_SERVICE}]}
    assert await proof(pod(running={}))
    del world.objects["nodes"]
    assert await proof(pod(running={}))


@pytest.mark.parametrize(
    "renewals",
    [
        [10, 20, 20, 30, 40, 49, 50],
        [5000, 5020, 5039, 5040],
        [10, 600, 620, 639, 640],  # one heartbeat, and then it was cut off
        [10, 20, 51, 70, 90, 91],
        [5000, 100, 120, 139, 140],  # its clock was set back
    ],
)
async def test_a_node_gets_the_grace_period_and_the_delay_in_one_stretch(world, proof, renewals):
    assert await proof(None) is None
    for renewed in renewals:
        world.renew(renewed)
        assert bool(await proof(None)) == (renewed == renewals[-1])
