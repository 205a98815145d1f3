"""Replicas as real processes, each behind a proxy of its own that counts what it writes."""

import asyncio
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime

import pytest

from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.kube import Key
from midplan.kube.resources import CONFIG_MAPS, LEASES
from midplan.testbed.stage.launch import launch

pytestmark = pytest.mark.asyncio(loop_scope="session")
DURATION = 6

REPLICA = """
import asyncio, sys, structlog
from midplan.kube import Key, Selection, connect
from midplan.kube.resources import CONFIG_MAPS
from midplan.runtime import Election, Manager, run

async def main():
    namespace, identity, duration = sys.argv[1:]
    async with connect() as kube:
        election = Election(Key(namespace, "lease"), float(duration), identity)
        manager = Manager(kube, "replica", election=election)
        jobs = manager.informer(CONFIG_MAPS, lambda raw: raw["data"], Selection(namespace, "job"))

        async def reconcile(key):
            if "by" not in jobs.get(key):
                structlog.get_logger().info("working", job=key.name)
                if key.name == "endless":
                    await asyncio.sleep(3600)
                await manager.kube.patch(CONFIG_MAPS, key, {"data": {"by": identity}})

        manager.controller("replica", reconcile).watch(jobs)
        await manager.run()

run(main)
"""


class Fleet:
    def __init__(self, stage, namespace, stack):
        self.stage, self.kube = stage, stage.cluster.kube
        self.namespace, self.stack = namespace, stack

    async def replica(self, identity, duration=DURATION):
        proxy = await self.stack.enter_async_context(api_proxy(self.stage.cluster))
        arguments = "-c", REPLICA, self.namespace, identity, duration * self.stage.scale
        replica = await self.stack.enter_async_context(
            launch(self.stage, *arguments, kubeconfig=proxy.kubeconfig)
        )
        replica.count = lambda when: proxy.inject(ApiFault.NONE, when)
        replica.writes = replica.count(lambda call: call.method != "GET")
        replica.jobs_done = replica.count(lambda call: call.method == "PATCH")
        replica.looks = replica.count(lambda call: "/leases/" in call.path)
        return replica

    async def leader(self, identity, duration=DURATION):
        replica = await self.replica(identity, duration)
        assert await self.worker_of(await self.job("first")) == identity
        return replica

    async def standby(self, identity):
        replica = await self.replica(identity)
        await self.stage.eventually(
            f"{identity} to ask for the Lease", lambda: asyncio.sleep(0, replica.looks.hits)
        )
        return replica

    async def job(self, name):
        metadata = {"namespace": self.namespace, "name": name, "labels": {"job": "yes"}}
        await self.kube.create(CONFIG_MAPS, {"metadata": metadata, "data": {"job": name}})
        return Key(self.namespace, name)

    async def worker_of(self, key):
        async def probe():
            return (await self.kube.get(CONFIG_MAPS, key))["data"].get("by")

        return await self.stage.eventually(f"{key} to be done", probe)

    async def lease(self):
        return (await self.kube.get(LEASES, Key(self.namespace, "lease")))["spec"]


@asynccontextmanager
async def fleet_on(stage):
    async with stage.namespace("election") as namespace, AsyncExitStack() as stack:
        yield Fleet(stage, namespace, stack)


async def test_a_stopping_standby_writes_nothing_and_a_busy_leader_hands_over(midplan_stage):
    """controller-runtime#2719"""
    async with fleet_on(midplan_stage) as fleet:
        # The leader's Lease outlasts the test, so only a release can let the standby lead.
        leader = await fleet.leader("leader", duration=3600)
        await fleet.job("endless")
        await leader.until_logged("working", job="endless")
        quitter, heir = await asyncio.gather(fleet.standby("quitter"), fleet.standby("heir"))

        quitter.process.terminate()
        assert await quitter.exit_code() == 0
        assert (quitter.writes.hits, heir.writes.hits) == (0, 0)
        assert not quitter.logged("working")
        assert not heir.logged("working")

        leader.process.terminate()
        assert await leader.exit_code() == 0
        await heir.until_logged("working", job="endless")
        lease = await fleet.lease()
        assert (lease["holderIdentity"], lease["leaseTransitions"]) == ("heir", 1)
        assert heir.writes.hits > 0


async def lose_the_leader(stage, blow):
    async with fleet_on(stage) as fleet:
        leader = await fleet.leader("leader")
        heir = await fleet.standby("heir")
        renewed = datetime.fromisoformat((await fleet.lease())["renewTime"])
        leader.process.send_signal(blow)
        # This object's event waits in the frozen leader's socket, so the leader has work as it
        # resumes.
        assert await fleet.worker_of(await fleet.job("second")) == "heir"
        waited = datetime.fromisoformat((await fleet.lease())["acquireTime"]) - renewed
        assert waited.total_seconds() >= DURATION * stage.scale, "it did not wait for the Lease"

        if blow == signal.SIGSTOP:
            leader.process.send_signal(signal.SIGCONT)
            assert await leader.exit_code() == 1
            assert "does not hold the Lease" in "".join(leader.text)
        assert not leader.logged("working", job="second")
        assert heir.logged("working", job="second")
        assert leader.jobs_done.hits == 1
        assert (await fleet.lease())["holderIdentity"] == "heir"


async def test_a_killed_or_frozen_leader_is_replaced_and_does_no_work_when_thawed(midplan_stage):
    # The cases run together, since each has to wait for a Lease to expire.
    async with asyncio.TaskGroup() as group:
        for blow in (signal.SIGKILL, signal.SIGSTOP):
            group.create_task(lose_the_leader(midplan_stage, blow))
