"""The request fields that stand for tofu-controller's options, each beside a run without it."""

import base64
import itertools
import json
import platform

import pytest

from midplan.proto.v1 import runner_pb2 as pb

TWO = 'resource "terraform_data" "a" { for_each = toset(["x y", "-destroy"]) }'
LOCK = {
    "ID": "theirs",
    "Operation": "OperationTypeApply",
    "Who": "someone@else",
    "Created": "2020-01-01T00:00:00Z",
}


async def test_the_runner_gives_its_protocol_before_it_runs_anything(runner):
    assert (await runner.upload({})).identity.protocol == pb.PROTOCOL_CURRENT


async def test_only_the_targets_are_applied(runner, backend):
    await runner.prepare(TWO, backend_hcl=backend.hcl)
    await runner.plan(targets=['terraform_data.a["x y"]'])
    await runner.apply()
    assert [each["index_key"] for each in backend.state["resources"][0]["instances"]] == ["x y"]
    failure = await runner.failure(runner.plan("run-2", targets=["-destroy"]), "TOFU_FAILED")
    assert 'Invalid target "-destroy"' in failure.message


async def test_a_target_that_matches_nothing_is_refused(runner, backend):
    module = TWO + '\nmodule "m" { source = "./m" }\nresource "terraform_data" "off" { count = 0 }'
    files = {"main.tf": module, "m/main.tf": 'resource "terraform_data" "b" {}'}
    await runner.prepare(files, backend_hcl=backend.hcl)
    good = ["terraform_data.a", "terraform_data.off", "module.m", "module.m.terraform_data.b"]
    await runner.plan(targets=good)
    await runner.apply()
    wrong = ["terraform_data.b", 'terraform_data.a["x"]', "module.n"]
    for target, destroy in itertools.product(wrong, (False, True)):
        call = runner.plan("run-2", targets=[*good, target], destroy=destroy)
        assert target in (await runner.failure(call, "BAD_INPUT", "INVALID_ARGUMENT")).message
    await runner.plan("run-2", targets=wrong, destroy=True, targets_may_be_gone=True)
    # What is left only in the state can be a target too.
    await runner.prepare("", backend_hcl=backend.hcl)
    assert (await runner.plan("run-3", targets=["module.m"])).has_changes


async def test_a_plan_can_skip_the_lock_but_its_apply_cannot(runner, backend):
    await runner.prepare(TWO, backend_hcl=backend.hcl)
    backend.lock = LOCK
    await runner.failure(runner.plan(), "LOCK_HELD")
    assert (await runner.plan(skip_lock=True)).has_changes
    assert (await runner.failure(runner.apply(), "LOCK_HELD")).lock.id == "theirs"


async def test_a_plan_waits_for_the_lock_until_its_timeout(runner, backend, until):
    await runner.prepare(TWO, backend_hcl=backend.hcl)
    backend.lock = LOCK
    failure = await runner.failure(runner.plan(lock_timeout_seconds=1.5), "LOCK_HELD")
    assert (failure.lock.id, failure.may_hold_lock) == ("theirs", False)
    refusals = backend.lock_refusals
    waiting = runner.plan(lock_timeout_seconds=60)
    await until(lambda: backend.lock_refusals > refusals)
    backend.lock = None
    assert (await waiting).has_changes


async def test_a_parallelism_of_one_applies_resources_in_turn(runner, tmp_path):
    # mkdir fails if another provisioner is between its mkdir and its rmdir.
    await runner.prepare(f"""resource "terraform_data" "a" {{
      count = 3
      provisioner "local-exec" {{ command = "cd {tmp_path}; mkdir a && sleep 0.3 && rmdir a" }}
    }}""")
    await runner.plan()
    assert (await runner.apply(parallelism=1)).summary == "3 added, 0 changed, 0 destroyed"


async def test_tfvars_files_override_variables_in_order(runner):
    files = {
        "app/main.tf": 'variable "a" {}\nvariable "b" {}\nvariable "c" {}\n'
        'output "all" { value = [var.a, var.b, var.c] }',
        "envs/-z one.tfvars": 'b = "first"\nc = "first"',
        "envs/two.tfvars.json": '{"c": "second"}',
    }
    variables = [pb.Variable(name=name, json_value='"variable"') for name in "abc"]
    var_files = ["envs/-z one.tfvars", "./envs/two.tfvars.json"]
    await runner.prepare(files, path="app", variables=variables, var_files=var_files)
    await runner.plan()
    (output,) = (await runner.apply(want_outputs=True)).outputs
    assert json.loads(output.json_value) == ["variable", "first", "second"]


async def test_back_end_settings_stay_text_and_reach_no_provisioner(runner, backend, tmp_path):
    password = "hunter 'a' \"b\" \\c $(d) `e` ${f}; g\n-upgrade"
    settings = [
        pb.BackendSetting(name="address", value=f"{backend.url}/state"),
        pb.BackendSetting(name="username", value="me"),
        pb.BackendSetting(name="password", value=password, secret=True),
        pb.BackendSetting(name="headers", value='{ Team = "a" }'),
    ]
    module = f"""resource "terraform_data" "a" {{
      provisioner "local-exec" {{ command = "env >{tmp_path}/seen" }}
    }}"""
    await runner.prepare(module, backend_hcl='backend "http" {}', backend_settings=settings)
    await runner.plan()
    await runner.apply()
    assert backend.resources == {"a"}
    assert base64.b64decode(backend.authorization.split()[1]).decode() == f"me:{password}"
    assert "hunter" not in (tmp_path / "seen").read_text() + runner.stderr


async def test_mapped_files_are_private_redacted_and_gone_at_the_next_run(runner):
    files = [
        pb.MappedFile(location="HOME", path=".aws/credentials", content=b"[a]\nkey = hunter1\n"),
        pb.MappedFile(location="WORKSPACE", path="/key", content=b"hunter2"),
    ]
    module = 'output "a" { value = [file(pathexpand("~/.aws/credentials")), file("key")] }'
    await runner.prepare({"app/main.tf": module}, path="app", mapped_files=files)
    assert "hunter" not in (await runner.plan(describe=True)).readable
    (output,) = (await runner.apply(want_outputs=True)).outputs
    assert json.loads(output.json_value) == ["[a]\nkey = hunter1\n", "hunter2"]
    credentials = runner.work_dir / "home/.aws/credentials"
    assert credentials.stat().st_mode & 0o777 == 0o600
    await runner.upload({})
    assert not credentials.exists()


async def test_a_module_that_needs_its_template_rendered_is_refused(runner):
    files = {"variables.tf": 'variable "values" { default = {} }', "main.tf.tpl": "{{ .Values }}"}
    for variables in [], [pb.Variable(name="values", json_value="{}")]:
        call = runner.prepare(files, variables=variables)
        failure = await runner.failure(call, "BAD_INPUT", "INVALID_ARGUMENT")
        assert "main.tf.tpl" in failure.message


@pytest.mark.parametrize("option", ["upgrade", "upgrade_if_required"])
async def test_an_upgrade_moves_past_a_stale_lock_file(runner, tmp_path, option):
    # init installs a provider without running it, so an empty file will do.
    provider = "registry.opentofu.org/example/empty"
    machine = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    (folder := tmp_path / provider / "2.0.0" / f"linux_{machine}").mkdir(parents=True)
    (folder / "terraform-provider-empty").touch(mode=0o755)
    mirror = f'provider_installation {{\nfilesystem_mirror {{ path = "{tmp_path}" }}\n}}'
    files = {
        "main.tf": """terraform {
          required_providers { empty = { source = "example/empty", version = ">= 2" } }
        }""",
        ".terraform.lock.hcl": f'provider "{provider}" {{ version = "1.0.0" }}',
    }
    failure = await runner.failure(runner.prepare(files, cli_config=mirror), "TOFU_FAILED")
    assert "-upgrade" in failure.message
    await runner.prepare(files, cli_config=mirror, **{option: True})
    assert '"2.0.0"' in (runner.work_dir / "source/.terraform.lock.hcl").read_text()

    # The locked version now meets the constraint, but cannot be had. That is no reason to upgrade.
    files["main.tf"] = files["main.tf"].replace(">= 2", ">= 1")
    init = runner.prepare(files, cli_config=mirror, upgrade_if_required=True)
    await runner.failure(init, "TOFU_FAILED")


async def test_tofu_uses_the_pods_proxy(start, backend):
    # The back end's server also answers as a proxy. No other route leads to this name.
    runner = await start(HTTP_PROXY=backend.url)
    await runner.prepare(TWO, backend_hcl=backend.hcl.replace(backend.url, "http://state.invalid"))
    await runner.plan()
    await runner.apply()
    assert backend.resources == {"a"}
