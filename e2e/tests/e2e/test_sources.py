"""Flux's sources. The test writes `status.artifact`, as source-controller would."""

import random

import pytest

from midplan.controller.terraform.sources import FLUX_SOURCES

pytestmark = pytest.mark.asyncio(loop_scope="session")


def module(value):
    return {"main.tf": f'output "x" {{ value = "{value}" }}'}


@pytest.mark.parametrize("kind", FLUX_SOURCES)
async def test_a_new_artifact_reconciles_at_once(rig, kind):
    name = kind.lower()
    await rig.create(name, sourceRef={"kind": kind, "name": name}, retryInterval="1h")
    assert kind in await rig.reason(name, "ArtifactFailed")
    await rig.publish(name, module("one"), kind)
    first = (await rig.ready(name)).status.last_applied_revision
    await rig.publish(name, module("two"), kind)
    await rig.until(name, lambda tf: tf.ready and tf.status.last_applied_revision != first)


async def test_an_artifact_that_is_not_what_its_digest_says_is_refused(rig):
    source = await rig.publish("forged", rig.witness.module("forged"))
    body = rig.witness.artifacts["forged"]
    rig.witness.artifacts["forged"] = body[:4] + b"\0\0\0\1" + body[8:]  # only gzip's timestamp
    await rig.create("forged", sourceRef=source, retryInterval="1h")
    assert "digest" in await rig.reason("forged", "ArtifactFailed")
    assert rig.witness.effects("forged") == []


async def test_a_100_mib_artifact_streams_through_the_controller(rig):
    source = await rig.publish(
        "big", module("big") | {"blob": random.Random(0).randbytes(100 << 20)}
    )
    leader, samples = await rig.leader(), []

    async def ready():
        samples.append((await rig.metrics(leader))["process_resident_memory_bytes"])
        tf = rig.terraforms.get(rig.key("big"))
        return tf and tf.ready

    await ready()
    await rig.create("big", sourceRef=source)
    await rig.stage.eventually("the big artifact", ready)
    assert len(rig.witness.artifacts.pop("big")) > 100 << 20
    assert max(samples) - samples[0] < 50 << 20
