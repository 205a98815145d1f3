"""Lost callers, signals, locks, and a back end that fails at the worst moment."""

import asyncio
import io
import os
import re
import resource
import signal
import socket
import tarfile
import time

import psutil
import pytest

from midplan.cluster.binaries import ensure_providers
from midplan.proto.v1 import runner_pb2 as pb

FOREIGN = {
    "ID": "theirs",
    "Operation": "OperationTypeApply",
    "Who": "someone@elsewhere",
    "Created": "2024-01-02T03:04:05.5Z",
}


def mirror():
    """Returns a CLI configuration that installs providers from the cache."""
    return f'provider_installation {{\n filesystem_mirror {{ path = "{ensure_providers()}" }}\n}}'


@pytest.fixture
async def planning(runner, backend):
    """A Plan call that tofu is in the middle of, with the lock held."""
    await runner.prepare(backend.held_plan, backend_hcl=backend.hcl)
    call = runner.plan()
    await backend.arrival()
    assert backend.lock
    return call


@pytest.fixture
async def applying(runner, backend):
    """An Apply call that has made one resource and is in the middle of another."""
    await runner.prepare(backend.held_apply, backend_hcl=backend.hcl)
    await runner.plan()
    call = runner.apply(want_outputs=True)
    await backend.arrival()
    assert backend.lock
    return call


async def test_a_plan_whose_caller_left_unlocks_before_the_next_starts(runner, backend, planning):
    first_lock = backend.lock["ID"]
    planning.cancel()
    second = runner.plan("run-2")
    await backend.arrival(2)
    assert backend.lock["ID"] != first_lock
    backend.gate.set()
    await second
    assert backend.lock is None
    await runner.logged("call.finished", run_id="run-1", code="CANCELLED")


async def test_sigterm_in_a_plan_unlocks_and_ends_the_call_unavailable(runner, backend, planning):
    runner.process.terminate()
    assert await runner.code(planning) == "UNAVAILABLE"
    assert backend.lock is None
    assert await runner.exit_status() == 0


async def test_sigterm_in_a_plan_closes_the_port_before_the_call_ends(runner, planning, until):
    """Or a retry could reach the stopping server, and end as CANCELLED only some of the time."""

    def refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", runner.port))

    tofu = (await runner.logged("tofu.started", command="plan"))["pid"]
    os.kill(tofu, signal.SIGSTOP)  # so that the call cannot end yet
    assert not refused()
    runner.process.terminate()
    await until(refused)
    assert not planning.done()
    os.kill(tofu, signal.SIGCONT)
    assert await runner.code(planning) == "UNAVAILABLE"


async def test_a_killed_plans_lock_is_reported_and_can_be_released(runner, backend, planning):
    os.kill((await runner.logged("tofu.started", command="plan"))["pid"], signal.SIGKILL)
    assert (await runner.failure(planning, "TOFU_FAILED")).may_hold_lock

    held = await runner.failure(runner.plan(), "LOCK_HELD")
    assert (held.lock.id, held.lock.operation) == (backend.lock["ID"], "OperationTypePlan")
    assert not held.may_hold_lock
    assert await runner.code(runner.stub.ForceUnlock(pb.ForceUnlockRequest(lock_id="a"))) != "OK"
    assert backend.lock

    reply = await runner.stub.ForceUnlock(pb.ForceUnlockRequest(lock_id=held.lock.id))
    assert backend.lock is None
    assert reply.identity.lock_owner == held.lock.owner
    assert reply.identity.clock - 60 < held.lock.created < reply.identity.clock <= time.time()


async def test_an_apply_outlives_its_caller_and_runs_once(runner, backend, applying):
    applying.cancel()
    await runner.logged("call.finished", method="Apply", code="CANCELLED")
    unlock = runner.stub.ForceUnlock(pb.ForceUnlockRequest(lock_id=backend.lock["ID"]))
    for call in (unlock, runner.upload({"main.tf": ""}), runner.plan("run-2")):
        await runner.failure(call, "OUT_OF_ORDER")
    again = runner.apply()
    backend.gate.set()
    assert (await again).summary == "2 added, 0 changed, 0 destroyed"
    await runner.upload({"main.tf": ""})
    assert await runner.apply() == await again
    assert (backend.arrivals, backend.resources, backend.lock) == (1, {"first", "held"}, None)


async def test_sigterm_in_an_apply_saves_unlocks_and_answers(runner, backend, applying):
    runner.process.terminate()
    failure = await runner.failure(applying, "INTERRUPTED", "ABORTED")
    assert not failure.may_hold_lock
    assert "first" in backend.resources
    assert backend.lock is None
    assert await runner.exit_status() == 0
    assert len(runner.events("tofu.signalled")) == 1


async def test_a_killed_apply_is_never_run_again(runner, backend, applying):
    os.kill((await runner.logged("tofu.started", command="apply"))["pid"], signal.SIGKILL)
    failure = await runner.failure(applying, "TOFU_KILLED", "ABORTED")
    assert failure.may_hold_lock
    created = r"finished terraform_data.first \(ID [\w-]{36}\), began terraform_data.held\."
    assert re.search(created, failure.message)
    assert await runner.failure(runner.apply(), "TOFU_KILLED", "ABORTED") == failure
    assert backend.arrivals == 1
    assert backend.lock


async def test_unsaved_state_is_pushed_past_our_own_lock(runner, backend, applying):
    backend.refused = {"POST", "UNLOCK"}
    backend.gate.set()
    failure = await runner.failure(applying, "STATE_UNSAVED")
    assert str(runner.work_dir / "source" / "errored.tfstate") in failure.message
    await runner.failure(runner.upload({"main.tf": ""}), "OUT_OF_ORDER")
    assert backend.resources == set()
    assert backend.lock

    backend.refused = set()
    reply = await runner.apply(want_outputs=True)
    assert [(output.name, output.json_value) for output in reply.outputs] == [("done", "true")]
    assert (backend.arrivals, backend.resources, backend.lock) == (1, {"first", "held"}, None)


async def test_unsaved_state_spares_a_foreign_lock_and_sigterm_retries(runner, backend, applying):
    # The same owner and operation as ours, so that only its age tells them apart.
    backend.lock = foreign = FOREIGN | {"Who": backend.lock["Who"]}
    backend.refused = {"POST"}
    backend.gate.set()
    await runner.failure(applying, "STATE_UNSAVED")
    assert backend.lock == foreign
    assert not runner.events("tofu.started", command="force-unlock")

    backend.lock, backend.refused = None, set()
    runner.process.terminate()
    assert await runner.exit_status() == 0
    assert (backend.resources, backend.lock) == ({"first", "held"}, None)


async def test_a_push_that_landed_is_recognised_and_its_lock_released(runner, backend, applying):
    backend.refused = {"POST"}
    backend.gate.set()
    await runner.failure(applying, "STATE_UNSAVED")
    backend.refused = {"UNLOCK"}
    await runner.failure(runner.apply(), "STATE_UNSAVED")
    assert (backend.resources, backend.lock["Operation"]) == ({"first", "held"}, "state-push")

    backend.refused = set()
    await runner.apply()
    assert backend.lock is None


PET = 'resource "random_pet" "it" {}'
ENCRYPTED = """
module "inner" { source = "./inner" }
terraform {
  encryption {
    key_provider "pbkdf2" "key" {
      passphrase = "correct-horse-battery-staple"
      iterations = 200000
    }
    method "aes_gcm" "method" { keys = key_provider.pbkdf2.key }
    state {
      method   = method.aes_gcm.method
      enforced = true
    }
  }
}
"""


async def test_a_state_whose_resources_have_all_vanished_is_not_taken_for_empty(runner, tmp_path):
    module = f'resource "local_file" "it" {{\n filename = "{tmp_path}/it"\n content = "a"\n}}'
    await runner.prepare(module, cli_config=mirror())
    await runner.plan()
    await runner.apply()
    (tmp_path / "it").unlink()
    plan = await runner.plan("run-2")
    assert (plan.creates, plan.state.has_resources) == (True, True)


async def test_a_provider_that_is_killed_may_have_lost_what_it_was_creating(runner, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # The provider's write waits until someone reads it all.
    module = f"""resource "local_file" "it" {{
      filename = "{pipe}"
      content  = format("%0200000d", 0)
    }}"""
    await runner.prepare(module, cli_config=mirror())
    await runner.plan()
    call = runner.apply()
    with await asyncio.to_thread(pipe.open):
        tofu = psutil.Process((await runner.logged("tofu.started", command="apply"))["pid"])
        for provider in tofu.children():
            provider.kill()
        failure = await runner.failure(call, "TOFU_KILLED", "ABORTED")
    assert "began local_file.it" in failure.message


async def test_encrypted_state_is_pushed_and_stays_encrypted(runner, backend):
    files = {"main.tf": backend.held_apply, "secret.tf": ENCRYPTED, "inner/main.tf": PET}
    await runner.prepare(files, backend_hcl=backend.hcl, cli_config=mirror())
    await runner.plan()
    call = runner.apply()
    await backend.arrival()
    backend.refused = {"POST"}
    backend.gate.set()
    await runner.failure(call, "STATE_UNSAVED")
    assert "encrypted_data" in (runner.work_dir / "source" / "errored.tfstate").read_text()

    backend.refused = set()
    await runner.apply()
    assert "encrypted_data" in backend.state
    assert not (await runner.plan("run-2")).has_changes
    assert (backend.arrivals, backend.lock) == (1, None)


async def test_unsaved_state_keeps_its_first_cause_and_shows_in_the_exit_code(
    runner, backend, applying
):
    backend.refused = {"POST"}
    backend.gate.set()
    first = await runner.failure(applying, "STATE_UNSAVED")
    again = await runner.failure(runner.apply(attach_only=True), "STATE_UNSAVED")
    assert "400" in first.first_cause
    assert first.first_cause in again.message
    runner.process.terminate()
    assert await runner.exit_status() == pb.EXIT_CODE_STATE_LOST


async def test_state_that_fits_neither_back_end_nor_disk_is_reported_lost(
    runner, backend, applying
):
    (runner.work_dir / "source" / "errored.tfstate").mkdir()
    backend.refused = {"POST"}
    backend.gate.set()
    assert "400" in (await runner.failure(applying, "STATE_LOST", "DATA_LOSS")).first_cause


async def test_a_disk_that_takes_no_more_is_the_runners_failure_and_not_its_loss(runner):
    await runner.upload({"main.tf": ""})
    resource.prlimit(runner.process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    init = runner.stub.Init(pb.InitRequest(cli_config="#" * 2000))
    assert "File too large" in (await runner.failure(init, "RUNNER_FAILED")).message

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        entry = tarfile.TarInfo("zeros")
        entry.size = 50_000
        tar.addfile(entry, io.BytesIO(bytes(entry.size)))
    await runner.failure(runner.upload({"small.tar.gz": packed.getvalue()}), "RUNNER_FAILED")
