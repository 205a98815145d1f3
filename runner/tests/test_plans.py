"""Every action of a real plan reaches the summary, the digest and the readable plan."""

import json

import pytest

from midplan.proto.v1 import runner_pb2 as pb

NOTHING = "0 to add, 0 to change, 0 to destroy"
LIMIT = 512 * 1024


def resource(name: str, body: str = "") -> str:
    return f'resource "terraform_data" "{name}" {{\n{body}\n}}\n'


def state(*names: str, **instance) -> dict:
    resources = [
        {
            "mode": "managed",
            "type": "terraform_data",
            "name": name,
            "provider": 'provider["terraform.io/builtin/terraform"]',
            "instances": [{"schema_version": 0, "attributes": {"id": name}, **instance}],
        }
        for name in names
    ]
    return {"version": 4, "serial": 7, "lineage": "fixed", "outputs": {}, "resources": resources}


def every_action() -> tuple[str, dict]:
    before = state("same", "changed", "replaced", "destroyed", "old", "forgotten")
    before["resources"] += state("deposed", deposed="0000abcd")["resources"]
    module = (
        resource("same")
        + resource("changed", "input = 1")
        + resource("replaced", "triggers_replace = 1")
        + resource("added")
        + resource("new")
        + "moved {\nfrom = terraform_data.old\nto = terraform_data.new\n}\n"
        + "removed { from = terraform_data.forgotten }\n"
        + resource("imported")
        + 'import {\nto = terraform_data.imported\nid = "abc"\n}\n'
        + 'output "a" { value = 1 }\n'
    )
    return module, before


async def test_every_action_is_counted_and_keeps_its_released_digest(runner, backend):
    module, backend.state = every_action()
    await runner.prepare(module, backend_hcl=backend.hcl)
    plan = await runner.plan(describe=True)
    assert plan.summary == (
        "2 to add, 1 to change, 3 to destroy, 1 to import, 1 to move, 1 to forget"
    )
    # The runner of commit 03a7a7f gave this digest with tofu 1.11.5. Approvals depend on it.
    assert plan.changes_digest == (
        "sha256:50c93978f74f649576fc7ba7bf749bbdec240cefbad181edb16f7611622120d0"
    )
    assert (await runner.apply()).summary == (
        "2 added, 1 changed, 3 destroyed, 1 imported, 1 moved, 1 forgotten"
    )
    assert not (await runner.plan("run-2")).has_changes


@pytest.mark.parametrize(
    ("more", "expected", "shows"),
    [
        ("", "2 to add, 1 to change, 3 to destroy", 0),
        ("removed { from = terraform_data.old }", "2 to destroy, 1 to forget", 1),
        (
            "moved {\nfrom = terraform_data.old\nto = terraform_data.added\n}",
            "1 to add, 1 to change, 2 to destroy, 1 to move",
            1,
        ),
        ('import {\nto = terraform_data.added\nid = "abc"\n}', "3 to destroy, 1 to import", 1),
    ],
)
async def test_only_a_plain_plan_is_summarised_without_its_json(
    runner, backend, more, expected, shows
):
    backend.state = state("updated", "replaced", "deleted", "old")
    module = resource("updated", "input = 1") + resource("replaced", "triggers_replace = 1")
    await runner.prepare(module + resource("added") + more, backend_hcl=backend.hcl)
    summary = (await runner.plan()).summary
    assert summary.endswith(expected)
    assert runner.commands.count("show") == shows
    assert (await runner.plan("run-2", describe=True)).summary == summary


async def test_an_action_that_touches_no_resource_is_still_a_change(runner, backend):
    backend.state = state("a")
    cases = {
        "": resource("a"),
        ", 1 to forget": "removed { from = terraform_data.a }",
        ", 1 to move": resource("b") + "moved {\nfrom = terraform_data.a\nto = terraform_data.b\n}",
        ", 1 to import": resource("a")
        + resource("b")
        + 'import {\nto = terraform_data.b\nid = "b"\n}',
        ", 1 output to change": resource("a") + 'output "a" { value = 1 }',
    }
    digests = set()
    for suffix, module in cases.items():
        await runner.prepare(module, backend_hcl=backend.hcl)
        plan = await runner.plan(describe=True)
        assert (plan.summary, plan.has_changes) == (NOTHING + suffix, bool(suffix))
        digests.add(plan.changes_digest)
    assert len(digests) == len(cases)


async def test_a_checks_data_source_is_no_drift_and_voids_no_approval(runner, backend, tmp_path):
    def answer(value: str) -> None:
        outputs = {"a": {"value": value, "type": "string"}}
        (tmp_path / "other").write_text(json.dumps(state() | {"outputs": outputs}))

    check = f"""check "up" {{
      data "terraform_remote_state" "other" {{
        backend = "local"
        config  = {{ path = "{tmp_path}/other" }}
      }}
      assert {{
        condition     = data.terraform_remote_state.other.outputs.a != ""
        error_message = "It is down."
      }}
    }}"""
    backend.state = state()
    await runner.prepare('output "a" { value = 1 }\n' + check, backend_hcl=backend.hcl)
    answer("one")
    first = await runner.plan(describe=True)
    answer("two")
    second = await runner.plan(describe=True)
    assert '"two"' in second.readable
    assert first.changes_digest == second.changes_digest
    await runner.apply()
    again = await runner.plan("run-2", want_outputs=True)
    assert (again.has_changes, again.summary, len(again.outputs)) == (False, NOTHING, 1)


async def test_a_json_plan_hides_sensitive_secret_and_former_values(runner):
    module = """
    variable "secret" {}
    variable "marked" { sensitive = true }
    resource "terraform_data" "a" {
      input = { secret = var.secret, marked = [var.marked], shown = "in-clear" }
    }
    output "a" {
      value     = upper(var.marked)
      sensitive = true
    }"""

    async def plan(run: str) -> dict:
        variables = [
            pb.Variable(name="secret", json_value=f'"hunter-secret-{run}"', secret=True),
            pb.Variable(name="marked", json_value=f'"hunter-marked-{run}"'),
        ]
        await runner.stub.Init(pb.InitRequest(variables=variables))
        readable = (await runner.plan(run, describe=True, readable_as_json=True)).readable
        assert "hunter" not in readable.lower()
        return json.loads(readable)

    await runner.upload({"main.tf": module})
    await plan("1")
    await runner.apply("1")
    rotation = await plan("2")
    hidden = {"secret": "[redacted]", "marked": ["(sensitive value)"], "shown": "in-clear"}
    change = rotation["resource_changes"][0]["change"]
    assert (change["before"]["input"], change["after"]["input"]) == (hidden, hidden)
    assert rotation["output_changes"]["a"]["after"] == "(sensitive value)"


async def test_a_huge_plan_loses_values_but_no_change(runner, backend):
    module, backend.state = every_action()
    module += resource("a_wide", 'input = join("", [for i in range(600) : format("%01000d", i)])')
    module += resource("a_tall", 'input = [for i in range(900) : [for j in range(30) : "0123456"]]')
    module += resource("z_last", 'input = "in-full"')
    await runner.prepare(module, backend_hcl=backend.hcl)
    text = await runner.plan(describe=True)
    as_json = await runner.plan(describe=True, readable_as_json=True)
    for plan in text, as_json:
        assert plan.readable_shortened
        assert len(plan.readable.encode()) <= LIMIT
        assert "values are shortened" in plan.readable
        assert '"in-full"' in plan.readable
    assert len(json.loads(as_json.readable)["resource_changes"]) == 11
    assert set(text.readable.splitlines()) >= {
        "  create: terraform_data.z_last",
        "  delete, create: terraform_data.replaced",
        "  delete: terraform_data.deposed (deposed object 0000abcd)",
        "  move: terraform_data.new (from terraform_data.old)",
        "  import: terraform_data.imported",
        "  forget: terraform_data.forgotten",
        "  create: output.a",
    }


HOLDS_A_PASSWORD = """
variable "password" {}
resource "terraform_data" "db" {
  input = {
    plain  = var.password
    url    = "postgres://me:${var.password}@db"
    script = "set -e\\nlogin ${var.password}\\n"
    json   = jsonencode({ password = var.password })
    size   = "in-clear"
  }
  provisioner "local-exec" {
    when    = destroy
    command = "echo ${self.input.plain}; exit 1"
  }
}
"""


def password(text):
    return [pb.Variable(name="password", json_value=json.dumps(text), secret=True)]


async def test_a_password_that_only_the_state_still_holds_is_never_shown(runner, backend):
    await runner.prepare(HOLDS_A_PASSWORD, backend_hcl=backend.hcl, variables=password("hunter2"))
    await runner.plan()
    await runner.apply()

    async def shown(module, variables=(), **options):
        await runner.prepare(module, backend_hcl=backend.hcl, variables=variables)
        text = await runner.plan("run-2", describe=True, **options)
        as_json = await runner.plan("run-2", describe=True, readable_as_json=True, **options)
        assert "terraform_data.db" in text.readable
        return text.readable + as_json.readable

    assert "hunter2" not in await shown("")
    updated = 'resource "terraform_data" "db" { input = "in-clear" }'
    assert "hunter2" not in await shown(updated, hide_old_values=True)
    rotated = await shown(HOLDS_A_PASSWORD, password("rotated"), destroy=True)
    assert "hunter2" not in rotated
    assert backend.state["resources"][0]["instances"][0]["attributes"]["id"] in rotated

    failure = await runner.failure(runner.apply("run-2"), "TOFU_FAILED")
    assert "echo [redacted]" in failure.message
    assert "hunter2" not in failure.message + runner.stderr


async def test_an_update_shows_the_value_that_it_replaces(runner):
    await runner.prepare('variable "x" { default = "small" }\n' + resource("a", "input = var.x"))
    await runner.plan()
    await runner.apply()
    await runner.stub.Init(pb.InitRequest(variables=[{"name": "x", "json_value": '"large"'}]))
    assert '"small" -> "large"' in (await runner.plan("run-2", describe=True)).readable
