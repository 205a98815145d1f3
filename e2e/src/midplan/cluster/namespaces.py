"""The namespaces that the testbed makes: their labels, and removing those that a run has left."""

from collections.abc import Callable
from contextlib import suppress

from midplan.cluster.waiting import poll
from midplan.kube import ApiError, Client, Key, NotFound, Object, Resource, Selection
from midplan.kube.resources import NAMESPACES
from midplan.kube.transport import Request

OURS = {"app.kubernetes.io/managed-by": "midplan-testbed"}
POD_SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
_SELECTION = Selection(labels=",".join(f"{name}={value}" for name, value in OURS.items()))


async def remove_our_namespaces(kube: Client, say: Callable[[str], None]) -> None:
    """Returns once they have gone. What they own elsewhere is garbage-collected."""

    async def all_gone() -> bool:
        remaining = (await kube.list(NAMESPACES, _SELECTION)).items
        for namespace in remaining:
            conditions = namespace["status"].get("conditions", [])
            held = {"type": "NamespaceFinalizersRemaining", "status": "True"}
            if any(held.items() <= condition.items() for condition in conditions):
                await _remove_finalizers(kube, Key.of(namespace).name)
        return not remaining

    if found := (await kube.list(NAMESPACES, _SELECTION)).items:
        say(f"Waiting for {len(found)} of midplan's namespaces to go")
        for namespace in map(Object.model_validate, found):
            if not namespace.deleting:
                await kube.delete(NAMESPACES, namespace.key)
        await poll(all_gone, "midplan's namespaces were not gone", every=0.5)


async def _remove_finalizers(kube: Client, namespace: str) -> None:
    """The controller that would have removed them went with the namespace."""
    for resource in await _namespaced_resources(kube):
        listing = await kube.list(resource, Selection(namespace, metadata_only=True))
        for each in map(Object.model_validate, listing.items):
            if each.metadata.finalizers:
                with suppress(NotFound):
                    await kube.patch(resource, each.key, {"metadata": {"finalizers": None}})


async def _namespaced_resources(kube: Client) -> list[Resource]:
    groups = (await kube.request(Request("GET", "/apis")))["groups"]
    found = []
    for version in ["v1", *(group["preferredVersion"]["groupVersion"] for group in groups)]:
        with suppress(ApiError):  # a group that another server provides may be down
            served = await kube.request(Request("GET", Resource(version, "", "").path()))
            found += [
                Resource(version, each["kind"], each["name"])
                for each in served["resources"]
                if each["namespaced"] and {"list", "patch"} <= set(each["verbs"])
            ]
    return found
