"""The manager's HTTP server, for /metrics, /healthz, /readyz and /debug/workers."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from midplan.base.errors import MidplanError
from midplan.kube import Json

Problems = Callable[[], list[str]]


@asynccontextmanager
async def serve(
    address: tuple[str, int],
    registry: CollectorRegistry,
    unhealthy: Problems,
    unready: Problems,
    workers: Callable[[], list[Json]],
) -> AsyncIterator[None]:
    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(registry), headers=headers)

    async def probe(request: web.Request) -> web.Response:
        problems = unhealthy() if request.path == "/healthz" else unready()
        return web.Response(status=503 if problems else 200, text="\n".join(problems or ["ok"]))

    async def debug(_: web.Request) -> web.Response:
        return web.json_response(text=json.dumps({"workers": workers()}, indent=2))

    app = web.Application()
    routes = {"/metrics": metrics, "/healthz": probe, "/readyz": probe, "/debug/workers": debug}
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *address).start()
        except OSError as error:
            host, port = address
            raise MidplanError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()
