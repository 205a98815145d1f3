"""Finds the leader among an operator's replicas, by the Lease in their namespace."""

import re
from collections.abc import Sequence
from contextlib import suppress

from midplan.cluster.interface import Unsupported
from midplan.kube import Client, Conflict, Json, Key, NotFound, Pod, Selection
from midplan.kube.resources import LEASES


def holds(pod: Pod, lease: Json) -> bool:
    """A holder is its pod's name, to which client-go adds `_` and a UUID, and others a word."""
    holder = (lease.get("spec") or {}).get("holderIdentity") or ""
    named = re.match(rf"{re.escape(pod.key.name)}(?![a-zA-Z0-9])", holder)
    return bool(named) and Key.of(lease).namespace == pod.key.namespace


async def leases_of(kube: Client, pods: Sequence[Pod]) -> list[tuple[Pod, Json]]:
    """Returns each Lease that one of the pods holds, with that pod."""
    listings = [await kube.list(LEASES, Selection(n)) for n in {pod.key.namespace for pod in pods}]
    leases = [lease for listing in listings for lease in listing.items]
    return [(pod, lease) for pod in pods for lease in leases if holds(pod, lease)]


async def find_leader(kube: Client, pods: Sequence[Pod]) -> Pod | None:
    """Returns the only pod, or the only one that holds a Lease, or else None."""
    if len(pods) > 1:
        pods = list({pod.uid: pod for pod, _ in await leases_of(kube, pods)}.values())
    return pods[0] if len(pods) == 1 else None


async def release_leases(kube: Client, ended: Sequence[Pod]) -> None:
    """Gives back the Leases of pods that have ended, so that nobody waits for them to run out."""
    for _, lease in await leases_of(kube, ended):
        version = {"resourceVersion": lease["metadata"]["resourceVersion"]}
        # Another pod may have taken it meanwhile, and on --context it may not be ours to change.
        with suppress(Conflict, NotFound, Unsupported):
            patch = {"metadata": version, "spec": {"holderIdentity": ""}}
            await kube.patch(LEASES, Key.of(lease), patch)
