"""The settings, clients and pool of addresses that the pods of one node share."""

import json
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from pydantic import BaseModel

from midplan.kube import Client
from midplan.runtime.events import Recorder

MAX_PODS = 250


class Settings(BaseModel, frozen=True):
    """The agent gets these as JSON, in its only argument."""

    name: str
    address: str
    spare: bool
    api_server: Path
    kubeconfig: Path
    ca: Path
    certificate: Path
    key: Path
    images: Path
    state: Path
    logs: Path
    path: str


class AddressPool:
    """Hands out the address that was freed longest ago, since clients may still dial a dead pod."""

    def __init__(self, node_address: str) -> None:
        prefix = node_address.rpartition(".")[0]
        self._free = deque(f"{prefix}.{number}" for number in range(2, 255))

    def reserve(self, addresses: Iterable[str]) -> None:
        taken = set(addresses)
        self._free = deque(address for address in self._free if address not in taken)

    def take(self) -> str:
        """Returns an empty string if no address is free."""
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
        """Reads each image's command. The file is not cached, because `add_image` changes it."""
        images: dict[str, list[str]] = json.loads(self.settings.images.read_bytes())
        return images
