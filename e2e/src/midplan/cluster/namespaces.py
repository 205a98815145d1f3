"""Creates the testbed's namespaces, and removes those that an earlier run has left."""

import secrets
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

from midplan.base.errors import MidplanError
from midplan.cluster.discovery import all_served
from midplan.cluster.waiting import poll
from midplan.kube import Client, Json, Key, NotFound, Object, Selection
from midplan.kube.resources import NAMESPACES

MANAGED_BY_LABEL = {"app.kubernetes.io/managed-by": "midplan-testbed"}
POD_SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
_SELECTION = Selection(
    labels=",".join(f"{name}={value}" for name, value in MANAGED_BY_LABEL.items())
)


@asynccontextmanager
async def new_namespace(kube: Client, prefix: str, pod_security: str | None) -> AsyncIterator[str]:
    """Yields a new namespace's name. On exit it requests the deletion, and does not wait for it.

    `pod_security` is the Pod Security level to enforce. None keeps the cluster's default.
    """
    name = f"{prefix[:40]}-{secrets.token_hex(3)}"
    labels = MANAGED_BY_LABEL | ({POD_SECURITY_LABEL: pod_security} if pod_security else {})
    try:
        await kube.create(NAMESPACES, {"metadata": {"name": name, "labels": labels}})
        yield name
    finally:
        with suppress(MidplanError):  # A failure here must not hide the error that ended the block.
            await kube.delete(NAMESPACES, Key("", name))


async def remove_our_namespaces(
    kube: Client, say: Callable[[str], None], *, always_wait: bool
) -> None:
    """Deletes all of the testbed's namespaces, and with them the objects that they own.

    Without `always_wait`, it returns at once if they are all going by themselves.
    """
    found = (await kube.list(NAMESPACES, _SELECTION)).items
    going = all(Object.model_validate(each).deleting and not _is_held(each) for each in found)
    if found and (always_wait or not going):
        say(f"Waiting for {len(found)} of midplan's namespaces to go")
        await remove_namespaces(kube, {Key.of(namespace).name for namespace in found})


async def remove_namespaces(kube: Client, names: Collection[str]) -> None:
    """Deletes these namespaces of ours, and returns once they have gone."""

    async def all_gone() -> bool:
        ours = (await kube.list(NAMESPACES, _SELECTION)).items
        remaining = [namespace for namespace in ours if Key.of(namespace).name in names]
        for namespace in remaining:
            if not Object.model_validate(namespace).deleting:
                await kube.delete(NAMESPACES, Key.of(namespace))
            elif _is_held(namespace):
                await _remove_finalizers(kube, Key.of(namespace).name)
        return not remaining

    await poll(all_gone, "midplan's namespaces were not gone", every=0.5)


def _is_held(namespace: Json) -> bool:
    held = {"type": "NamespaceFinalizersRemaining", "status": "True"}
    return any(held.items() <= each.items() for each in namespace["status"].get("conditions", []))


async def _remove_finalizers(kube: Client, namespace: str) -> None:
    """Removes every finalizer, since the controller that would do so has been deleted too."""
    for served in await all_served(kube):
        if served.namespaced and {"list", "patch"} <= set(served.verbs):
            resource = served.resource
            listing = await kube.list(resource, Selection(namespace, metadata_only=True))
            for each in map(Object.model_validate, listing.items):
                if each.metadata.finalizers:
                    with suppress(NotFound):
                        await kube.patch(resource, each.key, {"metadata": {"finalizers": None}})
