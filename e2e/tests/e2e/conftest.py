import json
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from aiohttp import web
from terraforms import open_cloud

from midplan.cluster.interface import Unsupported
from midplan.testbed.pytest_plugin import skip_or_fail
from midplan.testbed.reference.sandbox import Setup, open_reference
from midplan.testbed.trial.timers import Timers


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Unsupported as reason:
        skip_or_fail(str(reason))


@pytest.fixture(autouse=True)
def save_logs_on_failure(_midplan_diagnostics):
    pass


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def sandbox(midplan_stage):
    """The module's controller."""
    setup = Setup(timers=Timers(deadline=120, lease_duration=60))
    async with open_reference(midplan_stage, "test", setup) as sandbox:
        yield sandbox


@pytest_asyncio.fixture(loop_scope="session")
async def cloud(midplan_stage):
    async with open_cloud(midplan_stage.cluster) as cloud:
        yield cloud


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
