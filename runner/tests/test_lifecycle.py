"""Upload, Init, Plan and Apply when nothing is interrupted."""

import hashlib
import io
import json
import re
import tarfile
from functools import partial
from pathlib import Path

from blake3 import blake3

from midplan.proto.v1 import runner_pb2 as pb

ECHO = """
variable "text" {}
resource "terraform_data" "echo" { input = var.text }
output "text" { value = var.text }
"""


def text(value: object, *, secret: bool = False) -> list[pb.Variable]:
    return [pb.Variable(name="text", json_value=json.dumps(value), secret=secret)]


def outputs(reply) -> dict[str, object]:
    return {output.name: json.loads(output.json_value) for output in reply.outputs}


async def test_a_module_is_planned_applied_once_and_destroyed(runner, backend):
    await runner.failure(runner.stub.Init(pb.InitRequest()), "OUT_OF_ORDER")
    await runner.failure(runner.plan(), "OUT_OF_ORDER")
    await runner.prepare(ECHO, backend_hcl=backend.hcl, variables=text("hi"))
    await runner.failure(runner.apply(), "OUT_OF_ORDER")

    plan = await runner.plan()
    assert (plan.has_changes, plan.summary) == (True, "1 to add, 0 to change, 0 to destroy")
    await runner.failure(runner.apply("another"), "OUT_OF_ORDER")
    applied = await runner.apply()
    assert applied.summary == "1 added, 0 changed, 0 destroyed"
    assert await runner.apply() == applied
    await runner.logged("call.finished", 2, method="Apply", run_id="run-1", code="OK", attempt=1)
    assert runner.commands == ["init", "plan", "apply", "state"]
    assert (backend.resources, backend.lock) == ({"echo"}, None)
    assert outputs(await runner.apply(want_outputs=True)) == {"text": "hi"}

    await runner.failure(runner.plan(), "OUT_OF_ORDER")
    quiet = await runner.plan("run-2", want_outputs=True)
    assert (quiet.has_changes, outputs(quiet)) == (False, {"text": "hi"})
    await runner.plan("run-3", destroy=True)
    assert (await runner.apply("run-3")).summary == "0 added, 0 changed, 1 destroyed"
    assert backend.resources == set()


async def test_what_init_is_told_beats_what_the_module_ships(runner, backend):
    theirs = 'terraform {\n backend "local" {}\n}'
    files = {
        "main.tf": ECHO + theirs,
        "zzz_override.tofu": theirs,
        "midplan_override.tofu": theirs,
        "zzz.auto.tfvars": 'text = "theirs"',
        "variables.tfvars.json": '{"text": "theirs"}',
        "errored.tfstate": "{}",
        ".terraform/environment": "theirs",
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"envs/prod/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content.encode()))
    value = '${upper("a")} %{ if true } \\ é'
    await runner.prepare(
        {"source.tar.gz": packed.getvalue()},
        path="./envs/prod",
        backend_hcl=backend.hcl,
        variables=text(value),
    )
    await runner.plan()
    assert outputs(await runner.apply(want_outputs=True)) == {"text": value}
    assert backend.resources == {"echo"}


async def test_a_workspace_is_created_and_selected(runner):
    module = 'output "name" { value = terraform.workspace }'
    await runner.prepare(module, workspace="staging")
    assert '"staging"' in (await runner.plan(describe=True)).readable


async def test_bad_input_is_refused_by_kind(runner):
    def upload(body: bytes, **fields):
        digest = f"sha512:{hashlib.sha512(b'abc').hexdigest()}"
        file = pb.File(**{"name": "a.tf", "length": 3, "digest": digest, **fields})
        manifest = pb.UploadRequest(manifest=pb.Manifest(files=[file]))
        return runner.stub.Upload([manifest, *(pb.UploadRequest(chunk=bytes([b])) for b in body)])

    for body in (b"ab", b"abd", b"abcd"):
        await runner.failure(upload(body), "CORRUPT_UPLOAD", "DATA_LOSS")
        await runner.failure(runner.stub.Init(pb.InitRequest()), "OUT_OF_ORDER")
    for fields in ({"name": "../a"}, {"digest": "md5:0"}, {"length": 1 << 30}, {"archive": True}):
        await runner.failure(upload(b"abc", **fields), "BAD_INPUT", "INVALID_ARGUMENT")
    await upload(b"abc")
    for fields in (
        {"path": ".."},
        {"path": "missing"},
        {"workspace": "-help"},
        {"var_files": ["missing.tfvars"]},
        {"var_files": ["../private/cli.tfrc"]},
        {"backend_settings": [pb.BackendSetting(name="a=b")]},
        {"backend_settings": [pb.BackendSetting(name="a", value="\0")]},
        {"mapped_files": [pb.MappedFile(path="a")]},
        {"mapped_files": [pb.MappedFile(location="HOME", path="../a")]},
        {"mapped_files": [pb.MappedFile(location="WORKSPACE", path="a.tf/b")]},
        {"variables": [pb.Variable(name="a", json_value='1, "b": 2')]},
    ):
        call = runner.stub.Init(pb.InitRequest(**fields))
        await runner.failure(call, "BAD_INPUT", "INVALID_ARGUMENT")
    for fields in {"targets": ["a" * 200_000]}, {"lock_timeout_seconds": float("nan")}:
        await runner.failure(runner.plan(**fields), "BAD_INPUT", "INVALID_ARGUMENT")
    assert not runner.commands


async def test_every_digest_that_flux_can_emit_is_checked(runner):
    hashes = {name: hashlib.new(name, b"abc") for name in ("sha1", "sha256", "sha384", "sha512")}
    for name, digest in (hashes | {"blake3": blake3(b"abc")}).items():
        file = pb.File(name="a.tf", length=3, digest=f"{name}:{digest.hexdigest()}")
        manifest = pb.UploadRequest(manifest=pb.Manifest(files=[file]))
        await runner.stub.Upload([manifest, pb.UploadRequest(chunk=b"abc")])
        damaged = runner.stub.Upload([manifest, pb.UploadRequest(chunk=b"abd")])
        await runner.failure(damaged, "CORRUPT_UPLOAD", "DATA_LOSS")


async def test_a_module_is_planned_through_the_links_in_its_archive(runner, tmp_path):
    (tmp_path / "envs/prod").mkdir(parents=True)
    (tmp_path / "shared.tf").write_text('resource "terraform_data" "shared" {}')
    (tmp_path / "envs/prod/shared.tf").symlink_to("../../shared.tf")
    (tmp_path / "a.tf").write_text('resource "terraform_data" "a" {}')
    (tmp_path / "envs/prod/a.tf").hardlink_to(tmp_path / "a.tf")
    (tmp_path / "current").symlink_to("envs/prod")
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.add(tmp_path, ".")
    await runner.prepare({"source.tar.gz": packed.getvalue()}, path="current")
    assert (await runner.plan()).summary == "2 to add, 0 to change, 0 to destroy"


async def test_diagnostics_are_tofus_own_and_fit_in_the_trailers(runner):
    failure = await runner.failure(runner.prepare('\nresource "a" {'), "TOFU_FAILED")
    assert "Unclosed configuration block (main.tf:2)" in failure.message

    await runner.prepare(f"""output "a" {{
      value = 1
      precondition {{
        condition     = path.root == ""
        error_message = "The subject. {"é" * 9000} The cause."
      }}
    }}""")
    failure = await runner.failure(runner.plan(), "TOFU_FAILED")
    assert re.fullmatch(r"Error: .*\nThe subject. é+ \[cut\] é+ The cause.", failure.message)
    assert not failure.may_hold_lock


async def test_the_digest_follows_the_changes_and_the_state_alone(start, backend):
    module = """
    variable "text" { sensitive = true }
    resource "terraform_data" "a" { input = var.text }
    output "b" { value = 1 }
    """

    async def digest(runner, source: str | None = None, value: str = "a") -> str:
        if source:
            await runner.prepare(source, backend_hcl=backend.hcl, variables=text(value))
        return (await runner.plan(describe=True)).changes_digest

    first, second = await start(), await start()
    original = await digest(first, module)
    assert await digest(second, module) == original
    digests = [original, await digest(second, module, "b")]
    digests.append(await digest(second, module.replace("1", "1.00000000000000000001")))
    for lineage, serial in (("x", 1), ("x", 2), ("y", 2)):
        backend.state = {"version": 4, "lineage": lineage, "serial": serial}
        digests.append(await digest(first))
    assert len(set(digests)) == len(digests)


async def test_secrets_reach_no_log_failure_or_readable_plan(runner, backend):
    module = """
    variable "text" {}
    resource "terraform_data" "a" {
      input            = { all = var.text, json = jsonencode([var.text]), shown = "in-clear" }
      triggers_replace = var.text
      provisioner "local-exec" {
        command     = "echo \\"$TEXT\\"; cat $TF_CLI_CONFIG_FILE; echo in-clear; exit 1"
        environment = { TEXT = var.text }
      }
    }
    """
    config = 'credentials "registry.example" { token = "hunter3" }\n'
    init = {"backend_hcl": backend.hcl, "cli_config": config}
    secret = text('hunter1 "<${a}>\\\n  hunter2', secret=True)
    await runner.prepare(module, variables=secret, **init)
    readable = (await runner.plan(describe=True)).readable
    failure = await runner.failure(runner.apply(), "TOFU_FAILED")
    await runner.prepare(module, variables=text("hunter4", secret=True), **init)
    rotation = (await runner.plan("run-2", describe=True)).readable
    await runner.logged("call.finished", run_id="run-2")

    assert "hunter2" in json.dumps(backend.state)
    for shown in (readable, failure.message, rotation, runner.stderr):
        assert "in-clear" in shown
        assert "[redacted]" in shown
        assert "hunter" not in shown


async def test_sensitive_outputs_are_not_logged_and_leftovers_are_killed(runner, tmp_path):
    await runner.prepare(f"""
    resource "terraform_data" "a" {{
      provisioner "local-exec" {{
        command = "setsid sleep 120 >/dev/null 2>&1 & echo $! >{tmp_path}/pid"
      }}
    }}
    output "a" {{
      value     = upper("hunter")
      sensitive = true
    }}""")
    await runner.plan()
    assert outputs(await runner.apply(want_outputs=True)) == {"a": "HUNTER"}
    await runner.logged("call.finished", method="Apply")
    assert "HUNTER" not in runner.stderr
    assert not Path("/proc", (tmp_path / "pid").read_text().strip()).exists()


async def test_each_caller_hears_that_an_apply_could_not_start(start, tofu_folder, tmp_path):
    (tofu := tmp_path / "tofu").symlink_to(tofu_folder / "tofu")
    runner = await start(PATH=str(tmp_path))
    await runner.prepare(ECHO, variables=text("hi"))
    await runner.plan()
    tofu.unlink()
    for attach_only in False, True:
        failure = await runner.failure(runner.apply(attach_only=attach_only), "TOFU_FAILED")
        assert "did not run" in failure.message


async def test_a_huge_output_is_left_out_of_the_reply(runner):
    big = 'join("", [for i in range(1000) : format("%05000d", i)])'
    await runner.prepare(f'output "small" {{ value = 1 }}\noutput "big" {{ value = {big} }}')
    await runner.plan()

    async def selected(call, *names: str) -> dict[str, tuple[str, bool, int]]:
        reply = await call(want_outputs=True, output_selection=pb.OutputSelection(names=names))
        return {o.name: (o.json_value, o.too_large, o.size) for o in reply.outputs}

    left_out = {"small": ("1", False, 1), "big": ("", False, 5_000_002)}
    assert await selected(runner.apply, "small") == left_out
    assert await selected(runner.apply) == left_out | {"big": ("", True, 5_000_002)}
    assert await selected(partial(runner.plan, "run-2"), "small") == left_out


async def test_a_selected_output_that_is_null_is_told_from_one_that_is_not_declared(runner):
    await runner.prepare('output "a" { value = null }\noutput "b" { value = 1 }')
    await runner.plan()
    selection = {"want_outputs": True, "output_selection": {"names": ["a", "b", "typo"]}}
    for reply in await runner.apply(**selection), await runner.plan("run-2", **selection):
        assert {each.name: each.json_value for each in reply.outputs} == {"a": "null", "b": "1"}


async def test_a_plan_and_an_apply_describe_the_state(runner, backend):
    await runner.prepare('resource "terraform_data" "a" {}', backend_hcl=backend.hcl)
    first = await runner.plan()
    assert (first.creates, first.state.has_resources) == (True, False)
    left = (await runner.apply()).state
    assert (left.lineage, left.serial) == (backend.state["lineage"], backend.state["serial"])
    destroy = await runner.plan("run-2", destroy=True)
    assert (destroy.creates, destroy.state, left.has_resources) == (False, left, True)
