"""Workers with sidecars, and `init` on an operator with no status."""

import json
import signal

import pytest
from target_files import named, operator_rbac, pod, write_target

from midplan.base.errors import UsageError
from midplan.kube import Key, Pod
from midplan.kube.resources import PODS, SERVICE_ACCOUNTS
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.external.containers import DEFAULT_CONTAINER, with_main_first
from midplan.testbed.external.file import read_target_file
from midplan.testbed.external.init.learn import learn
from midplan.testbed.external.init.write import target_text
from midplan.testbed.stage.routing import routed

pytestmark = pytest.mark.asyncio(loop_scope="session")

OPERATOR = """
import asyncio, os
from midplan.kube import Selection, connect
from midplan.kube.resources import CONFIG_MAPS

async def main():
    async with connect() as kube:
        while True:
            for each in (await kube.list(CONFIG_MAPS, Selection(os.environ["NAMESPACE"]))).items:
                if each["metadata"]["name"] == "demo":
                    metadata = {"name": "demo-login", "namespace": os.environ["NAMESPACE"]}
                    await kube.apply(CONFIG_MAPS, {"metadata": metadata})
            await asyncio.sleep(0.5)

asyncio.run(main())
"""


def with_sidecar(command, **spec):
    """The sidecar is listed last, and sorts first."""
    template, sidecar = pod(command, "worker", **spec), pod("sleep 600", "")["spec"]["containers"]
    template["spec"]["containers"].append(sidecar[0] | {"name": "istio-proxy"})
    return template


def deployment(name, template):
    spec = {"selector": {"matchLabels": template["metadata"]["labels"]}, "template": template}
    return named("apps/v1", "Deployment", name, spec=spec)


def pod_target(folder, template):
    template["metadata"]["name"] = "demo"
    resource = {"apiVersion": "v1", "kind": "Pod"} | template
    done = 'jsonpath={.status.containerStatuses[?(@.name=="main")].state.terminated.exitCode}=0'
    return load_target(write_target(folder / "pod.yaml", resource=resource, done=done))


async def test_a_kill_hits_the_default_container(midplan_stage, gate, tmp_path):
    template = with_sidecar(
        gate.command(), restartPolicy="OnFailure", terminationGracePeriodSeconds=1
    )
    template["metadata"]["annotations"] = {DEFAULT_CONTAINER: "main"}
    outcome = await Experiment(pod_target(tmp_path, template), "kill").run(midplan_stage)
    statuses = outcome.pods[0]["status"]["containerStatuses"]
    assert [(s["name"], s["restartCount"]) for s in statuses] == [("istio-proxy", 0), ("main", 1)]


async def test_with_no_default_container_it_asks(midplan_stage, tmp_path):
    target = pod_target(tmp_path, with_sidecar("sleep 600", terminationGracePeriodSeconds=1))
    with pytest.raises(
        UsageError, match=r"line \d+: workers: .* istio-proxy, main.*container: NAME"
    ):
        await Experiment(target, "kill").run(midplan_stage)


async def test_a_signal_to_everything_reaches_the_sidecar(midplan_stage):
    stage, cluster = midplan_stage, midplan_stage.cluster
    async with stage.namespace("sidecar") as namespace:
        key, template = Key(namespace, "demo"), with_sidecar("sleep 600")
        account = Key(namespace, "default")
        await stage.eventually("its account", lambda: cluster.kube.find(SERVICE_ACCOUNTS, account))
        await cluster.kube.create(PODS, template | {"metadata": key._asdict()})

        async def ready():
            found = Pod.model_validate(await cluster.kube.get(PODS, key))
            return found if found.ready else None

        async def states():
            return [await cluster.process_state(each) for each in views]

        found = await stage.eventually("the pod", ready)
        views = [with_main_first(found, name) for name in ("main", "istio-proxy")]
        await cluster.signal(views[0], signal.SIGSTOP)
        assert await states() == ["stopped", "running"]
        await cluster.signal(views[0], signal.SIGSTOP, everything=True)
        assert await states() == ["stopped", "stopped"]
        await cluster.signal(views[0], signal.SIGKILL, everything=True)


async def test_init_needs_no_status_and_no_worker_pod(midplan_stage, tmp_path):
    """The operator watches its own namespace alone, and `setup` has a database."""
    template = pod(["python3", "-c", OPERATOR], "op", serviceAccountName="op")
    database = pod("sleep 600", "db", terminationGracePeriodSeconds=1)
    objects = [*operator_rbac(namespace="init-system"), deployment("op", template)]
    (tmp_path / "op.yaml").write_text("\n---\n".join(map(json.dumps, objects)))
    given = {
        "install": [{"manifests": "op.yaml", "namespace": "init-system"}],
        "setup": [deployment("db", database)],
        "resource": named("v1", "ConfigMap", "demo"),
    }
    path = tmp_path / "target.yaml"
    async with routed(midplan_stage) as stage:
        path.write_text(target_text(*await learn(stage, given, "2m", path), "midplan matrix"))
    keys = read_target_file(path).keys
    assert (keys.namespace, keys.done.wait) == ("init-system", "configmaps/demo-login --for=create")
    assert (keys.workers.selector, [step.name for step in keys.steps]) == (
        "app=db",
        [None, "again"],
    )
