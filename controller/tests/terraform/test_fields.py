"""The fields that tofu-controller's users set, and what each does to a run. Time is virtual."""

import asyncio
import base64
import json

import pytest

from midplan.controller.terraform.resource.templates import MissingValue, render
from midplan.controller.terraform.resource.transitions import Stalled
from midplan.kube import Key
from midplan.kube.resources import SECRETS
from midplan.proto.v1.runner_pb2 import Failure, MappedFile, Output
from midplan.runtime import RetryError, TerminalError

pytestmark = pytest.mark.looptime


def put_secret(controller, name, **data):
    encoded = {key: base64.b64encode(text.encode()).decode() for key, text in data.items()}
    controller.kube.put(SECRETS, {"metadata": {"name": name}, "data": encoded})


@pytest.mark.parametrize(
    ("spec", "method", "field", "value"),
    [
        ({"targets": ["a.b"]}, "Plan", "targets", ["a.b"]),
        ({"plan": {"lock": False}}, "Plan", "skip_lock", True),
        ({"tfstate": {"lockTimeout": "1m"}}, "Plan", "lock_timeout_seconds", 60),
        ({"storeReadablePlan": "json"}, "Plan", "readable_as_json", True),
        ({"parallelism": 3}, "Apply", "parallelism", 3),
        ({"upgradeOnInit": True}, "Init", "upgrade", True),
        ({"tfVarsFiles": ["a.tfvars"]}, "Init", "var_files", ["a.tfvars"]),
    ],
)
async def test_a_field_reaches_the_runner(controller, spec, method, field, value):
    controller.create(**spec)
    await controller.reconcile()
    assert getattr(controller.runner.request(method), field) == value


async def test_an_older_runner_is_asked_to_run_nothing(controller):
    controller.runner.protocol = 0
    controller.create()
    with pytest.raises(TerminalError, match="older than the controller"):
        await controller.reconcile()
    assert controller.runner.methods()[-1] == "Upload"


async def test_a_plan_takes_the_lock_at_once_after_a_lost_runner(controller):
    controller.create(plan={"lock": False}, tfstate={"lockTimeout": "1h"})
    controller.loses("Apply", exit_code=137)
    with pytest.raises(RetryError):
        await controller.reconcile()
    await controller.reconcile()
    request = controller.runner.request("Plan")
    assert (request.skip_lock, request.lock_timeout_seconds) == (False, 0)


async def test_secrets_become_back_end_settings_files_and_values(controller):
    put_secret(controller, "s", bucket='my "bucket"', unused="x")
    controller.create(
        backendConfigsFrom=[{"kind": "Secret", "name": "s", "keys": ["bucket"]}],
        fileMappings=[
            {"secretRef": {"name": "s", "key": "bucket"}, "location": "home", "path": "a"}
        ],
        readInputsFromSecrets=[{"name": "s", "as": "up"}],
        values={"names": ["${{ .up.bucket }}"], "count": 2},
    )
    await controller.reconcile()
    init = controller.runner.request("Init")
    assert [(s.name, s.value, s.secret) for s in init.backend_settings] == [
        ("bucket", 'my "bucket"', True)
    ]
    assert init.mapped_files == [MappedFile(location="HOME", path="a", content=b'my "bucket"')]
    assert json.loads(init.variables[0].json_value) == {"names": ['my "bucket"'], "count": 2}
    assert init.secrets == ['my "bucket"']


@pytest.mark.parametrize(
    "edit",
    [
        {"targets": ["a.b"]},
        {"tfVarsFiles": ["a.tfvars"]},
        {"values": {}},
        {"serviceAccountName": "admin"},
        {"runnerPodTemplate": {"spec": {"image": "another"}}},
        {"runnerPodTemplate": {"spec": {"env": [{"name": "TF_VAR_target", "value": "prod"}]}}},
        {"runnerPodTemplate": {"metadata": {"annotations": {"role": "admin"}}}},
        {"backendConfigsFrom": [{"kind": "Secret", "name": "s"}]},
        {
            "fileMappings": [
                {"secretRef": {"name": "s", "key": "k"}, "location": "home", "path": "a"}
            ]
        },
    ],
)
async def test_an_approval_does_not_cover_other_inputs(controller, edit):
    put_secret(controller, "s", k="v")
    controller.create(approvePlan="")
    await controller.reconcile()
    controller.edit(approvePlan=controller.tf().status.plan.pending, **edit)
    await controller.reconcile()
    assert controller.runner.methods()[-1] == "Plan"


async def test_plan_only_applies_nothing_even_if_approved(controller):
    controller.create(planOnly=True)
    await controller.reconcile()
    controller.edit(approvePlan=controller.tf().status.plan.pending)
    await controller.reconcile()
    assert controller.runner.methods() == ["Upload", "Init", "Plan"] * 2


async def test_force_applies_without_approval_and_at_every_interval(controller):
    controller.create(force=True, approvePlan="", disableDriftDetection=True)
    assert await controller.reconcile() == pytest.approx(600, rel=0.05)
    assert controller.tf().status.applies == 1


@pytest.mark.parametrize(
    ("strategy", "waits"),
    [("StaticInterval", [10, 10, 10, 10]), ("ExponentialBackoff", [20, 40, 60, 60])],
)
async def test_the_retry_strategy_sets_the_wait_after_each_failure(controller, strategy, waits):
    controller.create(retryStrategy=strategy, retryInterval="10s", maxRetryInterval="1m")
    for wait in waits:
        controller.fails("Plan", Failure.TOFU_FAILED)
        assert await controller.reconcile() == wait
        await asyncio.sleep(wait - 1)
        assert await controller.reconcile() == pytest.approx(1, abs=0.01)
        await asyncio.sleep(1.1)


@pytest.mark.parametrize(
    ("outputs", "reason"), [(["small"], "TerraformAppliedSucceed"), ([], "OutputsWritingFailed")]
)
async def test_a_huge_output_matters_only_if_it_is_wanted(controller, outputs, reason):
    huge = Output(name="huge", size=5_000_000, too_large=not outputs)
    controller.runner.outputs = [huge, Output(name="small", json_value='"x"')]
    controller.create(writeOutputsToSecret={"name": "out", "outputs": outputs})
    await controller.reconcile()
    assert controller.runner.request("Apply").output_selection.names == outputs
    assert controller.ready().reason == reason
    assert controller.tf().status.condition("Apply").status == "True"
    assert bool(await controller.kube.find(SECRETS, Key("ns", "out"))) == bool(outputs)


@pytest.mark.parametrize(
    ("check", "problem"),
    [
        ({"type": "tcp", "address": "${{ .a }}"}, "its address is not HOST:PORT"),
        ({"type": "tcp", "address": "${{ .b }}:1"}, ".b is not a key"),
        ({"type": "http", "url": "ftp://${{ .a }}"}, "its URL is not valid"),
        ({"type": "http", "url": "${{ .a }}"}, "its URL is not valid"),
    ],
)
async def test_a_bad_health_check_is_explained_without_the_output(controller, check, problem):
    controller.runner.outputs = [Output(name="a", json_value='"classified"')]
    controller.create(writeOutputsToSecret={"name": "out"}, healthChecks=[check | {"name": "c"}])
    await controller.reconcile()
    assert problem in controller.ready().message
    assert "classified" not in str(controller.tf().status)


async def test_a_failing_health_check_is_retried_without_another_run(controller):
    controller.create(healthChecks=[{"name": "c", "type": "tcp", "address": "no-port"}])
    for _ in range(3):
        assert await controller.reconcile() == 15
        assert controller.ready().reason == "HealthChecksFailed"
        await asyncio.sleep(15)
    assert controller.runner.methods() == ["Upload", "Init", "Plan", "Apply"]
    assert controller.tf().status.last_applied_revision


async def test_a_health_check_with_a_bad_template_stalls_before_any_run(controller):
    controller.create(healthChecks=[{"name": "c", "type": "tcp", "address": "${{ .a | lower }}"}])
    with pytest.raises(TerminalError, match="is not supported"):
        await controller.reconcile()
    assert controller.runner.calls == []


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("${{.up.id}}:${{ .up.id }}", "7:7"),
        ("${{ .up.net.cidrs }}", '["a"]'),
        ("${{ .up.loop }}", "${{ .up.id }}"),
        ("${var.x} {{ .up.id }}", "${var.x} {{ .up.id }}"),
    ],
)
def test_references_are_replaced_once(template, text):
    data = {"up": {"id": "7", "net": '{"cidrs": ["a"]}', "loop": "${{ .up.id }}"}}
    assert render(template, data, []) == text


@pytest.mark.parametrize(
    ("template", "error"),
    [
        ("${{ .up.id | upper }}", Stalled),
        ("${{ .up.id", Stalled),
        ("${{ .up.other }}", MissingValue),
        ("${{ .up.id.deeper }}", MissingValue),
    ],
)
def test_anything_else_is_an_error(template, error):
    with pytest.raises(error):
        render(template, {"up": {"id": "7"}}, [])
