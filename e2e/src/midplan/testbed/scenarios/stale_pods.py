"""Two nodes are lost and come back, and the janitor clears up only what is safe to.

One node reboots. The other stays away, and then sends heartbeats again while its pods stay frozen,
as when a kubelet's pod workers hang. The scenario writes those heartbeats itself, and three pods'
phases, because no kubelet can be told to misbehave in just this way.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from midplan.base.errors import MidplanError
from midplan.cluster.interface import SPARE, SpareNode
from midplan.controller.janitor import JanitorOptions, add_janitor
from midplan.kube import Json, Key, Node, Object, Pod, Selection
from midplan.kube.models import timestamp
from midplan.kube.resources import EVENTS, NAMESPACES, NODES, PODS
from midplan.runtime import Manager
from midplan.testbed.scenarios.act import Act
from midplan.testbed.stage import GaveUp, Stage, running

GRACE = 2.0
PATIENCE = 20.0


async def play(stage: Stage) -> list[Act]:
    async with (
        stage.namespace("stale-pods") as namespace,
        stage.cluster.spare_node() as rebooted,
        stage.cluster.spare_node() as hung,
    ):
        site = _Site(stage, namespace)
        web, batch, cache, db = await _deploy(site, rebooted, hung)
        await _lose(site, rebooted, hung)
        await site.set_phase(web, "Failed")  # what a kubelet reports as its machine shuts down
        await site.set_phase(cache, "Unknown")
        await site.set_phase(db, "Unknown")
        await rebooted.reboot()
        await stage.eventually("the Job's pod to fail", lambda: site.is_now(batch, "Failed"))
        await stage.eventually("the Deployment's new pod", lambda: site.ready_pod("web"))

        acts = [await _without_a_janitor(site, web, batch)]
        async with _janitor(site, dry_run=False) as janitor:
            acts.append(await _stale_pods_go(janitor, web, batch))
            acts.append(await _lost_node_is_left(janitor, hung, cache, db))
            async with running(_send_heartbeats(stage, hung)):
                acts.append(await _claim_is_respected(janitor, cache, db))
        return acts


@dataclass(frozen=True)
class _Site:
    """The namespace, as the API server has it now."""

    stage: Stage
    namespace: str

    async def ready_pod(self, app: str) -> Pod | None:
        listing = await self.stage.cluster.kube.list(PODS, Selection(self.namespace, f"app={app}"))
        pods = map(Pod.model_validate, listing.items)
        return next((pod for pod in pods if pod.ready and pod.status.phase == "Running"), None)

    async def state(self, pod: Pod) -> str:
        raw = await self.stage.cluster.kube.find(PODS, pod.key)
        if raw is None or (now := Pod.model_validate(raw)).uid != pod.uid:
            return "gone"
        return "Terminating" if now.deleting else now.status.phase

    async def states(self, *pods: Pod) -> str:
        return ", ".join([f"{_app(pod)} {await self.state(pod)}" for pod in pods])

    async def is_now(self, pod: Pod, state: str) -> bool:
        return await self.state(pod) == state

    async def set_phase(self, pod: Pod, phase: str) -> None:
        await self.stage.cluster.kube.patch(PODS, pod.key, {"status": {"phase": phase}}, "status")

    async def node_is(self, node: SpareNode, *, ready: bool) -> bool:
        raw = await self.stage.cluster.kube.get(NODES, Key("", node.name))
        return Node.model_validate(raw).ready == ready

    async def events(self, pod: Pod, source: str) -> list[str]:
        about = Selection(self.namespace, fields=f"involvedObject.uid={pod.uid},source={source}")
        events = (await self.stage.cluster.kube.list(EVENTS, about)).items
        events.sort(key=lambda event: event["firstTimestamp"])
        return [f"{_app(pod)}: {event['reason']}: {event['message']}" for event in events]


@dataclass(frozen=True)
class _Janitor:
    site: _Site
    name: str
    manager: Manager

    async def verdicts(self, *pods: Pod, each: int) -> list[str]:
        """Its events, once every pod has `each` of them and no work or timer is left."""

        async def events() -> list[list[str]]:
            return [await self.site.events(pod, self.name) for pod in pods]

        async def finished() -> bool:
            told = all(len(about_one) >= each for about_one in await events())
            queue = self.manager.metrics.queues["janitor"].statistics()
            return told and not (any(queue.depth.values()) or queue.waiting or queue.working)

        await self.site.stage.eventually("the janitor to finish", finished, PATIENCE)
        return [event for about_one in await events() for event in about_one]

    def counts(self) -> list[str]:
        return [
            f"{sample.name}{{action={sample.labels['action']}}} {sample.value:g}"
            for family in self.manager.metrics.registry.collect()
            for sample in family.samples
            if sample.name == "midplan_janitor_actions_total" and sample.value
        ]


async def _without_a_janitor(site: _Site, web: Pod, batch: Pod) -> Act:
    async with _janitor(site, dry_run=True) as janitor:
        events = await janitor.verdicts(web, batch, each=1)
    return Act(
        "After a reboot, with the janitor only watching, stale pods linger",
        expected="web Failed, batch Failed",
        observed=await site.states(web, batch),
        evidence=tuple(events),
    )


async def _stale_pods_go(janitor: _Janitor, web: Pod, batch: Pod) -> Act:
    site = janitor.site
    events = await janitor.verdicts(web, batch, each=1)
    with suppress(GaveUp):  # a Job's finalizer holds its pod until the failure has been counted
        await site.stage.eventually("batch to go", lambda: site.is_now(batch, "gone"), PATIENCE)
    return Act(
        "The janitor deletes them",
        expected="web gone, batch gone",
        observed=await site.states(web, batch),
        evidence=(*events, *janitor.counts()),
    )


async def _lost_node_is_left(janitor: _Janitor, node: SpareNode, cache: Pod, db: Pod) -> Act:
    if not await janitor.site.node_is(node, ready=False):
        raise MidplanError(f"{node.name} came back too soon to show anything")
    return Act(
        "It leaves alone the pods of a node that is still away",
        expected="cache Unknown, db Unknown",
        observed=await janitor.site.states(cache, db),
        evidence=(f"{node.name} is not Ready, and the janitor has no work or timer left",),
    )


async def _claim_is_respected(janitor: _Janitor, cache: Pod, db: Pod) -> Act:
    events = await janitor.verdicts(cache, db, each=2)  # a delete, and what follows if it hangs
    process = await janitor.site.stage.cluster.process_state(db)
    return Act(
        "That node is Ready again but hung: only the pod with no claim is force-deleted",
        expected="cache gone, db Terminating",
        observed=await janitor.site.states(cache, db),
        evidence=(*events, f"db's process is {process}", *janitor.counts()),
    )


@asynccontextmanager
async def _janitor(site: _Site, *, dry_run: bool) -> AsyncIterator[_Janitor]:
    name = "janitor-dry-run" if dry_run else "janitor"
    manager = Manager(site.stage.cluster.kube, name)
    pods = manager.informer(PODS, Pod.model_validate, Selection(site.namespace))
    nodes = manager.informer(NODES, Node.model_validate)
    add_janitor(manager, pods, nodes, JanitorOptions(GRACE * site.stage.scale, dry_run))
    async with running(manager.run(signals=False)):
        yield _Janitor(site, name, manager)


async def _lose(site: _Site, *nodes: SpareNode) -> None:
    async def all_lost() -> bool:
        return all([await site.node_is(node, ready=False) for node in nodes])

    for node in nodes:
        await node.silence()
    await site.stage.eventually("the node controller to miss both nodes", all_lost, within=120)


async def _send_heartbeats(stage: Stage, node: SpareNode) -> None:
    while True:
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": timestamp(time.time())}
        status = {"status": {"conditions": [ready]}}
        await stage.cluster.kube.patch(NODES, Key("", node.name), status, "status")
        await asyncio.sleep(1)


async def _deploy(site: _Site, rebooted: SpareNode, hung: SpareNode) -> list[Pod]:
    cluster, namespace = site.stage.cluster, site.namespace
    owner = Object.model_validate(await cluster.kube.get(NAMESPACES, Key("", namespace)))
    storage = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    size = {"storage": "1Mi"}
    volume = {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": namespace, "ownerReferences": [owner.as_owner(NAMESPACES)]},
        "spec": storage
        | {"capacity": size, "claimRef": {"namespace": namespace, "name": "data-db-0"}}
        | {"hostPath": {"path": f"/tmp/{namespace}"}},
    }
    claim = {
        "metadata": {"name": "data"},
        "spec": storage | {"volumeName": namespace, "resources": {"requests": size}},
    }
    workloads = [
        _workload(namespace, "Deployment", "web", rebooted),
        _workload(namespace, "Job", "batch", rebooted),
        _workload(namespace, "StatefulSet", "cache", hung),
        _workload(namespace, "StatefulSet", "db", hung, volumeClaimTemplates=[claim]),
    ]
    await cluster.apply([volume, *workloads])
    return [
        await site.stage.eventually(f"{app} to run", partial(site.ready_pod, app), within=120)
        for app in (workload["metadata"]["name"] for workload in workloads)
    ]


def _workload(namespace: str, kind: str, app: str, node: SpareNode, **spec: Any) -> Json:
    container = {
        "name": "main",
        "image": "python:3.13-slim",
        "command": ["python", "-c", "import signal; signal.pause()"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [container],
        "restartPolicy": "Never" if kind == "Job" else "Always",
        "terminationGracePeriodSeconds": 1,
        "nodeSelector": {SPARE: node.name},
        # A lost node's taints too: with no eviction, only the janitor deletes these pods.
        "tolerations": [{"operator": "Exists"}],
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65532}
        | {"seccompProfile": {"type": "RuntimeDefault"}},
    }
    if kind != "Job":
        spec["selector"] = {"matchLabels": {"app": app}}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"namespace": namespace, "name": app},
        "spec": spec | {"template": {"metadata": {"labels": {"app": app}}, "spec": pod}},
    }


def _app(pod: Pod) -> str:
    return pod.metadata.labels["app"]
