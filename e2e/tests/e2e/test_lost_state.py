"""State that is known to be lost is never applied over without a person's word."""

import base64
import random

import pytest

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
