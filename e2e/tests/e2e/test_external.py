"""Operators that are not ours: the kopf example, Kubernetes' Job controller, and a small script."""

import asyncio
import json
import os
import re
from functools import partial

import pytest
import pytest_asyncio
import yaml
from held_work import Gate, replace_once
from target_files import RBAC, named, operator_rbac, pod, write_target

from midplan.base.errors import UsageError
from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.cluster.existing import existing_cluster
from midplan.cluster.interface import Image, Unsupported
from midplan.cluster.kubeconfig import CONTEXT
from midplan.kube import Key
from midplan.kube.resources import CONFIG_MAPS, NAMESPACES, NODES, PODS, SERVICE_ACCOUNTS
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.stage import Stage

pytestmark = pytest.mark.asyncio(loop_scope="session")

OPERATOR = """
import asyncio, json, os
from midplan.kube import Key, connect
from midplan.kube.resources import CONFIG_MAPS, PODS

errors, scraped = 0, asyncio.Event()

async def answer_scrape(reader, writer):
    await reader.read(4096)
    writer.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nerrors_total %d\\nother_total 3\\n" % errors)
    writer.close()
    scraped.set()

async def main():
    global errors
    demo, worker = Key(os.environ["NAMESPACE"], "demo"), json.loads(os.environ["WORKER"])
    worker["metadata"]["namespace"] = demo.namespace
    server = await asyncio.start_server(answer_scrape, os.environ["POD_IP"], 9090)
    async with server, connect() as kube:
        while not await kube.find(CONFIG_MAPS, demo):
            await asyncio.sleep(0.5)
        key = Key.of(await kube.create(PODS, worker))
        while not (pod := await kube.find(PODS, key)) or pod["status"]["phase"] != "Succeeded":
            if not pod or pod["status"]["phase"] == "Failed":
                errors += 1
                # A second scrape shows that midplan has read the first, before any new worker.
                for _ in range(2 if scraped.is_set() else 0):
                    scraped.clear()
                    await scraped.wait()
                await kube.delete(PODS, key)
                key = Key.of(await kube.create(PODS, worker))
            await asyncio.sleep(0.5)
        done = {"metadata": {"annotations": {"example.dev/done": "yes"}}}
        await kube.patch(CONFIG_MAPS, demo, done)
        await asyncio.sleep(600)

asyncio.run(main())
"""


def job_target(folder, name, script="sleep 600", restart="Never", operator=None, **keys):
    """The resource is a Job, whose operator is already installed.

    `operator` is the code of an extra pod that midplan takes for the operator.
    """
    template = pod(script, "worker", restartPolicy=restart)
    if operator:
        extra = named("v1", "Pod", "operator", spec=pod(["python3", "-c", operator], "op")["spec"])
        (folder / f"{name}-operator.yaml").write_text(json.dumps(extra))
        keys["manifests"] = [f"{name}-operator.yaml"]
    usual = {
        "resource": named("batch/v1", "Job", "demo", spec={"template": template}),
        "done": "condition=Complete",
    }
    return write_target(folder / f"{name}.yaml", **usual | keys)


def script_target(folder, gate, name="script", **keys):
    """Its manifests name a namespace of their own, as an operator's usually do."""
    worker = {"apiVersion": "v1", "kind": "Pod"} | pod(gate.command(), "w", restartPolicy="Never")
    worker["metadata"]["generateName"] = "worker-"
    env = [{"name": "WORKER", "value": json.dumps(worker)}]
    template = pod(["python3", "-c", OPERATOR], "op", env=env, serviceAccountName="op")
    spec = {"selector": {"matchLabels": {"app": "op"}}, "template": template}
    objects = [
        *operator_rbac(namespace="op-system"),
        named("apps/v1", "Deployment", "op", spec=spec),
    ]
    for each in objects:
        each["metadata"]["namespace"] = "op-system"
    text = yaml.safe_dump_all([named("v1", "Namespace", "op-system"), *objects])
    (folder / "install.yaml").write_text(text)
    return job_target(
        folder,
        name,
        manifests=["install.yaml"],
        resource=named("v1", "ConfigMap", "demo"),
        workers="app=w",
        done={"field": "metadata.annotations.example.dev/done", "equals": "yes"},
        **keys,
    )


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def on_context(midplan_stage, tmp_path_factory):
    """Runs `midplan matrix --context` through a proxy that lists the writes.

    Another namespace has a pod with the workers' label.
    """
    stage, folder = midplan_stage, tmp_path_factory.mktemp("context")
    writes, result = [], folder / "context.json"
    gate = Gate(stage.cluster)
    words = "--target", script_target(folder, gate), "--context", CONTEXT, "--json", result
    async with api_proxy(stage.cluster) as proxy, stage.namespace("theirs") as theirs:
        body = pod("echo working; sleep 600", "w")
        body["metadata"] |= {"namespace": theirs, "name": "bystander"}
        kube, account = stage.cluster.kube, Key(theirs, "default")
        await stage.eventually("its account", lambda: kube.find(SERVICE_ACCOUNTS, account))
        await kube.create(PODS, body)
        proxy.inject(ApiFault.NONE, lambda call: call.method != "GET" and writes.append(call))
        before = proxy.kubeconfig.read_bytes()
        with gate.socket:
            process = await asyncio.create_subprocess_exec(
                *gate.midplan("matrix", *words),
                env=os.environ | {"KUBECONFIG": str(proxy.kubeconfig)},
                pass_fds=[gate.socket.fileno()],
            )
        try:
            assert await asyncio.wait_for(process.wait(), 240 * stage.scale) == 0
        finally:
            if process.returncode is None:
                process.kill()
        assert proxy.kubeconfig.read_bytes() == before
        bystander = await kube.get(PODS, Key(theirs, "bystander"))
    return json.loads(result.read_text())["cells"], writes, bystander


async def test_the_example_is_wedged_when_broken_and_recovers_when_fixed(
    midplan_stage, midplan_experiment, gate, tmp_path
):
    folders = [gate.copy_kopf_example(tmp_path / name) for name in ("broken", "fixed")]
    replace_once(folders[0] / "operator.yaml", "fixed.py", "broken.py")
    names = "report-operator", "report-worker"
    images = [Image(name, (f"--target={name}", str(folders[1]))) for name in names]
    await midplan_stage.cluster.provide(images)
    runs = (midplan_experiment(folder / "deployed.yaml") for folder in folders)
    broken, fixed = await asyncio.gather(*runs)
    assert broken.verdict == "wedged", broken
    assert fixed.verdict == "recovered", fixed
    assert len({entry.data["uid"] for entry in fixed.entries("pod")}) == 2
    assert any("witness" in check for check in fixed.history.not_checked)


async def test_each_sign_that_the_fault_was_noticed(midplan_experiment, gate, tmp_path):
    def counting(name):
        return script_target(tmp_path, gate, name, metrics={"port": 9090, "errors": name})

    cases = [
        ("recovered", " pending", job_target(tmp_path, "job", gate.command())),
        ("survived", "in place", job_target(tmp_path, "restarts", gate.command(), "OnFailure")),
        ("recovered", "1 errors counted", counting("errors_total")),
        ("recovered", " pending", counting("other_total")),  # It does not rise with the fault.
    ]
    outcomes = await asyncio.gather(*(midplan_experiment(target, "kill") for *_, target in cases))
    for (verdict, sign, _), outcome in zip(cases, outcomes, strict=True):
        assert outcome.verdict == verdict, outcome
        assert sign in outcome.why[1]


async def test_with_nothing_to_strike_it_is_inconclusive_and_says_why(midplan_experiment, tmp_path):
    target = partial(job_target, tmp_path, wait="25s")
    targets = {
        r"matches the selector app=wroker.*'app': 'worker'": target("typo", workers="app=wroker"),
        r"no worker was seen busy.*'working'.*log ends:\nidle": target(
            "idle", "echo idle; sleep 600"
        ),
        r"metrics cannot be read.*9091": target(
            "mute", operator="import time; time.sleep(600)", metrics={"port": 9091}
        ),
        r"operator exited.*log ends:\nno luck": target(
            "dies", operator="raise SystemExit('no luck')"
        ),
    }
    outcomes = await asyncio.gather(*map(midplan_experiment, targets.values()))
    for reason, outcome in zip(targets, outcomes, strict=True):
        assert outcome.verdict == "inconclusive"
        assert re.search(reason, outcome.why[0]), outcome
        assert not outcome.entries("injected")


async def test_on_a_context_only_the_apis_faults_run(on_context):
    cells, _, _ = on_context
    ran = {cell["fault"]: cell["verdict"] for cell in cells if cell["verdict"] != "skipped"}
    assert ran.pop("none") == "survived"
    assert ran == dict.fromkeys(["delete", "force-delete", "evict"], "recovered")
    for cell in cells[1:]:
        assert cell["replay"].endswith(f"--context {CONTEXT}")
        assert ("the API server reports" if cell["fault"] in ran else cell["fault"]) in cell["why"][
            0
        ]


async def test_on_a_context_nothing_is_written_outside_its_namespaces(on_context):
    _, writes, bystander = on_context
    makes = [call for call in writes if call.path == NAMESPACES.path()]
    made = {json.loads(call.body)["metadata"]["name"] for call in makes}
    assert len(made) == 5  # Three faults, and two unharmed runs.
    assert {call.method for call in makes} == {"POST"}
    others = [call.path for call in writes if call not in makes]
    assert all(path.partition("/namespaces/")[2].split("/")[0] in made for path in others)
    assert {NAMESPACES.path("", name) for name in made} <= set(others)
    pods = [path.partition("/pods/")[2] for path in others if "/pods/" in path]
    assert pods
    assert all(name.startswith("worker-") for name in pods)
    assert "deletionTimestamp" not in bystander["metadata"]


async def test_on_a_context_the_client_itself_refuses_other_writes(midplan_stage):
    async with (
        midplan_stage.namespace("theirs") as theirs,
        api_proxy(midplan_stage.cluster) as proxy,
        existing_cluster(CONTEXT, proxy.kubeconfig) as cluster,
        Stage(cluster).namespace("ours") as ours,
    ):
        await cluster.kube.create(CONFIG_MAPS, {"metadata": {"namespace": ours, "name": "a"}})
        with pytest.raises(Unsupported):
            await cluster.kube.create(CONFIG_MAPS, {"metadata": {"namespace": theirs, "name": "a"}})
        with pytest.raises(Unsupported):
            await cluster.kube.delete(NAMESPACES, Key("", theirs))
        with pytest.raises(Unsupported):
            await cluster.kube.patch(NODES, Key("", "no-such-node"), {})


@pytest.mark.parametrize(
    ("manifest", "problem"),
    [
        (named(f"{RBAC}/v1", "ClusterRole", "wide"), "ClusterRole wide is cluster-scoped"),
        (named("apiextensions.k8s.io/v1", "CustomResourceDefinition", "a.b.c"), "is not installed"),
    ],
)
async def test_on_a_context_cluster_scoped_manifests_are_refused(
    midplan_stage, tmp_path, manifest, problem
):
    (tmp_path / "wide.yaml").write_text(yaml.safe_dump(manifest))
    target = load_target(job_target(tmp_path, "target", manifests=["wide.yaml"]))
    async with (
        api_proxy(midplan_stage.cluster) as proxy,
        existing_cluster(CONTEXT, proxy.kubeconfig) as cluster,
    ):
        with pytest.raises(UsageError, match=problem):
            await Experiment(target, "delete").run(Stage(cluster))
