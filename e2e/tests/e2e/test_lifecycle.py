"""A Terraform object from creation to deletion."""

import asyncio
import base64
import json
import secrets

import pytest
import pytest_asyncio
from terraforms import data_of, delete_state, event_about, gone, pending

from midplan.chaos.witness import archive
from midplan.cluster.binaries import ensure_providers, supported
from midplan.cluster.tools import Tools
from midplan.controller.terraform.resource.status import RUNNER_LABEL, TERRAFORMS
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
async def folder(sandbox, tmp_path):
    """A local pod sees this machine's files. On kind it is a volume on one of the nodes."""
    providers, here = await asyncio.to_thread(ensure_providers), Tools(tmp_path / "none").run
    if sandbox.cluster.name == "local":
        (tmp_path / "mirror").symlink_to(providers)
        yield SharedFolder(tmp_path, tmp_path, here, {})
        return
    name = sandbox.namespace
    node, path = sandbox.cluster.nodes["midplan-worker"], f"/var/tmp/{name}"
    common, size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}, {"storage": "1Gi"}
    spec = common | {"capacity": size, "hostPath": {"path": path}}
    volume = await sandbox.stage.owned_by(name, {"metadata": {"name": name}, "spec": spec})
    await sandbox.kube.create(VOLUMES, volume)
    await sandbox.put(
        CLAIMS, name, spec=common | {"volumeName": name, "resources": {"requests": size}}
    )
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


@pytest.mark.skipif(not supported(), reason="the real providers are pinned for Linux on x86-64")
async def test_real_providers_and_nested_modules_go_through_the_whole_lifecycle(sandbox, folder):
    password, shown = secrets.token_hex(12), []
    sandbox.terraforms.on_change(
        lambda change: shown.append(change.new and change.new.status.wire())
    )
    files = {
        "env/main.tf": ROOT,
        "modules/outer/main.tf": OUTER,
        "modules/outer/inner/main.tf": INNER,
    }
    packed = base64.b64encode(archive(files)).decode()
    mirror = f'filesystem_mirror {{ path = "{folder.path}/mirror" }}'
    await sandbox.put(CONFIG_MAPS, "app", binaryData={"module.tar.gz": packed})
    await sandbox.put(
        SECRETS, "cli", stringData={"tofu.tfrc": f"provider_installation {{\n{mirror}\n}}"}
    )
    await sandbox.put(SECRETS, "vars", stringData={"pw": password, "unused": "x"})
    await sandbox.create(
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
    plan_id = await pending(sandbox, "app")
    readable = (await sandbox.kube.get(CONFIG_MAPS, sandbox.key("tfplan-staging-app")))["data"][
        "tfplan"
    ]
    assert "module.outer.module.inner.random_pet.it" in readable
    assert await folder.read("note.txt") is None

    await sandbox.edit("app", approvePlan=plan_id)
    status = (await sandbox.ready("app")).status
    assert (status.plan.pending, status.plan.last_applied) == (None, plan_id)
    assert status.last_applied_revision == status.last_planned_revision
    assert await folder.read("note.txt") == f"a ${{b}} {password}"
    outputs = await data_of(sandbox, "outputs")
    assert (json.loads(outputs["words"]), "-" in outputs["pet"]) == (["a", "${b}"], True)

    await folder.overwrite("note.txt", "tampered")
    await sandbox.edit("app", approvePlan="disable")
    await sandbox.reason("app", "DriftDetected")
    assert await folder.read("note.txt") == "tampered"
    await sandbox.edit("app", approvePlan="auto")
    assert (await sandbox.ready("app")).status.last_drift_detected_at
    assert (await folder.read("note.txt")).endswith(password)

    logs = [
        await sandbox.cluster.logs(pod)
        for pod in (await sandbox.runner("app"), await sandbox.leader())
    ]
    assert "local-exec" in logs[0], "the secret was echoed to a log"
    await event_about(sandbox, "app", "TerraformAppliedSucceed")
    assert password not in str([logs, shown, sandbox.events.values(), readable])

    await sandbox.kube.delete(TERRAFORMS, sandbox.key("app"))
    await gone(sandbox, "app")
    assert await folder.read("note.txt") is None
    assert await sandbox.kube.find(SECRETS, sandbox.key("tfstate-staging-app")) is None
    assert await sandbox.kube.find(LEASES, sandbox.key("lock-tfstate-staging-app")) is None
    assert await sandbox.leaks("app") == []


async def test_an_approval_covers_one_plan_and_is_spent_by_it(sandbox):
    await sandbox.create("manual", approvePlan="")
    first = await pending(sandbox, "manual")
    sandbox.witness.drift("manual")  # the world moves on before the approval comes
    await sandbox.edit("manual", approvePlan=first)
    second = await pending(sandbox, "manual", other_than=first)
    assert sandbox.witness.effects("manual") == []

    await sandbox.edit("manual", approvePlan=second)
    await sandbox.ready("manual")
    await delete_state(sandbox, "tfstate-default-manual")  # the same changes again
    assert (await sandbox.handled("manual")).status.plan.pending not in (None, second)
    assert sandbox.witness.effects("manual") == ["answered"]


async def test_drift_is_repaired_each_interval_unless_detection_is_off(sandbox):
    for name, off in ("watched", False), ("unwatched", True):
        await sandbox.create(name, interval="1s", disableDriftDetection=off)
    for name in "unwatched", "watched":
        await sandbox.until(name, lambda tf: tf.status.last_applied_revision)
        sandbox.witness.drift(name)
    await sandbox.until("watched", lambda tf: tf.status.applies == 2)
    await sandbox.reason("watched", "NoDrift")
    assert [len(sandbox.witness.effects(name)) for name in ("watched", "unwatched")] == [2, 1]
    await sandbox.edit("watched", suspend=True)


async def test_invalid_hcl_shows_tofus_diagnostic_and_a_fixed_source_reconciles_at_once(sandbox):
    await sandbox.create(
        "typo", {"main.tf": 'output "x" {\n  value = var.nope\n}\n'}, retryInterval="1h"
    )
    message = await sandbox.reason("typo", "TFExecPlanFailed")
    assert "Reference to undeclared input variable" in message
    assert "main.tf:2" in message
    tf = await sandbox.handled("typo")
    assert (tf.status.reconciliation_failures, tf.status.observed_generation) == (2, -1)
    assert tf.status.condition("Reconciling").reason == "ProgressingWithRetry"
    await sandbox.put(CONFIG_MAPS, "typo", data={"main.tf": 'output "x" { value = 1 }'})
    assert (await sandbox.ready("typo")).status.reconciliation_failures == 0


async def test_what_is_missing_is_named_and_its_arrival_wakes_the_object(sandbox):
    await sandbox.create(
        "patient",
        sourceRef={"kind": "ConfigMap", "name": "late"},
        varsFrom=[{"kind": "ConfigMap", "name": "late-vars"}],
        dependsOn=[{"name": "base"}],
        writeOutputsToSecret={"name": "patient", "outputs": ["x:y"]},
        retryInterval="1h",
    )
    assert "ConfigMap late" in await sandbox.reason("patient", "ArtifactFailed")
    await sandbox.put(CONFIG_MAPS, "late", data=ECHO)
    assert "late-vars" in await sandbox.reason("patient", "VarsGenerationFailed")
    await sandbox.put(CONFIG_MAPS, "late-vars", data={"x": "1"})
    assert "base" in await sandbox.reason("patient", "DependencyNotReady")
    await sandbox.create("base", destroyResourcesOnDeletion=True, retryInterval="1h")
    await sandbox.ready("patient")

    async def shows(value):
        async def probe():
            return await data_of(sandbox, "patient") == {"y": value}

        await sandbox.stage.eventually(f"the output {value}", probe)

    await shows("1")
    await sandbox.put(CONFIG_MAPS, "late-vars", data={"x": "2"})
    await shows("2")
    await sandbox.kube.delete(SECRETS, sandbox.key("patient"))
    await shows("2")

    await sandbox.kube.delete(TERRAFORMS, sandbox.key("base"))
    assert "patient" in await sandbox.reason("base", "DeletionBlockedByDependants")
    await sandbox.kube.delete(TERRAFORMS, sandbox.key("patient"))
    await gone(sandbox, "base")
    assert await sandbox.kube.find(SECRETS, sandbox.key("tfstate-default-patient"))


async def test_a_cycle_is_named_and_stalls_until_it_is_broken(sandbox):
    await sandbox.create("hen", dependsOn=[{"name": "egg"}], retryInterval="1h")
    await sandbox.create("egg", dependsOn=[{"name": "hen"}], retryInterval="1h")
    assert "hen -> egg -> hen" in await sandbox.reason("hen", "DependencyCycle")
    status = sandbox.terraforms.get(sandbox.key("hen")).status
    assert (status.condition("Stalled").status, status.observed_generation) == ("True", 1)
    await sandbox.edit("egg", dependsOn=None)
    await sandbox.ready("hen")


async def test_a_destroy_that_cannot_run_keeps_the_finalizer_and_the_state(sandbox):
    module = 'resource "terraform_data" "it" {\n lifecycle { prevent_destroy = true }\n}'
    await sandbox.create("doomed", {"main.tf": module}, destroyResourcesOnDeletion=True)
    await sandbox.ready("doomed")
    await sandbox.edit("doomed", suspend=True)
    await sandbox.kube.delete(TERRAFORMS, sandbox.key("doomed"))
    await sandbox.until("doomed", lambda tf: tf.deleting and tf.status.condition("Reconciling"))
    assert "destroyResourcesOnDeletion" in await sandbox.reason("doomed", "TFExecPlanFailed")
    await sandbox.edit("doomed", destroyResourcesOnDeletion=False)
    await gone(sandbox, "doomed")
    await event_about(sandbox, "doomed", "Finalized")
    assert await sandbox.kube.find(SECRETS, sandbox.key("tfstate-default-doomed"))


async def test_deleting_an_object_mid_apply_lets_the_apply_finish(sandbox):
    hold = sandbox.witness.hold("hasty", "apply")
    await sandbox.create("hasty")
    await sandbox.reached(hold)
    await sandbox.kube.delete(TERRAFORMS, sandbox.key("hasty"))
    assert (await sandbox.until("hasty", lambda tf: tf.deleting)).metadata.finalizers
    hold.release()
    await gone(sandbox, "hasty")
    assert sandbox.witness.effects("hasty") == ["answered"]
    assert await sandbox.leaks("hasty") == []


async def test_consent_that_is_withdrawn_during_a_plan_stops_its_apply(sandbox):
    hold = sandbox.witness.hold("fickle", "plan")
    await sandbox.create("fickle")
    await sandbox.reached(hold)
    await sandbox.edit("fickle", approvePlan="disable")
    hold.release()
    await sandbox.reason("fickle", "DriftDetected")
    assert sandbox.witness.effects("fickle") == []
    assert await sandbox.leaks("fickle") == []


async def test_a_secret_in_the_runners_environment_is_struck_out(sandbox):
    value = secrets.token_hex(12)
    await sandbox.put(SECRETS, "env", stringData={"TF_VAR_x": value})
    template = {"spec": {"envFrom": [{"secretRef": {"name": "env"}}]}}
    await sandbox.create("discreet", ECHO, runnerPodTemplate=template, approvePlan="")
    await pending(sandbox, "discreet")
    plan = (await sandbox.kube.get(CONFIG_MAPS, sandbox.key("tfplan-default-discreet")))["data"][
        "tfplan"
    ]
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
async def test_a_template_of_the_wrong_shape_stalls_and_names_the_field(sandbox, name, spec):
    await sandbox.create(name.lower(), runnerPodTemplate={"spec": spec})
    assert name in await sandbox.reason(name.lower(), "RunnerNotStarted")
    assert sandbox.terraforms.get(sandbox.key(name.lower())).status.condition("Stalled")


async def test_a_kept_runner_is_replaced_once_a_secret_in_its_environment_has_changed(sandbox):
    await sandbox.put(SECRETS, "rotated", stringData={"TF_VAR_x": "before"})
    await sandbox.create(
        "rotated",
        ECHO,
        runnerPodTemplate={"spec": {"envFrom": [{"secretRef": {"name": "rotated"}}]}},
        writeOutputsToSecret={"name": "rotated-outputs"},
        alwaysCleanupRunnerPod=False,
    )
    await sandbox.ready("rotated")
    await sandbox.put(SECRETS, "rotated", stringData={"TF_VAR_x": "after"})
    await sandbox.handled("rotated")
    assert await data_of(sandbox, "rotated-outputs") == {"x": "after"}


async def test_a_suspended_object_starts_no_runner(sandbox):
    await sandbox.create("paused", suspend=True)
    await sandbox.reason("paused", "Suspended")
    ours = Selection(sandbox.namespace, f"{RUNNER_LABEL}=paused")
    assert (await sandbox.kube.list(PODS, ours)).items == []
    await sandbox.edit("paused", suspend=False)
    await sandbox.ready("paused")


async def test_a_secret_that_is_not_ours_is_not_overwritten(sandbox):
    await sandbox.put(SECRETS, "precious", stringData={"x": "mine"})
    outputs, variables = {"name": "precious"}, [{"name": "x", "value": 1}]
    await sandbox.create(
        "greedy", ECHO, vars=variables, writeOutputsToSecret=outputs, retryInterval="1h"
    )
    assert "precious" in await sandbox.reason("greedy", "OutputsWritingFailed")
    assert await data_of(sandbox, "precious") == {"x": "mine"}


async def test_a_reference_to_another_namespace_stalls(sandbox):
    await sandbox.create(
        "nosy", sourceRef={"kind": "ConfigMap", "name": "x", "namespace": "default"}
    )
    assert "default/x" in await sandbox.reason("nosy", "AccessDenied")


async def test_the_pod_template_reaches_the_runner(sandbox):
    mount = {"name": "shared", "mountPath": "/shared"}
    write = "import sys; open(sys.argv[1], 'w').write('from init')"
    init = {"name": "setup", "image": "midplan-runner:dev", "volumeMounts": [mount]}
    init |= {"command": ["python3", "-c", write], "args": ["/shared/greeting"]}
    spec = {"env": [{"name": "TF_VAR_x", "value": "/shared/greeting"}], "initContainers": [init]}
    spec |= {"volumes": [{"name": "shared", "emptyDir": {}}], "volumeMounts": [mount]}
    await sandbox.create(
        "custom",
        {"main.tf": 'variable "x" {}\noutput "x" { value = file(var.x) }\n'},
        runnerPodTemplate={"metadata": {"labels": {"team": "a"}}, "spec": spec},
        backendConfig={"secretSuffix": "other", "labels": {"team": "a"}},
        writeOutputsToSecret={"name": "custom"},
        alwaysCleanupRunnerPod=False,
    )
    await sandbox.ready("custom")
    assert await data_of(sandbox, "custom") == {"x": "from init"}
    assert (await sandbox.runner("custom")).metadata.labels["team"] == "a"
    state = await sandbox.kube.get(SECRETS, sandbox.key("tfstate-default-other"))
    assert state["metadata"]["labels"]["team"] == "a"


@pytest.mark.parametrize(
    ("name", "spec", "complaint"),
    [
        ("bad", {"webhooks": [{"url": "u"}]}, "webhooks is a tofu-controller field"),
        ("bad", {"force": True, "planOnly": True}, "force contradicts"),
        ("bad", {"healthChecks": [{"name": "c", "type": "tcp", "url": "u"}]}, "give an address"),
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
async def test_the_api_server_refuses_by_name(sandbox, name, spec, complaint):
    source = {"sourceRef": {"kind": "ConfigMap", "name": "none"}, "suspend": True}
    with pytest.raises(ApiError, match=complaint):
        await sandbox.create(name, **source, **spec)


async def test_tofu_controllers_defaults_are_accepted(sandbox):
    defaults = {"force": False, "parallelism": 0, "targets": [], "refreshBeforeApply": False}
    await sandbox.create(
        "ported", storeReadablePlan="none", tfstate={"forceUnlock": "no"}, **defaults
    )
    await sandbox.ready("ported")
