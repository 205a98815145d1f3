import pytest

from midplan.controller.terraform.recovery.fencing import Fencing
from midplan.kube import Key, Pod
from midplan.kube.models import OUT_OF_SERVICE, timestamp
from midplan.runtime import Change

NODE = {"metadata": {"name": "n"}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}


class World:
    """Stands for the API server and the pod cache."""

    def __init__(self):
        self.objects = {"nodes": NODE}
        self.now = 0
        self.renew(0)

    def renew(self, at):
        spec = {"renewTime": timestamp(at, micro=True), "leaseDurationSeconds": 40}
        self.objects["kube-node-lease"] = {"spec": spec}

    async def find(self, resource, key):
        return self.objects.get(key.namespace or resource.plural)

    async def delete(self, resource, key, version):
        return self.objects.pop(key.namespace)["metadata"]["resourceVersion"] == version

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
    fencing = Fencing(world, world, 10, lambda: world.now)
    return lambda pod: fencing.proof("ns", record("Apply", lease_seconds=300), pod)


async def test_only_the_kubelets_word_ends_a_pod_that_exists(proof):
    assert await proof(pod(running={})) is None
    assert await proof(pod("Failed", running={})) is None
    assert "137" in (await proof(pod(terminated={"exitCode": 137}))).why


async def test_an_end_that_was_seen_counts_after_the_pod_has_gone(world, proof):
    assert await proof(None) is None
    world.tell(Change(Key("", "p"), pod(terminated={"exitCode": 0}), None))
    assert await proof(None)


UNKNOWN = pod(terminated={"exitCode": 137, "reason": "ContainerStatusUnknown"})
SIGNS = {
    "was deleted": (None, pod(running={})),
    "out of service": (NODE | {"spec": {"taints": [{"key": OUT_OF_SERVICE}]}}, pod(running={})),
    "ContainerStatusUnknown": (NODE, UNKNOWN),
}


@pytest.mark.parametrize("sign", SIGNS)
async def test_a_sign_counts_once_the_lease_has_not_changed_for_its_duration(world, proof, sign):
    world.objects["nodes"], seen = SIGNS[sign]
    for world.now, version in (0, "1"), (299, "2"), (598, "2"):
        world.objects["ns"] = {"metadata": {"resourceVersion": version}}
        assert await proof(seen) is None
    world.now = 599
    assert sign in (await proof(seen)).why
    assert "ns" not in world.objects


@pytest.mark.parametrize("sign", SIGNS)
async def test_with_no_lease_only_a_persons_word_counts(world, record, sign):
    """So it is with every record that the first release wrote."""
    world.objects["nodes"], seen = SIGNS[sign]
    fencing = Fencing(world, world, 10, lambda: world.now)
    for world.now in 0, 1e6:
        assert await fencing.proof("ns", record("Apply"), seen) is None
    assert await fencing.proof("ns", record("Apply"), seen, force_unlock=True)


async def test_a_node_that_heartbeats_but_is_not_ready_is_no_sign(world, proof):
    world.objects["nodes"] = NODE | {"status": {}}
    for world.now in range(0, 1000, 10):
        world.renew(world.now)
        assert await proof(None) is None


async def test_a_kubelet_that_loses_track_of_a_container_does_not_undo_its_end(world, proof):
    for seen in pod(terminated={"exitCode": 0}), UNKNOWN:
        world.tell(Change(Key("", "p"), None, seen))
    assert (await proof(UNKNOWN)).exit_code == 0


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
    world.now = 300
    for renewed in renewals:
        world.renew(renewed)
        assert bool(await proof(None)) == (renewed == renewals[-1])
