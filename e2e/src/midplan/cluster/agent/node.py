"""What the pods of one node share: its settings, clients and addresses."""

import json
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import aiohttp

from midplan.cluster.agent.settings import Settings
from midplan.kube import Client
from midplan.runtime.events import Recorder

MAX_PODS = 250


class AddressPool:
    """Hands out the address that has been free for longest, since a stale client may still dial
    a dead pod's."""

    def __init__(self, node_address: str) -> None:
        prefix = node_address.rpartition(".")[0]
        self._free = deque(f"{prefix}.{number}" for number in range(2, 255))

    def reserve(self, addresses: Iterable[str]) -> None:
        taken = set(addresses)
        self._free = deque(address for address in self._free if address not in taken)

    def take(self) -> str:
        """Empty if none is free."""
        return self._free.popleft() if self._free else ""

    def release(self, address: str) -> None:
        if address and address not in self._free:
            self._free.append(address)


@dataclass(frozen=True)
class Node:
    settings: Settings
    kube: Client
    http: aiohttp.ClientSession
    events: Recorder
    addresses: AddressPool

    def images(self) -> dict[str, list[str]]:
        """Read each time, because the cluster's owner may add to it."""
        images: dict[str, list[str]] = json.loads(self.settings.images.read_bytes())
        return images
