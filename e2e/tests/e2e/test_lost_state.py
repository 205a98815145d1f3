"""Nothing is made twice without a person's word."""

import asyncio
import base64
import random
import re
import signal

import pytest
from terraforms import approve, delete_state

from midplan.kube.resources import CONFIG_MAPS, PODS

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_state_too_large_for_its_secret_is_applied_again_only_on_approval(sandbox):
    """State holds the text twice, as input and as output, and gzip finds little to squeeze."""
    text = base64.b85encode(random.Random(1).randbytes(640_000)).decode()
    small = sandbox.witness.module("huge")
    resource = 'resource "terraform_data" "huge" { input = sensitive(file("text")) }'
    await sandbox.create("huge", small | {"huge.tf": resource, "text": text})
    assert "too long" in (await sandbox.reason("huge", "StateNotSaved")).lower()
    await sandbox.kube.delete(PODS, (await sandbox.runner("huge")).key)

    assert "too long" in (await sandbox.reason("huge", "StateLost")).lower()
    await sandbox.put(CONFIG_MAPS, "huge", data=small)
    tf = await sandbox.until("huge", lambda tf: "1 to add" in tf.status.condition("Ready").message)
    ready, plan_id = tf.status.condition("Ready"), tf.status.plan.pending
    assert (ready.reason, f'approvePlan: "{plan_id}"' in ready.message) == ("StateLost", True)
    assert (tf.status.applies, sandbox.witness.effects("huge")) == (1, ["answered"])

    await sandbox.edit("huge", approvePlan=plan_id)
    assert (await sandbox.ready("huge")).status.lost_state is None
    assert sandbox.witness.effects("huge") == ["answered", "answered"]
    assert await sandbox.leaks("huge") == []


async def test_a_killed_apply_names_what_it_made_and_repeats_none_of_it_unasked(sandbox, cloud):
    cloud.hold_at = "b"
    module = cloud.resource("a") + cloud.resource("b", "depends_on = [terraform_data.a]")
    await sandbox.create("killed", {"main.tf": module})
    await asyncio.wait_for(cloud.holding.wait(), 90 * sandbox.stage.scale)
    pod = await sandbox.runner("killed")

    async def logged():
        return (await sandbox.cluster.logs(pod)).count('"apply.created"') == 3

    await sandbox.stage.eventually("the runner to log what tofu has begun", logged)
    await sandbox.cluster.signal(pod, signal.SIGKILL)
    message = await sandbox.reason("killed", "ApplyInterrupted")
    made = re.search(r"finished terraform_data.a \(ID (\S+)\), began terraform_data.b\.", message)
    assert (cloud.log, await sandbox.lock("killed")) == (["a", "b"], None)

    module += f'import {{\n to = terraform_data.a\n id = "{made[1]}"\n}}'
    await sandbox.put(CONFIG_MAPS, "killed", data={"main.tf": module})
    await sandbox.until("killed", lambda tf: "1 to import" in tf.status.condition("Ready").message)
    await approve(sandbox, "killed")
    await sandbox.ready("killed")
    assert cloud.log == ["a", "b", "b"]


async def test_a_deleted_state_is_not_taken_for_drift(sandbox, cloud):
    await sandbox.create("deleted", {"main.tf": cloud.resource("a")})
    await sandbox.ready("deleted")
    await delete_state(sandbox, "tfstate-default-deleted")
    await sandbox.nudge("deleted")
    assert "tfstate-default-deleted is gone" in await sandbox.reason("deleted", "StateLost")
    assert cloud.log == ["a"]
    await sandbox.edit("deleted", safeToRepeat=True)
    await sandbox.ready("deleted")
    assert cloud.log == ["a", "a"]


async def test_a_state_that_moves_makes_nothing_until_it_moves_back(sandbox, cloud):
    settings = {"kind": "ConfigMap", "name": "moving-settings", "optional": True}

    async def put_settings():
        await sandbox.put(CONFIG_MAPS, settings["name"], data={"secret_suffix": "elsewhere"})

    async def stalls_at(secret):
        def stalled(tf):
            return (found := tf.status.condition("Stalled")) and f"/{secret}, so" in found.message

        await sandbox.until("moving", stalled)

    await put_settings()
    await sandbox.create("moving", {"main.tf": cloud.resource("a")}, backendConfigsFrom=[settings])
    await sandbox.ready("moving")
    await sandbox.kube.delete(CONFIG_MAPS, sandbox.key(settings["name"]))
    await stalls_at("tfstate-default-moving")
    await sandbox.edit("moving", backendConfig={"secretSuffix": "another"})
    await stalls_at("tfstate-default-another")
    await sandbox.edit("moving", workspace="prod")
    await stalls_at("tfstate-prod-another")
    await put_settings()
    await sandbox.edit("moving", workspace="default")
    assert (await sandbox.ready("moving")).status.applies == 1
    assert cloud.log == ["a"]


async def test_a_state_that_is_lost_from_another_back_end_is_noticed(sandbox, cloud, http_backend):
    async with http_backend() as backend:
        await sandbox.create("far", {"main.tf": cloud.resource("a")}, backendConfig=backend.config)
        await sandbox.ready("far")
        backend.state = None
        await sandbox.nudge("far")
        await sandbox.reason("far", "StateLost")
    assert cloud.log == ["a"]
