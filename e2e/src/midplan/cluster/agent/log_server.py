"""Serves `/containerLogs`, the kubelet endpoint that the API server calls for `kubectl logs`."""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import BinaryIO

from aiohttp import web

from midplan.cluster.agent.container import Container
from midplan.cluster.agent.node import Settings

Finder = Callable[[str, str, str], Container | None]
_FOLLOW_PERIOD = 0.05


@asynccontextmanager
async def serve_logs(settings: Settings, find: Finder) -> AsyncIterator[int]:
    """Yields the port. Only a client with one of the cluster's certificates is let in."""
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=settings.ca)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(settings.certificate, settings.key)
    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", partial(_logs, find))
    app.router.add_route("*", "/{anything:.*}", _refuse)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.address, 0, ssl_context=tls).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def _refuse(_: web.Request) -> web.StreamResponse:
    raise web.HTTPNotImplemented(text="the local cluster has no exec, attach or port-forward")


async def _logs(find: Finder, request: web.Request) -> web.StreamResponse:
    names, query = request.match_info, request.query
    container = find(names["namespace"], names["pod"], names["container"])
    if container is None:
        raise web.HTTPBadRequest(text=f'pod "{names["pod"]}" is not running on this node')
    if {"timestamps", "sinceSeconds", "sinceTime"} & query.keys():
        raise web.HTTPBadRequest(text="the local cluster keeps no timestamps in its logs")
    run = _choose_run(container, previous=query.get("previous") == "true")

    def more_to_come() -> bool:
        state = container.state
        return query.get("follow") == "true" and "running" in state.state and state.restarts == run

    response = web.StreamResponse(headers={"Content-Type": "text/plain"})
    room = int(query.get("limitBytes", 2**63))
    with container.log(run).open("rb") as log, suppress(ConnectionError):
        await response.prepare(request)
        tail = int(query["tailLines"]) if "tailLines" in query else None
        async for chunk in _chunks(log, tail, more_to_come):
            await response.write(chunk[:room])
            if (room := room - len(chunk)) <= 0:
                break
    return response


def _choose_run(container: Container, *, previous: bool) -> int:
    state, name = container.state, container.spec.name
    is_waiting = "waiting" in state.state
    if previous and not state.last_state:
        raise web.HTTPBadRequest(text=f'previous terminated container "{name}" not found')
    if is_waiting and not state.last_state:
        reason = state.state["waiting"]["reason"]
        raise web.HTTPBadRequest(text=f'container "{name}" is waiting to start: {reason}')
    # Between runs, the one that has ended is both the latest and the previous.
    run = state.restarts - 1 if previous and not is_waiting else state.restarts
    if not container.log(run).exists():
        raise web.HTTPBadRequest(text=f'container "{name}" has no log')
    return run


async def _chunks(
    log: BinaryIO, tail: int | None, more_to_come: Callable[[], bool]
) -> AsyncIterator[bytes]:
    if tail is not None:
        yield b"".join(await asyncio.to_thread(deque, log, tail))
    while True:
        last_pass = not more_to_come()
        while chunk := log.read(65536):
            yield chunk
        if last_pass:
            return
        await asyncio.sleep(_FOLLOW_PERIOD)
