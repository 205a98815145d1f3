"""A Terraform object from creation to deletion."""

import asyncio
import base64
import json
import secrets

import pytest
import pytest_asyncio

from midplan.chaos.witness import archive
from midplan.cluster.binaries import ensure_providers
from midplan.cluster.kind.tools import Tools
from midplan.controller.terraform.api import RUNNER_LABEL, TERRAFORMS
from midplan.kube import ApiError, Resource, Selection
from midplan.kube.resources import CONFIG_MAPS, LEASES, PODS, SECRETS

pytestmark = pytest.mark.asyncio(loop_scope="session")
VOLUMES = Resource("v1", "PersistentVolume", "persistentvolumes")
CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")

ROOT = """
variable "folder" {}
variable "words" { type = list(string) }
variable "password" {}
module "outer" {
  source = "../modules/outer"
  folder = var.folder
  text   = "${join(" ", var.words)} ${var.password}"
}
resource "terraform_data" "echo" {
  input = var.password
  provisioner "local-exec" { command = "echo ${var.password}" }
}
output "pet" { value = module.outer.pet }
output "words" { value = var.words }
"""
OUTER = """
variable "folder" {}
variable "text" {}
module "inner" { source = "./inner" }
resource "local_file" "note" {
  filename = "${var.folder}/note.txt"
  content  = var.text
}
output "pet" { value = module.inner.pet }
"""
INNER = 'resource "random_pet" "it" {}\noutput "pet" { value = random_pet.it.id }\n'
ECHO = {"main.tf": 'variable "x" {}\noutput "x" { value = var.x }\n'}


async def data_of(rig, name):
    secret = await rig.kube.find(SECRETS, rig.key(name))
    return secret and {k: base64.b64decode(v).decode() for k, v in secret.get("data", {}).items()}


async def gone(rig, name):
    async def probe():
        return await rig.kube.find(TERRAFORMS, rig.key(name)) is None

    await rig.stage.eventually(f"{name} to go", probe)


async def pending(rig, name, other_than=None):
    tf = await rig.until(name, lambda tf: tf.status.plan.pending not in (None, other_than))
    return tf.status.plan.pending


class SharedFolder:
    """A folder that both the test and a runner can use. It has the providers, in `mirror`."""

    def __init__(self, outside, inside, shell, pod_spec):
        self.path, self.pod_spec = inside, pod_spec
        self._outside, self._shell = outside, shell

    async def read(self, name):
        """None if there is no such file."""
        return await self._shell("sh", "-c", 'cat "$0" || true', f"{self._outside}/{name}") or None

    async def overwrite(self, name, text):
        await self._shell("sh", "-c", 'printf %s "$1" >"$0"', f"{self._outside}/{name}", text)


@pytest_asyncio.fixture(loop_scope="session")
async def folder(rig, tmp_path):
    """A local pod sees this machine's files. On kind it is a volume on one of the nodes."""
    providers, here = await asyncio.to_thread(ensure_providers), Tools(tmp_path / "none").run
    if rig.cluster.name == "local":
        (tmp_path / "mirror").symlink_to(providers)
        yield SharedFolder(tmp_path, tmp_path, here, {})
        return
    name = rig.namespace
    node, path = rig.cluster.nodes["midplan-worker"], f"/var/tmp/{name}"
    common, size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}, {"storage": "1Gi"}
    spec = common | {"capacity": size, "hostPath": {"path": path}}
    volume = await rig.stage.owned_by(name, {"metadata": {"name": name}, "spec": spec})
    await rig.kube.create(VOLUMES, volume)
    await rig.put(CLAIMS, name, spec=common | {"volumeName": name, "resources": {"requests": size}})
    pod_spec = {
        "nodeSelector": {"kubernetes.io/hostname": node.name},
        "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": name}}],
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    await node.run("mkdir", "-p", path)
    try:
        await here("docker", "cp", providers, f"{node.name}:{path}/mirror")
        await node.run("chmod", "-R", "a+rwX", path)
        yield SharedFolder(path, "/shared", node.run, pod_spec)
    finally:
        await node.run("rm", "-rf", path)


async def test_real_providers_and_nested_modules_go_through_the_whole_lifecycle(rig, folder):
    password, shown = secrets.token_hex(12), []
    rig.terraforms.on_change(lambda change: shown.append(change.new and change.new.status.wire()))
    files = {
        "env/main.tf": ROOT,
        "modules/outer/main.tf": OUTER,
        "modules/outer/inner/main.tf": INNER,
    }
    packed = base64.b64encode(archive(files)).decode()
    mirror = f'filesystem_mirror {{ path = "{folder.path}/mirror" }}'
    await rig.put(CONFIG_MAPS, "app", binaryData={"module.tar.gz": packed})
    await rig.put(
        SECRETS, "cli", stringData={"tofu.tfrc": f"provider_installation {{\n{mirror}\n}}"}
    )
    await rig.put(SECRETS, "vars", stringData={"pw": password, "unused": "x"})
    await rig.create(
        "app",
        sourceRef={"kind": "ConfigMap", "name": "app"},
        path="./env",
        workspace="staging",
        approvePlan="",
        vars=[
            {"name": "folder", "value": str(folder.path)},
            {"name": "words", "value": ["a", "${b}"]},
        ],
        varsFrom=[{"kind": "Secret", "name": "vars", "varsKeys": ["pw:password"]}],
        cliConfigSecretRef={"name": "cli"},
        runnerPodTemplate={"spec": folder.pod_spec},
        writeOutputsToSecret={"name": "outputs"},
        destroyResourcesOnDeletion=True,
        alwaysCleanupRunnerPod=False,
    )
    plan_id = await pending(rig, "app")
    readable = (await rig.kube.get(CONFIG_MAPS, rig.key("tfplan-staging-app")))["data"]["tfplan"]
    assert "module.outer.module.inner.random_pet.it" in readable
    assert await folder.read("note.txt") is None

    await rig.edit("app", approvePlan=plan_id)
    status = (await rig.ready("app")).status
    assert (status.plan.pending, status.plan.last_applied) == (None, plan_id)
    assert status.last_applied_revision == status.last_planned_revision
    assert await folder.read("note.txt") == f"a ${{b}} {password}"
    outputs = await data_of(rig, "outputs")
    assert (json.loads(outputs["words"]), "-" in outputs["pet"]) == (["a", "${b}"], True)

    await folder.overwrite("note.txt", "tampered")
    await rig.edit("app", approvePlan="disable")
    await rig.reason("app", "DriftDetected")
    assert await folder.read("note.txt") == "tampered"
    await rig.edit("app", approvePlan="auto")
    assert (await rig.ready("app")).status.last_drift_detected_at
    assert (await folder.read("note.txt")).endswith(password)

    logs = [await rig.cluster.logs(pod) for pod in (await rig.runner("app"), await rig.leader())]
    assert "local-exec" in logs[0], "the secret was echoed to a log"
    await rig.event("app", "TerraformAppliedSucceed")
    assert password not in str([logs, shown, rig.events.values(), readable])

    await rig.kube.delete(TERRAFORMS, rig.key("app"))
    await gone(rig, "app")
    assert await folder.read("note.txt") is None
    assert await rig.kube.find(SECRETS, rig.key("tfstate-staging-app")) is None
    assert await rig.kube.find(LEASES, rig.key("lock-tfstate-staging-app")) is None
    assert await rig.leaks("app") == []


async def test_an_approval_covers_one_plan_and_is_spent_by_it(rig):
    await rig.create("manual", approvePlan="")
    first = await pending(rig, "manual")
    rig.witness.drift("manual")  # the world moves on before the approval comes
    await rig.edit("manual", approvePlan=first)
    second = await pending(rig, "manual", other_than=first)
    assert rig.witness.effects("manual") == []

    await rig.edit("manual", approvePlan=second)
    await rig.ready("manual")
    await rig.kube.delete(SECRETS, rig.key("tfstate-default-manual"))  # the same changes again
    assert (await rig.handled("manual")).status.plan.pending not in (None, second)
    assert rig.witness.effects("manual") == ["answered"]


async def test_drift_is_repaired_each_interval_unless_detection_is_off(rig):
    for name, off in ("watched", False), ("unwatched", True):
        await rig.create(name, interval="1s", disableDriftDetection=off)
    for name in "unwatched", "watched":
        await rig.until(name, lambda tf: tf.status.last_applied_revision)
        rig.witness.drift(name)
    await rig.until("watched", lambda tf: tf.status.applies == 2)
    await rig.reason("watched", "NoDrift")
    assert [len(rig.witness.effects(name)) for name in ("watched", "unwatched")] == [2, 1]
    await rig.edit("watched", suspend=True)


async def test_invalid_hcl_shows_tofus_diagnostic_and_a_fixed_source_reconciles_at_once(rig):
    await rig.create(
        "typo", {"main.tf": 'output "x" {\n  value = var.nope\n}\n'}, retryInterval="1h"
    )
    message = await rig.reason("typo", "TFExecPlanFailed")
    assert "Reference to undeclared input variable" in message
    assert "main.tf:2" in message
    tf = await rig.handled("typo")
    assert (tf.status.reconciliation_failures, tf.status.observed_generation) == (2, -1)
    assert tf.status.condition("Reconciling").reason == "ProgressingWithRetry"
    await rig.put(CONFIG_MAPS, "typo", data={"main.tf": 'output "x" { value = 1 }'})
    assert (await rig.ready("typo")).status.reconciliation_failures == 0


async def test_what_is_missing_is_named_and_its_arrival_wakes_the_object(rig):
    await rig.create(
        "patient",
        sourceRef={"kind": "ConfigMap", "name": "late"},
        varsFrom=[{"kind": "ConfigMap", "name": "late-vars"}],
        dependsOn=[{"name": "base"}],
        writeOutputsToSecret={"name": "patient", "outputs": ["x:y"]},
        retryInterval="1h",
    )
    assert "ConfigMap late" in await rig.reason("patient", "ArtifactFailed")
    await rig.put(CONFIG_MAPS, "late", data=ECHO)
    assert "late-vars" in await rig.reason("patient", "VarsGenerationFailed")
    await rig.put(CONFIG_MAPS, "late-vars", data={"x": "1"})
    assert "base" in await rig.reason("patient", "DependencyNotReady")
    await rig.create("base", destroyResourcesOnDeletion=True, retryInterval="1h")
    await rig.ready("patient")

    async def shows(value):
        async def probe():
            return await data_of(rig, "patient") == {"y": value}

        await rig.stage.eventually(f"the output {value}", probe)

    await shows("1")
    await rig.put(CONFIG_MAPS, "late-vars", data={"x": "2"})
    await shows("2")
    await rig.kube.delete(SECRETS, rig.key("patient"))
    await shows("2")

    await rig.kube.delete(TERRAFORMS, rig.key("base"))
    assert "patient" in await rig.reason("base", "DeletionBlockedByDependants")
    await rig.kube.delete(TERRAFORMS, rig.key("patient"))
    await gone(rig, "base")
    assert await rig.kube.find(SECRETS, rig.key("tfstate-default-patient"))


async def test_a_cycle_is_named_and_stalls_until_it_is_broken(rig):
    await rig.create("hen", dependsOn=[{"name": "egg"}], retryInterval="1h")
    await rig.create("egg", dependsOn=[{"name": "hen"}], retryInterval="1h")
    assert "hen -> egg -> hen" in await rig.reason("hen", "DependencyCycle")
    status = rig.terraforms.get(rig.key("hen")).status
    assert (status.condition("Stalled").status, status.observed_generation) == ("True", 1)
    await rig.edit("egg", dependsOn=None)
    await rig.ready("hen")


async def test_a_destroy_that_cannot_run_keeps_the_finalizer_and_the_state(rig):
    await rig.create("doomed", destroyResourcesOnDeletion=True)
    await rig.ready("doomed")
    await rig.edit("doomed", suspend=True)
    await rig.kube.delete(CONFIG_MAPS, rig.key("doomed"))
    await rig.kube.delete(TERRAFORMS, rig.key("doomed"))
    await rig.until("doomed", lambda tf: tf.deleting and tf.status.condition("Reconciling"))
    assert "destroyResourcesOnDeletion" in await rig.reason("doomed", "ArtifactFailed")
    await rig.edit("doomed", destroyResourcesOnDeletion=False)
    await gone(rig, "doomed")
    await rig.event("doomed", "Finalized")
    assert await rig.kube.find(SECRETS, rig.key("tfstate-default-doomed"))


async def test_deleting_an_object_mid_apply_lets_the_apply_finish(rig):
    hold = rig.witness.hold("hasty", "apply")
    await rig.create("hasty")
    await rig.reached(hold)
    await rig.kube.delete(TERRAFORMS, rig.key("hasty"))
    assert (await rig.until("hasty", lambda tf: tf.deleting)).metadata.finalizers
    hold.release()
    await gone(rig, "hasty")
    assert rig.witness.effects("hasty") == ["answered"]
    assert await rig.leaks("hasty") == []


async def test_consent_that_is_withdrawn_during_a_plan_stops_its_apply(rig):
    hold = rig.witness.hold("fickle", "plan")
    await rig.create("fickle")
    await rig.reached(hold)
    await rig.edit("fickle", approvePlan="disable")
    hold.release()
    await rig.reason("fickle", "DriftDetected")
    assert rig.witness.effects("fickle") == []
    assert await rig.leaks("fickle") == []


async def test_a_secret_in_the_runners_environment_is_struck_out(rig):
    value = secrets.token_hex(12)
    await rig.put(SECRETS, "env", stringData={"TF_VAR_x": value})
    template = {"spec": {"envFrom": [{"secretRef": {"name": "env"}}]}}
    await rig.create("discreet", ECHO, runnerPodTemplate=template, approvePlan="")
    await pending(rig, "discreet")
    plan = (await rig.kube.get(CONFIG_MAPS, rig.key("tfplan-default-discreet")))["data"]["tfplan"]
    assert ("+ x = " in plan, value in plan) == (True, False)


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("secretRef", {"envFrom": [{"secretRef": "creds"}]}),
        ("valueFrom", {"env": [{"name": "a", "valueFrom": [{"secretKeyRef": {}}]}]}),
        ("name", {"env": [{"name": ["a"]}]}),
        ("mountPath", {"volumeMounts": [{"name": "a", "mountPath": {}}]}),
    ],
)
async def test_a_template_of_the_wrong_shape_stalls_and_names_the_field(rig, name, spec):
    await rig.create(name.lower(), runnerPodTemplate={"spec": spec})
    assert name in await rig.reason(name.lower(), "RunnerNotStarted")
    assert rig.terraforms.get(rig.key(name.lower())).status.condition("Stalled")


async def test_a_kept_runner_is_replaced_once_a_secret_in_its_environment_has_changed(rig):
    await rig.put(SECRETS, "rotated", stringData={"TF_VAR_x": "before"})
    await rig.create(
        "rotated",
        ECHO,
        runnerPodTemplate={"spec": {"envFrom": [{"secretRef": {"name": "rotated"}}]}},
        writeOutputsToSecret={"name": "rotated-outputs"},
        alwaysCleanupRunnerPod=False,
    )
    await rig.ready("rotated")
    await rig.put(SECRETS, "rotated", stringData={"TF_VAR_x": "after"})
    await rig.handled("rotated")
    assert await data_of(rig, "rotated-outputs") == {"x": "after"}


async def test_a_suspended_object_starts_no_runner(rig):
    await rig.create("paused", suspend=True)
    await rig.reason("paused", "Suspended")
    ours = Selection(rig.namespace, f"{RUNNER_LABEL}=paused")
    assert (await rig.kube.list(PODS, ours)).items == []
    await rig.edit("paused", suspend=False)
    await rig.ready("paused")


async def test_a_secret_that_is_not_ours_is_not_overwritten(rig):
    await rig.put(SECRETS, "precious", stringData={"x": "mine"})
    outputs, variables = {"name": "precious"}, [{"name": "x", "value": 1}]
    await rig.create(
        "greedy", ECHO, vars=variables, writeOutputsToSecret=outputs, retryInterval="1h"
    )
    assert "precious" in await rig.reason("greedy", "OutputsWritingFailed")
    assert await data_of(rig, "precious") == {"x": "mine"}


async def test_a_reference_to_another_namespace_stalls(rig):
    await rig.create("nosy", sourceRef={"kind": "ConfigMap", "name": "x", "namespace": "default"})
    assert "default/x" in await rig.reason("nosy", "AccessDenied")


async def test_the_pod_template_reaches_the_runner(rig):
    mount = {"name": "shared", "mountPath": "/shared"}
    write = "import sys; open(sys.argv[1], 'w').write('from init')"
    init = {"name": "setup", "image": "midplan-runner:dev", "volumeMounts": [mount]}
    init |= {"command": ["python3", "-c", write], "args": ["/shared/greeting"]}
    spec = {"env": [{"name": "TF_VAR_x", "value": "/shared/greeting"}], "initContainers": [init]}
    spec |= {"volumes": [{"name": "shared", "emptyDir": {}}], "volumeMounts": [mount]}
    await rig.create(
        "custom",
        {"main.tf": 'variable "x" {}\noutput "x" { value = file(var.x) }\n'},
        runnerPodTemplate={"metadata": {"labels": {"team": "a"}}, "spec": spec},
        backendConfig={"secretSuffix": "other", "labels": {"team": "a"}},
        writeOutputsToSecret={"name": "custom"},
        alwaysCleanupRunnerPod=False,
    )
    await rig.ready("custom")
    assert await data_of(rig, "custom") == {"x": "from init"}
    assert (await rig.runner("custom")).metadata.labels["team"] == "a"
    state = await rig.kube.get(SECRETS, rig.key("tfstate-default-other"))
    assert state["metadata"]["labels"]["team"] == "a"


@pytest.mark.parametrize(
    ("name", "spec", "complaint"),
    [
        ("bad", {"targets": ["a.b"]}, "targets is a tofu-controller field"),
        ("bad", {"cloud": {"organization": "o"}}, "cloud is a tofu-controller field"),
        ("bad", {"backendConfig": {"configPath": "/x"}}, "configPath is a tofu-controller field"),
        ("bad", {"tfstate": {"forceUnlock": "auto"}}, "auto is not supported"),
        ("bad", {"vars": [{"name": "x", "valueFrom": {}}]}, "give one of secretKeyRef"),
        ("bad", {"interval": "0s"}, "longer than zero"),
        ("bad", {"interval": "10"}, "spec.interval"),
        ("bad", {"interval": "99999999999h"}, "spec.interval"),
        ("x" * 64, {}, "63 characters"),
    ],
)
async def test_the_api_server_refuses_by_name(rig, name, spec, complaint):
    source = {"sourceRef": {"kind": "ConfigMap", "name": "none"}, "suspend": True}
    with pytest.raises(ApiError, match=complaint):
        await rig.create(name, **source, **spec)


async def test_tofu_controllers_defaults_are_accepted(rig):
    defaults = {"force": False, "parallelism": 0, "targets": [], "refreshBeforeApply": False}
    await rig.create("ported", storeReadablePlan="none", tfstate={"forceUnlock": "no"}, **defaults)
    await rig.ready("ported")
