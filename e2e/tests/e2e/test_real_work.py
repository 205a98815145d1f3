"""Modules and manifests as tofu-controller's users have them, through real tofu."""

import json

import pytest
from aiohttp import web
from terraforms import approve, data_of, event_about, gone, pending

from midplan.controller.terraform.resource.status import TERRAFORMS
from midplan.kube import Selection
from midplan.kube.resources import CONFIG_MAPS, SECRETS
from midplan.testbed.reference.sandbox import Setup, open_reference
from midplan.testbed.trial.timers import Timers

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_one_objects_outputs_feed_its_dependants_typed_variables(sandbox):
    up = 'output "subnets" { value = ["a", "b"] }\noutput "text" { value = "[1]" }\n'
    up += f"""output "huge" {{ value = format("{"%01000000[1]d" * 5}", 0) }}"""
    down = """
        variable "subnets" { type = list(string) }
        variable "text" { type = string }
        variable "values" { type = object({ first = string }) }
        output "got" { value = [var.subnets[1], var.text, var.values.first] }
    """
    await sandbox.create(
        "down",
        {"main.tf": down},
        dependsOn=[{"name": "up"}],
        varsFrom=[{"kind": "Secret", "name": "up-out"}],
        readInputsFromSecrets=[{"name": "up-out", "as": "up"}],
        values={"first": "is ${{ .up.subnets }}"},
        writeOutputsToSecret={"name": "down-out"},
    )
    outputs = {"name": "up-out", "outputs": ["subnets", "text"]}
    await sandbox.create("up", {"main.tf": up}, writeOutputsToSecret=outputs)
    assert (await sandbox.ready("up")).status.available_outputs == ("huge", "subnets", "text")
    await sandbox.ready("down")
    second, text, first = json.loads((await data_of(sandbox, "down-out"))["got"])
    assert (second, text, json.loads(first.removeprefix("is "))) == ("b", "[1]", ["a", "b"])


async def test_files_targets_and_back_end_settings_reach_tofu(sandbox):
    module = """
        variable "x" {}
        resource "terraform_data" "wanted" { input = "${var.x} ${file("mapped.txt")}" }
        resource "terraform_data" "other" {}
        output "got" { value = terraform_data.wanted.output }
    """
    await sandbox.put(SECRETS, "mapped", stringData={"file": "from-a-secret"})
    await sandbox.put(CONFIG_MAPS, "moved", data={"secret_suffix": "moved"})
    await sandbox.create(
        "options",
        {"main.tf": module, "prod.tfvars": 'x = "from-a-file"'},
        approvePlan="",
        planOnly=True,
        vars=[{"name": "x", "value": "overridden"}],
        tfVarsFiles=["prod.tfvars"],
        fileMappings=[
            {
                "secretRef": {"name": "mapped", "key": "file"},
                "location": "workspace",
                "path": "mapped.txt",
            }
        ],
        backendConfigsFrom=[{"kind": "ConfigMap", "name": "moved"}],
        targets=["terraform_data.wanted"],
        plan={"lock": False},
        tfstate={"lockTimeout": "5s"},
        parallelism=1,
        upgradeOnInit=True,
        refreshBeforeApply=True,
        storeReadablePlan="json",
        writeOutputsToSecret={"name": "options-out"},
    )
    assert "planOnly" in await sandbox.reason("options", "TerraformPlannedWithChanges")
    stored = await sandbox.kube.get(CONFIG_MAPS, sandbox.key("tfplan-default-options"))
    changes = json.loads(stored["data"]["tfplan"])["resource_changes"]
    assert [change["address"] for change in changes] == ["terraform_data.wanted"]
    assert "from-a-secret" not in stored["data"]["tfplan"]

    await sandbox.edit("options", planOnly=False, force=True)
    await sandbox.ready("options")
    assert await data_of(sandbox, "options-out") == {"got": "from-a-file from-a-secret"}
    assert await sandbox.kube.find(SECRETS, sandbox.key("tfstate-default-moved"))
    assert not await sandbox.kube.find(SECRETS, sandbox.key("tfstate-default-options"))


async def test_an_object_is_not_ready_until_its_health_checks_pass(sandbox):
    statuses = [503]

    async def answer(request):
        return web.Response(status=statuses[-1])

    server = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.1)
    await server.setup()
    try:
        await web.TCPSite(server, sandbox.cluster.host_address, 0).start()
        address = f"{sandbox.cluster.advertised_address}:{server.addresses[0][1]}"
        await sandbox.create(
            "checked",
            {"main.tf": f'output "address" {{ value = "{address}" }}'},
            writeOutputsToSecret={"name": "checked-out", "outputs": ["address:where"]},
            healthChecks=[
                {"name": "port", "type": "tcp", "address": "${{ .where }}"},
                {"name": "page", "type": "http", "url": "http://${{ .where }}/"},
            ],
        )
        message = await sandbox.reason("checked", "HealthChecksFailed")
        assert message == "The health check page failed: it answered HTTP 503."
        statuses.append(200)
        status = (await sandbox.ready("checked")).status
        assert (status.condition("HealthCheck").status, status.applies) == ("True", 1)
    finally:
        await server.cleanup()


async def test_deleting_an_object_together_with_its_inputs_still_destroys(sandbox):
    await sandbox.put(SECRETS, "together", stringData={"x": "needed"})
    await sandbox.create(
        "together",
        {"main.tf": 'variable "x" {}\nresource "terraform_data" "it" { input = var.x }'},
        varsFrom=[{"kind": "Secret", "name": "together"}],
        destroyResourcesOnDeletion=True,
    )
    tf = await sandbox.ready("together")
    for resource in CONFIG_MAPS, SECRETS, TERRAFORMS:
        await sandbox.kube.delete(resource, tf.key)
    await gone(sandbox, "together")
    finalized = await event_about(sandbox, "together", "Finalized")
    assert finalized["message"] == "Destroyed its resources."

    async def copies_are_gone():
        copies = Selection(sandbox.namespace, f"midplan.dev/inputs-of={tf.uid}")
        return not any([(await sandbox.kube.list(r, copies)).items for r in (CONFIG_MAPS, SECRETS)])

    await sandbox.stage.eventually("the copies to be collected", copies_are_gone, 90)


async def test_work_that_needs_no_runner_passes_when_every_worker_is_applying(midplan_stage):
    setup = Setup(
        timers=Timers(deadline=120, lease_duration=60), variables={"MIDPLAN_WORKERS": "1"}
    )
    async with open_reference(midplan_stage, "busy", setup) as sandbox:
        await sandbox.create("old")
        await sandbox.ready("old")
        hold = sandbox.witness.hold("long", "apply")
        await sandbox.create("long")
        await sandbox.reached(hold)

        await sandbox.create("new", retryInterval="1h")
        assert "queued" in await sandbox.reason("new", "Postponed")
        await sandbox.kube.delete(TERRAFORMS, sandbox.key("old"))
        await gone(sandbox, "old")
        assert hold.holding
        hold.release()
        await sandbox.ready("new")


async def test_outputs_that_turn_null_or_are_destroyed_are_withdrawn(sandbox):
    module = """
        variable "on" {}
        resource "terraform_data" "it" {}
        output "id" { value = terraform_data.it.id }
        output "maybe" { value = var.on ? "yes" : null }
    """
    outputs = {"name": "giver-out", "outputs": ["id", "maybe"]}
    on = [{"name": "on", "value": True}]
    await sandbox.create("giver", {"main.tf": module}, vars=on, writeOutputsToSecret=outputs)
    await sandbox.ready("giver")
    assert (await data_of(sandbox, "giver-out"))["maybe"] == "yes"

    async def edited(**spec):
        generation = sandbox.terraforms.get(sandbox.key("giver")).metadata.generation
        await sandbox.edit("giver", **spec)
        return await sandbox.until(
            "giver", lambda t: t.ready and t.metadata.generation > generation
        )

    assert (await edited(vars=[{"name": "on", "value": False}])).status.available_outputs == ("id",)
    assert list(await data_of(sandbox, "giver-out")) == ["id"]

    await edited(destroy=True)
    assert await data_of(sandbox, "giver-out") is None
    await sandbox.create("taker", dependsOn=[{"name": "giver"}], retryInterval="1h")
    assert "destroyed" in await sandbox.reason("taker", "DependencyNotReady")


async def test_a_target_that_matches_nothing_stalls(sandbox):
    await sandbox.create("astray", targets=["terraform_data.efect"])
    assert "matches nothing" in await sandbox.reason("astray", "TFExecPlanFailed")


async def test_a_secret_in_a_mapped_file_or_only_in_the_state_is_shown_nowhere(sandbox):
    module = """
        variable "api_key" { default = "" }
        resource "terraform_data" "it" {
          input = var.api_key
          provisioner "local-exec" { command = "echo ${var.api_key}" }
        }
    """
    await sandbox.put(SECRETS, "tfvars", stringData={"file": 'api_key = "hunter2-mapped"'})
    ref = {"name": "tfvars", "key": "file"}
    mapping = {"secretRef": ref, "location": "workspace", "path": "secret.auto.tfvars"}
    spec = {"approvePlan": "", "fileMappings": [mapping], "alwaysCleanupRunnerPod": False}
    await sandbox.create("quiet", {"main.tf": module}, **spec)

    async def shown():
        plan = await sandbox.kube.get(CONFIG_MAPS, sandbox.key("tfplan-default-quiet"))
        assert "[redacted]" in plan["data"]["tfplan"]
        pods = await sandbox.runner("quiet"), await sandbox.leader()
        logs = [await sandbox.cluster.logs(pod) for pod in pods]
        return str([plan, logs, sandbox.terraforms.values(), sandbox.events.values()])

    await approve(sandbox, "quiet")
    await sandbox.ready("quiet")
    assert "hunter2" not in await shown()
    # The secret is no longer read, and the plan updates the value that it was.
    await sandbox.edit("quiet", fileMappings=None)
    await pending(sandbox, "quiet")
    assert "hunter2" not in await shown()
