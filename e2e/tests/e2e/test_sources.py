"""Flux's sources. The test writes `status.artifact`, as source-controller would."""

import random

import pytest

from midplan.controller.terraform.prerequisites.sources import FLUX_SOURCES

pytestmark = pytest.mark.asyncio(loop_scope="session")


def module(value):
    return {"main.tf": f'output "x" {{ value = "{value}" }}'}


@pytest.mark.parametrize("kind", FLUX_SOURCES)
async def test_a_new_artifact_reconciles_at_once(sandbox, kind):
    name = kind.lower()
    await sandbox.create(name, sourceRef={"kind": kind, "name": name}, retryInterval="1h")
    assert kind in await sandbox.reason(name, "ArtifactFailed")
    await sandbox.publish(name, module("one"), kind)
    first = (await sandbox.ready(name)).status.last_applied_revision
    await sandbox.publish(name, module("two"), kind)
    await sandbox.until(name, lambda tf: tf.ready and tf.status.last_applied_revision != first)


async def test_an_artifact_that_is_not_what_its_digest_says_is_refused(sandbox):
    source = await sandbox.publish("forged", sandbox.witness.module("forged"))
    body = sandbox.witness.artifacts["forged"]
    sandbox.witness.artifacts["forged"] = body[:4] + b"\0\0\0\1" + body[8:]  # only gzip's timestamp
    await sandbox.create("forged", sourceRef=source, retryInterval="1h")
    assert "digest" in await sandbox.reason("forged", "ArtifactFailed")
    assert sandbox.witness.effects("forged") == []


async def test_a_100_mib_artifact_streams_through_the_controller(sandbox):
    source = await sandbox.publish(
        "big", module("big") | {"blob": random.Random(0).randbytes(100 << 20)}
    )
    leader, samples = await sandbox.leader(), []

    async def ready():
        samples.append((await sandbox.metrics(leader))["process_resident_memory_bytes"])
        tf = sandbox.terraforms.get(sandbox.key("big"))
        return tf and tf.ready

    await ready()
    await sandbox.create("big", sourceRef=source)
    await sandbox.stage.eventually("the big artifact", ready)
    assert len(sandbox.witness.artifacts.pop("big")) > 100 << 20
    assert max(samples) - samples[0] < 50 << 20
