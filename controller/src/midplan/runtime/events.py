"""Sends Kubernetes Events in the background, so that they cannot delay or fail a reconcile."""

import asyncio
import hashlib
import time
from contextlib import suppress

import structlog

from midplan.base.errors import MidplanError
from midplan.kube import AlreadyExists, Client, Json, Key, Object, Resource
from midplan.kube.models import timestamp
from midplan.kube.resources import EVENTS
from midplan.runtime.conditions import shorten

log = structlog.get_logger()

MAX_MESSAGE = 1024
MAX_PENDING = 1000


class Recorder:
    """Records Events. A repeated Event raises the count of the first, and creates no new object."""

    def __init__(self, kube: Client, component: str) -> None:
        self._kube = kube
        self._component = component
        self._pending: asyncio.Queue[Json] = asyncio.Queue(MAX_PENDING)

    def emit(
        self, resource: Resource, about: Object, reason: str, message: str, *, warning: bool = False
    ) -> None:
        (log.warning if warning else log.info)(reason, about=str(about.key), message=message)
        digest = hashlib.sha256(f"{about.uid} {reason} {message}".encode()).hexdigest()
        namespace, name = about.key
        now = timestamp(time.time())
        event = {
            "metadata": {
                "namespace": namespace or "default",
                "name": f"{name[:200].rstrip('.-')}.{digest[:16]}",
            },
            "involvedObject": {"apiVersion": resource.api_version, "kind": resource.kind}
            | {"namespace": namespace, "name": name, "uid": about.uid},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": shorten(message, MAX_MESSAGE),
            "source": {"component": self._component},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with suppress(asyncio.QueueFull):  # A full queue drops the Event, which was logged above.
            self._pending.put_nowait(event)

    async def run(self) -> None:
        while True:
            event = await self._pending.get()
            try:
                await self._send(event)
            except MidplanError as error:
                log.warning("event.dropped", reason=event["reason"], error=str(error))

    async def _send(self, event: Json) -> None:
        try:
            await self._kube.create(EVENTS, event)
        except AlreadyExists:
            count = (await self._kube.get(EVENTS, Key.of(event))).get("count", 1) + 1
            patch = {"count": count, "lastTimestamp": event["lastTimestamp"]}
            await self._kube.patch(EVENTS, Key.of(event), patch)
