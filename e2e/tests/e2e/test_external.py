"""Operators that are not ours: the kopf example, Kubernetes' Job controller, and a shell script.

The experiments all start at once, and each test waits for those that it is about.
"""

import asyncio
import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import pytest
import pytest_asyncio
import yaml

from midplan.base.errors import UsageError
from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.cluster.existing import existing_cluster
from midplan.cluster.interface import Unsupported
from midplan.cluster.kubeconfig import CONTEXT
from midplan.cluster.local.cluster import LocalCluster
from midplan.controller.terraform.pod import CONTAINER_SECURITY, POD_SECURITY, field_variable
from midplan.kube import Key
from midplan.kube.resources import CONFIG_MAPS, NAMESPACES, NODES, PODS, SERVICE_ACCOUNTS
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.stage import Stage

pytestmark = pytest.mark.asyncio(loop_scope="session")

EXAMPLE = Path(__file__).parents[3] / "examples/kopf-operator"
RBAC = "rbac.authorization.k8s.io"
# In each namespace the first worker works until it is struck, and the next until it is let go.
WORK = """
echo working; cd {folder}
mkdir $NAMESPACE && sleep 600
while [ -e $APP.held ]; do sleep 0.2; done
"""
OPERATOR = """
until kubectl get configmap demo; do sleep 0.5; done
while pod=$(echo "$WORKER" | kubectl create -o name -f -); do
  while phase=$(kubectl get "$pod" -o 'jsonpath={.status.phase}') && [ "$phase" != Failed ]; do
    [ "$phase" = Succeeded ] && kubectl annotate configmap demo example.dev/done=yes && sleep 600
    sleep 0.5
  done
done
"""
COUNTER = """
import itertools, socket, sys
server = socket.create_server((sys.argv[1], 9090))
for count in itertools.count():
    with server.accept()[0] as scraper:
        scraper.recv(4096)
        scraper.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nerrors_total %d\\n" % count)
"""


def named(version, kind, name, **body):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


def pod(image, app, *, env=(), **spec):
    own = [field_variable("NAMESPACE", "metadata.namespace"), {"name": "APP", "value": image}]
    container = {
        "name": "main",
        "image": image,
        "env": [*own, *env],
        "securityContext": CONTAINER_SECURITY,
    }
    spec |= {"containers": [container], "securityContext": POD_SECURITY}
    return {"metadata": {"labels": {"app": app}}, "spec": spec}


def job_target(folder, name, script=WORK, restart="Never", **keys):
    """The resource is a Job, so the operator is already installed."""
    template = pod(name, "worker", restartPolicy=restart)
    usual = {
        "version": 1,
        "images": {name: ["sh", "-c", script.format(folder=folder)]},
        "resource": named("batch/v1", "Job", "demo", spec={"template": template}),
        "workers": "app=worker",
        "busy": {"log": "working"},
        "done": {"condition": "Complete"},
        "bound": "60s",
        "concurrent": True,
    }
    (path := folder / f"{name}.yaml").write_text(json.dumps(usual | keys))
    return path


def draining_target(folder, name):
    """A bare pod that succeeds when it is told to stop. A finalizer keeps that in sight."""
    body = {"apiVersion": "v1", "kind": "Pod"} | pod("shared", "worker", restartPolicy="Never")
    body["metadata"] |= {"name": "demo", "finalizers": ["example.dev/keep"]}
    return job_target(
        folder,
        name,
        images={"shared": ["sh", "-c", f"trap 'exit 0' TERM; echo {name}; sleep 600 & wait"]},
        resource=body,
        busy={"log": name},
        done={"field": "status.phase", "equals": "Succeeded"},
        bound="5s",
    )


def script_target(folder):
    """Its manifests name a namespace of their own, as an operator's usually do."""
    worker = {"apiVersion": "v1", "kind": "Pod"} | pod("script-worker", "w", restartPolicy="Never")
    worker["metadata"]["generateName"] = "worker-"
    env = [{"name": "WORKER", "value": json.dumps(worker)}]
    template = pod("script-operator", "op", env=env, serviceAccountName="op")
    spec = {"selector": {"matchLabels": {"app": "op"}}, "template": template}
    rule = {"apiGroups": [""], "resources": ["pods", "configmaps"], "verbs": ["*"]}
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "op"},
        "subjects": [{"kind": "ServiceAccount", "name": "op", "namespace": "op-system"}],
    }
    objects = [
        named("v1", "ServiceAccount", "op"),
        named(f"{RBAC}/v1", "Role", "op", rules=[rule]),
        named(f"{RBAC}/v1", "RoleBinding", "op", **binding),
        named("apps/v1", "Deployment", "op", spec=spec),
    ]
    for each in objects:
        each["metadata"]["namespace"] = "op-system"
    text = yaml.safe_dump_all([named("v1", "Namespace", "op-system"), *objects])
    (folder / "install.yaml").write_text(text)
    return job_target(
        folder,
        "script",
        manifests=["install.yaml"],
        resource=named("v1", "ConfigMap", "demo"),
        workers="app=w",
        done={"field": "metadata.annotations.example.dev/done", "equals": "yes"},
    )


async def on_context(stage, folder):
    """`midplan matrix --context`, through a proxy that lists the writes, beside a look-alike."""
    stage.cluster.add_image("script-operator", ["sh", "-c", OPERATOR])
    stage.cluster.add_image("script-worker", ["sh", "-c", WORK.format(folder=folder)])
    stage.cluster.add_image("bystander", ["sh", "-c", "echo working; sleep 600"])
    writes, result = [], folder / "context.json"
    words = ["matrix", "--target", script_target(folder), "--context", CONTEXT, "--json", result]
    async with api_proxy(stage.cluster) as proxy, stage.namespace("theirs") as theirs:
        body = pod("bystander", "w")
        body["metadata"] |= {"namespace": theirs, "name": "bystander"}
        kube, account = stage.cluster.kube, Key(theirs, "default")
        await stage.eventually("its account", lambda: kube.find(SERVICE_ACCOUNTS, account))
        await kube.create(PODS, body)
        proxy.inject(ApiFault.NONE, lambda call: call.method != "GET" and writes.append(call))
        before = proxy.kubeconfig.read_bytes()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "midplan.cli", *words),
            env=os.environ | {"KUBECONFIG": str(proxy.kubeconfig)},
        )
        try:
            assert await asyncio.wait_for(process.wait(), 240 * stage.scale) == 0
        finally:
            if process.returncode is None:
                process.kill()
        assert proxy.kubeconfig.read_bytes() == before
        bystander = await kube.get(PODS, Key(theirs, "bystander"))
    return json.loads(result.read_text())["cells"], writes, bystander


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def runs(midplan_stage, tmp_path_factory):
    if not isinstance(midplan_stage.cluster, LocalCluster):
        pytest.skip("these operators have no images: their commands need the local cluster")
    folder = tmp_path_factory.mktemp("targets")
    dies = ["python", "-c", "import sys; sys.exit(sys.argv[1:])", "$$ $(HOME) $(NAMESPACE)"]
    counter = ["python", "-c", COUNTER, "$(POD_IP)"]
    counts = {"command": counter, "metrics": {"port": 9090, "errors": "errors_total"}}
    mute = counts | {"metrics": {"port": 9091}, "wait": "25s"}
    cells = {
        "broken": (EXAMPLE / "broken.yaml", "kill"),
        "fixed": (EXAMPLE / "fixed.yaml", "kill"),
        "job": (job_target(folder, "job"), "kill"),
        "restarts": (job_target(folder, "restarts", restart="OnFailure"), "kill"),
        "counts": (job_target(folder, "counts", **counts), "kill"),
        "mute": (job_target(folder, "mute", **mute), "kill"),
        "typo": (job_target(folder, "typo", "sleep 600", workers="app=wroker", wait="25s"), "kill"),
        "idle": (job_target(folder, "idle", "echo idle; sleep 600", wait="25s"), "kill"),
        "dies": (job_target(folder, "dies", "sleep 600", command=dies), "kill"),
        "one": (draining_target(folder, "one"), "delete"),
        "two": (draining_target(folder, "two"), "delete"),
    }
    (folder / "restarts.held").touch()  # a restarted worker counts only if it is seen at work

    def let_go(name, entry):
        if entry.kind == "failed":
            (folder / f"{name}.held").unlink(missing_ok=True)

    jobs = {
        name: Experiment(load_target(path), fault).run(midplan_stage, partial(let_go, name))
        for name, (path, fault) in cells.items()
    }
    jobs["context"] = on_context(midplan_stage, folder)
    tasks = {name: asyncio.create_task(job) for name, job in jobs.items()}
    yield tasks
    for task in tasks.values():
        task.cancel()
    await asyncio.gather(*tasks.values(), return_exceptions=True)


async def test_the_example_is_wedged_when_broken_and_recovers_when_fixed(runs):
    broken, fixed = await runs["broken"], await runs["fixed"]
    assert broken.verdict == "wedged", broken
    assert fixed.verdict == "recovered", fixed
    assert len({entry.data["uid"] for entry in fixed.entries("pod")}) == 2
    assert any("witness" in check for check in fixed.recording.not_checked)


@pytest.mark.parametrize(
    ("name", "sign"),
    [("job", "a new worker"), ("restarts", "took up the work"), ("counts", "counted an error")],
)
async def test_each_sign_that_the_fault_was_noticed(runs, name, sign):
    outcome = await runs[name]
    assert outcome.verdict == "recovered", outcome
    assert sign in outcome.entries("failed")[0].text


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("typo", r"matches the selector app=wroker.*'app': 'worker'"),
        ("idle", r"no worker was seen busy.*'working'.*log ends:\nidle"),
        ("mute", r"metrics cannot be read.*9091"),
        ("dies", r"operator exited.*log ends:\n\['\$\$ \$\(HOME\) midplan-kill-\w+'\]"),
    ],
)
async def test_with_nothing_to_strike_it_is_inconclusive_and_says_why(runs, name, reason):
    outcome = await runs[name]
    assert outcome.verdict == "inconclusive"
    assert re.search(reason, outcome.why[0]), outcome
    assert not outcome.entries("injected")


async def test_two_targets_each_get_their_own_meaning_of_an_image(runs):
    for name in ("one", "two"):  # each is busy only on a line that its own command prints
        outcome = await runs[name]
        assert outcome.entries("landed"), outcome


async def test_a_worker_that_finishes_before_it_dies_has_not_survived(runs):
    outcome = await runs["one"]
    assert outcome.entries("ready"), outcome
    assert outcome.verdict == "inconclusive"
    assert "before the fault took effect" in str(outcome)


async def test_on_a_context_only_the_apis_faults_run(runs):
    cells, _, _ = await runs["context"]
    ran = {cell["fault"]: cell["verdict"] for cell in cells if cell["verdict"] != "skipped"}
    assert ran == dict.fromkeys(["delete", "force-delete", "evict"], "recovered")
    for cell in cells:
        assert cell["replay"].endswith(f"--context {CONTEXT}")
        assert ("the API server reports" if cell["fault"] in ran else cell["fault"]) in cell["why"][
            0
        ]


async def test_on_a_context_nothing_is_written_outside_its_namespaces(runs):
    _, writes, bystander = await runs["context"]
    makes = [call for call in writes if call.path == NAMESPACES.path()]
    made = {json.loads(call.body)["metadata"]["name"] for call in makes}
    assert len(made) == 3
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
