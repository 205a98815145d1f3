"""What a helper pod does to a pod with sidecars, and refuses to do to its node."""

import asyncio
import signal

import pytest
from zoo_targets import ZOO

from midplan.base.errors import MidplanError
from midplan.cluster.existing import existing_cluster
from midplan.cluster.existing.helper import helper_for
from midplan.cluster.interface import Image, container_id
from midplan.kube import Key, Pod
from midplan.kube.resources import PODS, SERVICE_ACCOUNTS

pytestmark = pytest.mark.asyncio(loop_scope="session")

CONTEXT, IMAGE = "kind-midplan", "midplan-zoo:dev"


def container(name, **keys):
    command = ["python3", "-c", "import time; time.sleep(600)"]
    return {"name": name, "image": IMAGE, "command": command, **keys}


async def start(stage, namespace, name="worker", **spec):
    kube, key, account = stage.cluster.kube, Key(namespace, name), Key(namespace, "default")
    await stage.cluster.provide([Image(IMAGE, (str(ZOO),))])
    await stage.eventually("its account", lambda: kube.find(SERVICE_ACCOUNTS, account))
    spec["terminationGracePeriodSeconds"] = 1
    await kube.create(PODS, {"metadata": key._asdict(), "spec": spec})

    async def ready():
        pod = Pod.model_validate(await kube.get(PODS, key))
        return pod if pod.ready else None

    return await stage.eventually(name, ready)


async def test_a_freeze_stops_every_container_and_its_end_thaws_them_all(midplan_stage):
    stage, kind = midplan_stage, midplan_stage.cluster
    async with (
        stage.namespace("sidecars", "privileged") as namespace,
        existing_cluster(CONTEXT, kind.kubeconfig, IMAGE) as cluster,
    ):
        main = [container("manager"), container("kube-rbac-proxy")]
        native = [container("native", restartPolicy="Always")]
        pod = await start(stage, namespace, containers=main, initContainers=native)

        def only(status):
            statuses = pod.status.model_copy(update={"container_statuses": (status,)})
            return pod.model_copy(update={"status": statuses})

        statuses = *pod.status.container_statuses, *pod.status.init_container_statuses
        proxy, manager, sidecar = map(only, statuses)

        async def become(*expected):
            async def reached():
                states = (kind.process_state(each) for each in (proxy, manager, sidecar))
                return tuple(await asyncio.gather(*states)) == expected

            await stage.eventually(f"the states {expected}", reached)

        async with cluster.reach(pod, 120 * stage.scale):
            await cluster.signal(manager, signal.SIGSTOP)
            await become("running", "stopped", "running")
            await cluster.signal(pod, signal.SIGSTOP, everything=True)
            await become("stopped", "stopped", "stopped")
        await become("running", "running", "running")


async def test_the_helper_itself_refuses_a_route_in_the_nodes_network(midplan_stage):
    stage, kind = midplan_stage, midplan_stage.cluster
    async with stage.namespace("host-network", "privileged") as namespace:
        pod = await start(stage, namespace, containers=[container("main")], hostNetwork=True)
        peer = await start(stage, namespace, "peer", containers=[container("main")])
        async with helper_for(kind, pod, IMAGE, 120 * stage.scale, network=True) as helper:
            with pytest.raises(MidplanError, match="it has its node's network"):
                await helper.ask("cut", container_id(pod), peer.status.pod_ip)
            routes = await kind.nodes[pod.spec.node_name].run(
                "ip", "route", "list", "type", "blackhole"
            )
            assert peer.status.pod_ip not in routes
