import asyncio
import json
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from aiohttp import web

from midplan.cluster.interface import Unsupported
from midplan.testbed.rig import Setup, open_rig
from midplan.testbed.timers import Timers


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Tests marked `overlap` mostly wait, so the first of them starts them all, three at a time.

    Each takes `midplan_stage` alone, and still reports its own result.
    """
    bodies = {item: item.obj for item in items if item.get_closest_marker("overlap")}
    tasks, turns = {}, asyncio.Semaphore(3)

    async def in_turn(body, stage):
        async with turns:
            await body(stage)

    def joining(item):
        async def test(midplan_stage):
            for other, body in () if tasks else bodies.items():
                tasks[other] = asyncio.create_task(in_turn(body, midplan_stage))
            await tasks[item]

        return test

    for item in bodies:
        item.obj = joining(item)
    items.sort(key=lambda item: item in bodies)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Unsupported as reason:
        pytest.skip(str(reason))


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def shared_rig(midplan_stage):
    setup = Setup(timers=Timers(deadline=120, lease_duration=60))
    async with open_rig(midplan_stage, "test", setup) as rig:
        yield rig


@pytest_asyncio.fixture(loop_scope="session")
async def rig(shared_rig):
    """The module's controller. Its log is shown if the test fails."""
    yield shared_rig
    for pod, log in (await shared_rig.logs()).items():
        print(f"--- {pod}\n{log[-6000:]}")


class StateServer:
    """tofu's `http` back end."""

    def __init__(self):
        self.state, self.lock, self.refuse_writes, self.refused = None, None, False, 0

    async def handle(self, request):
        body = await request.read()
        if request.method == "GET":
            return web.Response(body=self.state) if self.state else web.Response(status=404)
        if request.method == "POST":
            if self.refuse_writes:
                self.refused += 1
                return web.Response(status=400)
            self.state = body
        elif request.method == "DELETE":
            self.lock = None
        elif self.lock:
            return web.json_response(self.lock, status=423)
        else:
            self.lock = json.loads(body)
        return web.Response()


@pytest.fixture
def http_backend(midplan_stage):
    @asynccontextmanager
    async def serve():
        server, host = StateServer(), midplan_stage.cluster.host_address
        runner = web.ServerRunner(web.Server(server.handle, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, host, 0).start()
        url = f"http://{midplan_stage.cluster.advertised_address}:{runner.addresses[0][1]}/"
        hcl = (
            f'backend "http" {{\n address = "{url}"\n lock_address = "{url}"\n'
            f' unlock_address = "{url}"\n lock_method = "PUT"\n unlock_method = "DELETE"\n}}'
        )
        server.config = {"customConfiguration": hcl}
        try:
            yield server
        finally:
            await runner.cleanup()

    return serve
