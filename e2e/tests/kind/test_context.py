"""`--context` with helper pods, aimed at the kind cluster as if it were someone's own."""

import asyncio
import json
import signal

import pytest
import pytest_asyncio
from held_work import Gate
from zoo_targets import ZOO, zoo_file

from midplan.base.errors import MidplanError
from midplan.cluster.existing import existing_cluster
from midplan.cluster.interface import Image
from midplan.kube import Key, Pod, Selection
from midplan.kube.resources import PODS, SERVICE_ACCOUNTS

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.alone, pytest.mark.core]

CONTEXT, IMAGE = "kind-midplan", "midplan-zoo:dev"
WITH_HELPERS = "--context", CONTEXT, "--helper-pods", "--helper-image", IMAGE
CONTAINER = {
    "name": "main",
    "image": IMAGE,
    "command": ["python3", "-c", "import time; print('working'); time.sleep(600)"],
}
SPEC = {"containers": [CONTAINER], "terminationGracePeriodSeconds": 1}
WORKER = {"apiVersion": "v1", "kind": "Pod", "spec": SPEC}


@pytest_asyncio.fixture(scope="module", loop_scope="session", autouse=True)
async def image(midplan_stage):
    await midplan_stage.cluster.provide([Image(IMAGE, (str(ZOO),))])


async def test_every_fault_but_node_loss_is_injected(midplan_stage, midplan, tmp_path):
    gate, result = Gate(midplan_stage.cluster), tmp_path / "out.json"
    # The call's deadline leaves time for a helper pod to start.
    target = zoo_file(
        tmp_path, gate, "on-context", "correct", work={"deadline": 40}, concurrent=True
    )
    words = "--target", target, *WITH_HELPERS, "--json", result
    with gate.socket:
        async with midplan("matrix", *words, gate=gate) as run:
            code = await run.wait()
    cells = {cell["fault"]: cell for cell in json.loads(result.read_text())["cells"]}
    ran = {fault: cell["verdict"] for fault, cell in cells.items() if cell["verdict"] != "skipped"}
    assert ran.pop("none") == "survived"
    assert set(ran.values()) == {"recovered"}
    assert cells.keys() - ran.keys() == {"none", "node-loss", "blip", "slow-start", "slow-plan"}
    assert "the process of" in cells["freeze"]["why"][0]
    assert cells["freeze"]["replay"].endswith(" ".join(WITH_HELPERS))
    assert code == 0


async def test_a_freeze_is_undone_when_midplan_is_killed(midplan_stage, midplan, tmp_path):
    stage, cluster = midplan_stage, midplan_stage.cluster
    gate = Gate(cluster)
    # The gate goes with midplan, so the thawed worker needs work of its own to be seen running.
    held = {"containers": [CONTAINER | {"command": gate.command(seconds=10)}]}
    held["restartPolicy"] = "Never"
    metadata = {"name": "demo", "labels": {"app": "to-be-frozen"}}
    keys = {
        "version": 2,
        "resource": WORKER | {"metadata": metadata, "spec": SPEC | held},
        "workers": "app=to-be-frozen",
        "busy": {"log": "working"},
        "done": "jsonpath={.status.phase}=Succeeded",
        "bound": "1h",
        "sibling": False,
        "concurrent": True,
    }
    (target := tmp_path / "target.yaml").write_text(json.dumps(keys))

    async def worker_that_is(state):
        for raw in (await cluster.kube.list(PODS, Selection(labels="app=to-be-frozen"))).items:
            pod = Pod.model_validate(raw)
            if pod.ready and await cluster.process_state(pod) == state:
                return pod
        return None

    with gate.socket:
        words = "--target", target, "--fault", "freeze", *WITH_HELPERS
        async with midplan("run", *words, gate=gate) as run:
            frozen = await stage.eventually("the freeze", lambda: worker_that_is("stopped"), 240)
            run.send_signal(signal.SIGKILL)
            assert await run.wait() == -signal.SIGKILL
        thawed = await stage.eventually("it to be undone", lambda: worker_that_is("running"), 120)
    assert thawed.status.container_statuses == frozen.status.container_statuses


async def test_a_partition_touches_only_the_worker_and_ends_at_the_deadline(midplan_stage):
    stage, kind = midplan_stage, midplan_stage.cluster

    async def start(namespace, name):
        await kind.kube.create(PODS, WORKER | {"metadata": {"namespace": namespace, "name": name}})

        async def ready():
            pod = Pod.model_validate(await kind.kube.get(PODS, Key(namespace, name)))
            return pod if pod.ready else None

        return await stage.eventually(name, ready)

    async def routes(pod):
        words = "-n", *pod.key, "--", "cat", "/proc/net/route"
        return await kind.tools().run(*await kind.kubectl_command("exec", *words))

    async with (
        stage.namespace("partition", "privileged") as namespace,
        existing_cluster(CONTEXT, kind.kubeconfig, IMAGE) as cluster,
    ):
        account = Key(namespace, "default")
        await stage.eventually("its account", lambda: kind.kube.find(SERVICE_ACCOUNTS, account))
        worker, peer = await asyncio.gather(start(namespace, "worker"), start(namespace, "peer"))
        usual, peers = await routes(worker), await routes(peer)
        on_node = await kind.nodes[worker.spec.node_name].run(
            "ip", "route", "list", "type", "blackhole"
        )

        async def healed():
            return await routes(worker) == usual

        async with cluster.reach(worker, 20 * stage.scale, network=True):
            partition = cluster.partition(worker, peer)
            await partition.__aenter__()
            assert not await healed()
            assert await routes(peer) == peers
            node = kind.nodes[worker.spec.node_name]
            assert await node.run("ip", "route", "list", "type", "blackhole") == on_node
            await stage.eventually("the helper's deadline", healed, 120, every=1)
            with pytest.raises(MidplanError, match="the helper pod failed at `heal`"):
                await partition.__aexit__(None, None, None)
