"""Learns from the API proxy which pods are the operator, what it watches and what it makes."""

import asyncio
from collections import Counter

from midplan.chaos.api_proxy import Call
from midplan.chaos.api_proxy.calls import Reply
from midplan.chaos.api_proxy.server import Send
from midplan.chaos.api_proxy.writes import preview
from midplan.kube import Client


class Onlooker:
    """This is a Tap that changes nothing. On a stage with no proxy it stays empty."""

    def __init__(self, kube: Client) -> None:
        self._kube = kube
        self.namespace = ""
        """The run's namespace. Writes are noted once this is set."""
        self.callers: set[str] = set()
        """The UID of each pod that has called the API server."""
        self.watches: set[tuple[str, str]] = set()
        """Each resource that is listed or watched, with the namespace, which is "" for all."""
        self.writers: Counter[str] = Counter()
        self.made: set[tuple[str, str]] = set()
        """The path of each collection that was written to, with the object's name."""
        self.wrote_at = 0.0

    def sees(self, call: Call) -> bool:
        self.callers.add(call.pod_uid)
        return True

    async def intercept(self, call: Call, send: Send) -> Reply | None:
        if self.namespace and (self.namespace in call.target or self.namespace in call.body):
            write = await preview(call, send, self._kube)
            if write and not write.left_out:
                self.writers[call.pod_uid] += 1
                self.wrote_at = asyncio.get_running_loop().time()
                if call.place.namespace == self.namespace and not write.subresource:
                    collection = call.path.rstrip("/").removesuffix(f"/{call.place.name}")
                    self.made.add((collection, write.name))
        return None

    def passed(self, call: Call, status: int) -> None:
        if call.verb in ("list", "watch") and status < 300:
            self.watches.add((call.place.resource, call.place.namespace))
