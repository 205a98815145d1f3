"""Tells an operator that cannot start from one that is still on its way up."""

import asyncio
import re
from collections.abc import Collection

from midplan.cluster.discovery import find_kind
from midplan.cluster.existing import ExistingCluster
from midplan.kube import ApiError, Client, Json, Key, Node, Pod, Resource, Selection
from midplan.kube.resources import CONFIG_MAPS, EVENTS, NODES, PODS, SECRETS, SERVICE_ACCOUNTS
from midplan.testbed.stage import Stage
from midplan.testbed.stage.pods import describe, restarts
from midplan.testbed.workload.objects import WORKLOADS, title

_CRASH_LOOP = 3
"""Some operators exit once on purpose, when they have made their certificates."""
_SECOND_LOOK = 2.0
_AUTOSCALER_DELAY = 15.0
"""The cluster autoscaler looks for unschedulable pods every ten seconds."""

_BAD_IMAGE = "InvalidImageName", "ErrImageNeverPull", "ErrImagePull", "ImagePullBackOff"
_BAD_CONFIG = "CreateContainerConfigError"
_BUSY_KUBELET = re.compile(r"pull QPS exceeded|failed to sync \w+ cache")
_NOT_FOUND = re.compile(r'(secret|configmap|serviceaccount) "([^"]+)" not found')
_REFUSED = re.compile(r"violates PodSecurity|(exceeded|failed) quota")
_PASSING_TAINTS = "node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"


async def why_cannot_start(
    stage: Stage, pods: Collection[Pod], workloads: Collection[Json]
) -> str | None:
    """Returns why waiting will not help these pods, or the pods that these workloads lack.

    It returns None if they may yet start. A reason counts only if it still holds a moment later.
    """
    kube = stage.cluster.kube
    pods = [pod for pod in pods if not pod.ready and not pod.deleting]
    if looping := [pod for pod in pods if restarts(pod) >= _CRASH_LOOP]:
        return f"it keeps exiting. {await describe(stage.cluster, looping)}"
    if not await _first_reason(kube, pods, workloads):
        return None
    unscheduled = any(not pod.spec.node_name for pod in pods)
    may_grow = unscheduled and isinstance(stage.cluster, ExistingCluster)
    await asyncio.sleep((_AUTOSCALER_DELAY if may_grow else _SECOND_LOOK) * stage.scale)
    again = [await kube.find(PODS, pod.key) for pod in pods]
    return await _first_reason(kube, [Pod.model_validate(raw) for raw in again if raw], workloads)


async def _first_reason(kube: Client, pods: list[Pod], workloads: Collection[Json]) -> str | None:
    try:
        for pod in pods:
            if why := await _container_problem(kube, pod) or await _unschedulable(kube, pod):
                return f"the pod {pod.key} cannot start: {why}"
        for workload in (each for each in workloads if each["kind"] in WORKLOADS):
            if why := await _refusal(kube, workload):
                return f"the cluster refuses the pods of {title(workload)}: {why}"
    except ApiError as error:
        if error.status != 403:  # On --context, the user may not be allowed to read the evidence.
            raise
    return None


async def _container_problem(kube: Client, pod: Pod) -> str | None:
    for status in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if not (waiting := status.state.waiting) or _BUSY_KUBELET.search(waiting.message):
            continue
        why = f"its container {status.name} has {waiting.reason}: {waiting.message.rstrip('.')}"
        if waiting.reason in _BAD_IMAGE:
            return f"{why}. Check the image's name, or build it under the file's images key"
        if waiting.reason == _BAD_CONFIG and not await _may_be_made(kube, pod, waiting.message):
            return why
    return None


async def _may_be_made(kube: Client, pod: Pod, message: str) -> bool:
    """Whether the message is about a Secret or ConfigMap that has come since, or may yet come."""
    if not (missing := _NOT_FOUND.search(message)):
        return False
    key, here = Key(pod.key.namespace, missing[2]), Selection(pod.key.namespace)
    if await kube.find(SECRETS if missing[1] == "secret" else CONFIG_MAPS, key):
        return True
    if served := await find_kind(kube, "cert-manager.io/v1", "Certificate"):
        certificates = (await kube.list(served.resource, here)).items
        if any(each.get("spec", {}).get("secretName") == key.name for each in certificates):
            return True
    # A pod of another workload, such as a Job that makes certificates, may be about to make it.
    others = map(Pod.model_validate, (await kube.list(PODS, here)).items)
    return any(
        (other.controller or other.uid) != (pod.controller or pod.uid)
        for other in others
        if other.status.phase in ("Pending", "Running")
    )


async def _unschedulable(kube: Client, pod: Pod) -> str | None:
    scheduled = pod.condition("PodScheduled")
    if not scheduled or scheduled.reason != "Unschedulable":
        return None
    if "unbound immediate PersistentVolumeClaims" in scheduled.message:
        return None
    nodes = map(Node.model_validate, (await kube.list(NODES)).items)
    if any(taint.key.startswith(_PASSING_TAINTS) for node in nodes for taint in node.spec.taints):
        return None
    neighbours = map(
        Pod.model_validate, (await kube.list(PODS, Selection(pod.key.namespace))).items
    )
    if any(each.deleting for each in neighbours):  # It may be waiting for that pod's place.
        return None
    events = await _events(kube, pod.key.namespace, pod.uid)
    if any(each.get("reason") in ("TriggeredScaleUp", "Nominated") for each in events):
        return None
    return f"it is unschedulable: {scheduled.message}"


async def _refusal(kube: Client, manifest: Json) -> str | None:
    kind, key = manifest["kind"], Key.of(manifest)
    resource = Resource(manifest["apiVersion"], kind, f"{kind.lower()}s")
    if not (workload := await kube.find(resource, key)):
        return None
    status = workload.get("status", {})
    reports = status.get("conditions") or []
    # A StatefulSet or a DaemonSet reports it only in events, which outlast the problem.
    if kind in ("StatefulSet", "DaemonSet"):
        if status.get("replicas") or status.get("currentNumberScheduled"):
            return None
        reports = await _events(kube, key.namespace, workload["metadata"]["uid"])
    failures = [str(each["message"]) for each in reports if each.get("reason") == "FailedCreate"]
    for message in failures[-1:]:
        if _REFUSED.search(message):
            return message
        # The default account is made a moment after its namespace.
        if (missing := _NOT_FOUND.search(message)) and missing[2] != "default":
            account = await kube.find(SERVICE_ACCOUNTS, Key(key.namespace, missing[2]))
            return None if account else message
    return None


async def _events(kube: Client, namespace: str, uid: str) -> list[Json]:
    selection = Selection(namespace, fields=f"involvedObject.uid={uid}")
    return (await kube.list(EVENTS, selection)).items
