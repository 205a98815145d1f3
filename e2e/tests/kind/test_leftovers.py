"""However a run on kind ends, it leaves nothing behind, or the next run clears it."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress

import pytest
import yaml

from midplan.cluster.kind.spare import SPARE_NAME
from midplan.cluster.tools import ToolFailed
from midplan.kube import Key, Node, Resource
from midplan.kube.resources import NAMESPACES, NODES, PODS

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.alone, pytest.mark.core]
CLUSTER_ROLES = Resource("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles")

# With locks of its own a run owns the cluster, as if this suite were not there.
AS_OWNER = """
import pathlib, sys
from midplan.cluster.kind import locks
locks.FOLDER = pathlib.Path(sys.argv.pop(1))
"""
MIDPLAN = "from midplan.cli.main import main; main()"
WRECK = """
import asyncio, os
from midplan.chaos.api_proxy import routed_proxy
from midplan.cluster.kind.start import kind_cluster
from midplan.kube.resources import CONFIG_MAPS
from midplan.testbed.stage import Stage

async def main():
    async with kind_cluster(keep=True) as cluster, Stage(cluster).namespace("wreck") as namespace:
        held = {"namespace": namespace, "name": "held", "finalizers": ["example.dev/for-ever"]}
        await cluster.kube.create(CONFIG_MAPS, {"metadata": held})
        worker = cluster.nodes["midplan-worker"]
        cut, routed = worker.dropping("10.244.250.1", "10.244.250.2"), routed_proxy(cluster)
        async with cut, routed, cluster.spare_node() as node:
            await node.silence()
            async with cluster.frozen_etcd():
                os.kill(os.getpid(), 9)

asyncio.run(main())
"""


@pytest.fixture
def start(tmp_path):
    @asynccontextmanager
    async def start(code, *words):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", AS_OWNER + code, tmp_path, *words),
            env=os.environ | {"MIDPLAN_KEEP": "1"},
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()

    return start


async def exit_code(stage, process):
    return await asyncio.wait_for(process.wait(), 240 * stage.scale)


async def faults_on(cluster):
    """Asks Docker and the nodes' kernels, and not the API server."""
    found = set()
    for node in cluster.nodes.values():
        if await node.status() != "running":
            found.add("lost node")
            continue
        if "midplan" in await node.run("iptables", "--wait", "--list-rules", "FORWARD"):
            found.add("packet filter")
        if "--comment midplan-" in await node.run("iptables", "--wait", "-t", "nat", "-S"):
            found.add("routing")
        if (await node.run("sh", "-c", "ps -o stat= -C etcd || true")).startswith("T"):
            found.add("frozen etcd")
    return found


async def assert_clean(stage):
    kube = stage.cluster.kube
    assert await faults_on(stage.cluster) == set()
    namespaces = (await kube.list(NAMESPACES)).items
    assert [n["metadata"] for n in namespaces if "midplan-testbed" in str(n["metadata"])] == []
    spare = await kube.get(NODES, Key("", SPARE_NAME))
    assert Node.model_validate(spare).ready
    assert not spare["spec"].get("unschedulable")

    async def no_grants():
        names = [Key.of(role).name for role in (await kube.list(CLUSTER_ROLES)).items]
        return not any(name.startswith("midplan-controller-cluster-") for name in names)

    await stage.eventually("the experiments' cluster roles to go", no_grants)


@pytest.mark.parametrize(
    ("command", "sign"),
    [
        ("run --policy incident --fault partition", "packet filter"),
        ("run --policy incident --fault node-loss", "lost node"),
        ("sweep", "routing"),
    ],
)
async def test_sigterm_in_the_middle_of_a_fault_leaves_the_cluster_clean(
    midplan_stage, start, command, sign
):
    async def landed():
        with suppress(ToolFailed):  # the node was paused between two looks at it
            return sign in await faults_on(midplan_stage.cluster)

    async with start(MIDPLAN, *command.split(), "--cluster", "kind") as run:
        await midplan_stage.eventually(f"the {sign}", landed, 240)
        run.send_signal(signal.SIGTERM)
        assert await exit_code(midplan_stage, run) == 130
    await assert_clean(midplan_stage)


async def test_up_clears_what_a_killed_run_left_and_down_keeps_a_cluster_that_it_found(
    midplan_stage, start, tmp_path
):
    stage, kube, folder = midplan_stage, midplan_stage.cluster.kube, tmp_path / "play"
    async with start(WRECK) as run:
        assert await exit_code(stage, run) == -signal.SIGKILL
    assert await faults_on(stage.cluster) == {
        "lost node",
        "packet filter",
        "routing",
        "frozen etcd",
    }

    try:
        async with start(MIDPLAN, "up", "--cluster", "kind", "--dir", folder) as run:
            assert await exit_code(stage, run) == 0
        await assert_clean(stage)
        assert "midplan-system" in [Key.of(pod).namespace for pod in (await kube.list(PODS)).items]
        ours = yaml.safe_load(stage.cluster.kubeconfig.read_text())
        assert yaml.safe_load((folder / "kubeconfig").read_text()) == ours
    finally:
        async with start(MIDPLAN, "down", "--dir", folder) as run:
            assert await exit_code(stage, run) == 0

    async def removed():
        home = await kube.find(NAMESPACES, Key("", "midplan-system"))
        return not home and not await kube.find(CLUSTER_ROLES, Key("", "midplan-controller"))

    await stage.eventually("the controller to go", removed)
