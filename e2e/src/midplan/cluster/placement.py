"""Places another operator's pods on the spare node, without changing the operator or its pods.

It relies on two admission plugins of the API server, PodNodeSelector and PodTolerationRestriction,
which give each new pod the node selector and the tolerations that its namespace asks for.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from midplan.base.errors import MidplanError
from midplan.cluster.interface import SPARE, Unsupported
from midplan.cluster.waiting import poll
from midplan.kube import Client, Key, NotFound, Object
from midplan.kube.resources import NAMESPACES, PODS
from midplan.kube.transport import Request

_SELECTOR = "scheduler.alpha.kubernetes.io/node-selector"
_TOLERATIONS = "scheduler.alpha.kubernetes.io/defaultTolerations"
_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@asynccontextmanager
async def new_pods_go_to(kube: Client, namespace: str, node: str) -> AsyncIterator[None]:
    """Every pod that is created in the namespace during the block runs on that spare node."""
    toleration = {"key": SPARE, "value": node, "effect": "NoSchedule"}
    try:
        await _annotate(kube, namespace, f"{SPARE}={node}", json.dumps([toleration]))
        try:
            await poll(lambda: _is_placed(kube, namespace), "pods were not steered", within=20)
        except MidplanError as error:
            raise Unsupported(
                f"{error}. The API server needs the admission plugins PodNodeSelector and "
                "PodTolerationRestriction, which a cluster made from kind-config.yaml has"
            ) from None
        yield
    finally:
        with suppress(NotFound):
            await _annotate(kube, namespace, None, None)


async def undo_placements(kube: Client) -> None:
    """Removes the annotations of `new_pods_go_to` that a killed run has left."""
    for namespace in map(Object.model_validate, (await kube.list(NAMESPACES)).items):
        if namespace.metadata.annotations.get(_SELECTOR, "").startswith(SPARE):
            await _annotate(kube, namespace.key.name, None, None)


async def _annotate(
    kube: Client, namespace: str, selector: str | None, tolerations: str | None
) -> None:
    annotations = {_SELECTOR: selector, _TOLERATIONS: tolerations}
    await kube.patch(NAMESPACES, Key("", namespace), {"metadata": {"annotations": annotations}})


async def _is_placed(kube: Client, namespace: str) -> bool:
    """The plugins read namespaces from a cache, so a dry run shows when they have caught up."""
    container = {"name": "trial", "image": "none", "securityContext": _RESTRICTED}
    pod = {"metadata": {"generateName": "midplan-"}, "spec": {"containers": [container]}}
    spec = (await kube.request(Request("POST", PODS.path(namespace), {"dryRun": "All"}, pod)))[
        "spec"
    ]
    tolerated = any(each.get("key") == SPARE for each in spec.get("tolerations", ()))
    return tolerated and SPARE in spec.get("nodeSelector", {})
