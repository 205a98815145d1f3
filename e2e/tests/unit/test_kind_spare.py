"""Lending the spare node, with a fake in place of its container and the API server."""

import asyncio

import pytest

from midplan.cluster.interface import Unsupported
from midplan.cluster.kind.spare import SPARE, SPARE_NAME, lend_spare
from midplan.kube import Listing
from midplan.kube.resources import NODES


class Worker:
    """One worker, as both its container and the API server show it."""

    def __init__(self, *, spare):
        self.state, self.heartbeats = "running", 0
        self.node = {
            "metadata": {"name": SPARE_NAME, "labels": {SPARE: SPARE_NAME} if spare else {}},
            "spec": {"taints": [{"key": SPARE}] if spare else [], "podCIDR": "10.244.2.0/24"},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        }

    def lend(self):
        return lend_spare({SPARE_NAME: self}, self)

    async def docker(self, verb):
        self.state = {"pause": "paused", "kill": "exited"}.get(verb, "running")

    async def resume(self):
        self.state = "running"

    async def pause(self):
        await self.docker("pause")

    async def status(self):
        return self.state

    async def run(self, *argv):
        return ""

    async def list(self, resource, selection=None):
        return Listing([self.node] if resource == NODES else [], "1")

    async def find(self, resource, key=None, patch=None):
        if resource == NODES:
            return self.node
        self.heartbeats += self.state == "running"
        return {"spec": {"renewTime": str(self.heartbeats)}}

    async def delete(self, resource, key):
        self.node = None

    async def create(self, resource, body):
        self.node = body | {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}

    get = patch = find


async def test_an_ordinary_worker_is_never_lent(programs):
    with pytest.raises(Unsupported, match="no spare worker"):
        async with Worker(spare=False).lend():
            pass


async def test_borrowers_take_turns_and_each_gets_a_running_node_with_the_same_addresses(programs):
    worker, found = Worker(spare=True), []

    async def borrow(fault):
        async with worker.lend() as node:
            found.append(worker.state)
            await getattr(node, fault)()
            await asyncio.sleep(0)

    await asyncio.gather(*map(borrow, ["silence", "destroy", "reboot"]))
    assert [*found, worker.state] == ["running"] * 4
    assert worker.node["spec"]["podCIDR"] == "10.244.2.0/24"
