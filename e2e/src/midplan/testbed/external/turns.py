"""Keeps apart the experiments that would disturb each other on one cluster."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from midplan.cluster.interface import Cluster


@dataclass(frozen=True)
class Claim:
    alone: bool
    meanings: Mapping[str, object]
    """What each cluster-wide name, such as an image's or a CRD's, must stand for meanwhile."""
    over: asyncio.Event = field(default_factory=asyncio.Event)

    def clashes(self, other: "Claim") -> bool:
        return self.alone or other.alone or disagree(self.meanings, other.meanings)


def disagree(one: Mapping[str, object], other: Mapping[str, object]) -> bool:
    return any(one[name] != other[name] for name in one.keys() & other.keys())


_held: WeakKeyDictionary[Cluster, list[Claim]] = WeakKeyDictionary()


@asynccontextmanager
async def turn(cluster: Cluster, claim: Claim) -> AsyncIterator[None]:
    """The wait ends because every experiment ahead has deadlines of its own."""
    held = _held.setdefault(cluster, [])
    while rival := next((other for other in held if claim.clashes(other)), None):
        await rival.over.wait()
    held.append(claim)
    try:
        yield
    finally:
        held.remove(claim)
        claim.over.set()
