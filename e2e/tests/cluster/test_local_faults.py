"""The local cluster's partitions, lost nodes and frozen etcd."""

import asyncio
import socket
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from midplan.base.errors import MidplanError
from midplan.cluster.interface import Unsupported
from midplan.cluster.waiting import poll
from midplan.kube import Key, Node, Unavailable
from midplan.kube.resources import CONFIG_MAPS, NODES, PODS

pytestmark = pytest.mark.asyncio(loop_scope="module")

SLEEPS = "echo up; exec sleep 600"
TALKS = Path(__file__).with_name("talker.py").read_text()


def named(name, **fields):
    return {"metadata": {"name": name, "namespace": "default"}} | fields


def on(node):
    taint = {"key": "midplan.dev/spare", "value": node.name, "effect": "NoSchedule"}
    return {"nodeSelector": {"midplan.dev/spare": node.name}, "tolerations": [taint]}


async def test_a_listener_like_gos_can_be_partitioned_unless_it_insists_on_multipath(bench):
    """Since Go 1.24, a listener is a Multipath TCP socket unless GODEBUG says otherwise."""
    listens = """
import os, socket, time
plain = "multipathtcp=0" in os.environ["GODEBUG"]
try:
    server = socket.socket(proto=0 if plain else socket.IPPROTO_MPTCP)
except OSError:  # as Go does where the kernel has no Multipath TCP
    server = socket.socket()
server.bind((os.environ["POD_IP"], 7000))
server.listen()
print(server.proto, "up")
time.sleep(600)
"""
    pod, peer = [await bench.start(listens, image="python") for _ in range(2)]
    async with bench.cluster.partition(pod, peer):
        with pytest.raises(TimeoutError):
            socket.create_connection((pod.status.pod_ip, 7000), 1)
    insists = await bench.start(listens, image="python", env=[{"name": "GODEBUG", "value": ""}])
    multipath = str(socket.IPPROTO_MPTCP) in await bench.cluster.logs(insists)
    with pytest.raises(Unsupported, match="Multipath TCP") if multipath else nullcontext():
        async with bench.cluster.partition(insists, peer):
            pass


async def test_a_partition_drops_both_ways_and_heals(bench):
    fetch = bench.cluster.fetch
    pod = await bench.start(TALKS, image="python")
    peer = await bench.start(
        TALKS, image="python", env=[{"name": "PEER", "value": pod.status.pod_ip}]
    )

    async def counts():
        return [int(await fetch(each, 8000, "/count")) for each in (pod, peer)]

    async def flows(since):
        async def both_grew():
            return all(now > then for now, then in zip(await counts(), since, strict=True))

        await poll(both_grew, "the two counts did not both grow")

    await flows([0, 0])
    assert await fetch(peer, 8000, "/dial") == "answered"
    async with bench.cluster.partition(pod, peer):
        assert await fetch(peer, 8000, "/dial") == "TimeoutError"
        during = await counts()
        assert await fetch(peer, 8000, "/dial") == "TimeoutError"
        assert await counts() == during
    await flows(during)
    assert await fetch(peer, 8000, "/dial") == "answered"
    with pytest.raises(MidplanError, match="404"):
        await fetch(pod, 8000, "/missing")
    for each in (pod, peer):
        await bench.kube.delete(PODS, each.key)


async def test_a_spare_node_is_silenced_restored_rebooted_and_destroyed(bench):
    cluster, state = bench.cluster, bench.cluster.process_state
    bystander = await bench.start(SLEEPS)
    async with cluster.spare_node() as node:
        patient = on(node)
        patient["tolerations"].append({"operator": "Exists", "effect": "NoExecute"})
        once, always = await asyncio.gather(
            bench.start(SLEEPS, patient), bench.start(SLEEPS, patient | {"restartPolicy": "Always"})
        )
        await node.silence()
        assert [await state(pod) for pod in (once, bystander)] == ["stopped", "running"]
        await bench.until(once.key, lambda pod: not pod.ready)
        assert not Node.model_validate(await bench.kube.get(NODES, Key("", node.name))).ready

        await node.restore()
        assert await state(once) == "running"
        await bench.reaches(once.key, "Running Ready")

        await node.reboot()
        await bench.reaches(once.key, "Failed exit=255")
        again = await bench.until(
            always.key, lambda p: p.status.container_statuses[0].restart_count
        )
        assert [await state(pod) for pod in (once, always, again)] == ["gone", "gone", "running"]

        await node.destroy()
        assert await state(again) == "gone"
        assert await bench.kube.find(NODES, Key("", node.name)) is None
    await bench.gone(always.key)
    assert bench.steps(bystander.key)[-1] == "Running Ready"


async def test_a_frozen_etcd_answers_nothing_until_it_thaws(bench):
    async with bench.cluster.frozen_etcd():
        with pytest.raises(Unavailable):
            await replace(bench.kube, timeout=0.5).create(CONFIG_MAPS, named("frozen"))
    await bench.kube.create(CONFIG_MAPS, named("thawed"))
