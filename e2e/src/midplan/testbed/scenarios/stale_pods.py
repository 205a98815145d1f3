"""A node is lost twice and comes back, and the janitor clears up only what is safe to.

The first time it reboots. The second time it stays away, and then sends heartbeats again while its
pods stay frozen, as when a kubelet's pod workers hang. The scenario writes those heartbeats itself,
and three pods' phases, because no kubelet can be told to misbehave in just this way.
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
from midplan.controller.settings import RUNNER_IMAGE
from midplan.kube import Json, Key, Node, Pod, Selection
from midplan.kube.models import timestamp
from midplan.kube.resources import EVENTS, NODES, PODS
from midplan.runtime import Informer, Manager
from midplan.testbed.scenarios import ScenarioResult
from midplan.testbed.stage import Sandbox, Stage, WaitTimeout, running

GRACE = 2.0
TIMEOUT = 20.0
_STORAGE = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
_SIZE = {"storage": "1Mi"}


async def play(stage: Stage) -> list[ScenarioResult]:
    async with stage.cluster.spare_node() as node, stage.namespace("stale-pods") as namespace:
        sandbox = _JanitorSandbox(stage, namespace)
        web, batch = await _run(sandbox, *_restartable_workloads(namespace, node))
        await _silence_node(sandbox, node)
        # A kubelet reports this phase as its machine shuts down.
        await sandbox.set_phase(web, "Failed")
        await node.reboot()
        await stage.eventually("the Job's pod to fail", lambda: sandbox.is_now(batch, "Failed"))
        await stage.eventually("the Deployment's new pod", lambda: sandbox.ready_pod("web"))

        results = [await _without_a_janitor(sandbox, web, batch)]
        async with _janitor(sandbox, dry_run=False) as janitor:
            results.append(await _stale_pods_go(janitor, web, batch))
            await stage.cluster.apply([await stage.owned_by(namespace, _volume(namespace))])
            cache, db = await _run(sandbox, *_stateful_workloads(namespace, node))
            await _silence_node(sandbox, node)
            await sandbox.set_phase(cache, "Unknown")
            await sandbox.set_phase(db, "Unknown")
            results.append(await _lost_node_is_left(janitor, node, cache, db))
            async with running(_send_heartbeats(stage, node)):
                results.append(await _claim_is_respected(janitor, cache, db))
        return results


class _JanitorSandbox(Sandbox):
    """A sandbox whose methods read the API server directly, so they never see a stale cache."""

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
    sandbox: _JanitorSandbox
    name: str
    manager: Manager
    pods: Informer[Pod]

    async def has_seen_the_change_to(self, *pods: Pod) -> bool:
        """Returns whether the janitor's cache shows none of these pods as Running.

        By then the janitor has queued their keys.
        """
        cached = {pod.uid: pod.status.phase for pod in self.pods.values()}
        return all(cached.get(pod.uid) != "Running" for pod in pods)

    async def final_events(self, *pods: Pod, each: int) -> list[str]:
        """Returns the janitor's Events, once every pod has `each` of them and its queue is idle."""

        async def events() -> list[list[str]]:
            return [await self.sandbox.events(pod, self.name) for pod in pods]

        async def finished() -> bool:
            reported = all(len(about_one) >= each for about_one in await events())
            queue = self.manager.metrics.queues["janitor"].statistics()
            return reported and not (any(queue.depth.values()) or queue.waiting or queue.working)

        await self.sandbox.stage.eventually("the janitor to finish", finished, TIMEOUT)
        return [event for about_one in await events() for event in about_one]

    def counts(self) -> list[str]:
        return [
            f"{sample.name}{{action={sample.labels['action']}}} {sample.value:g}"
            for family in self.manager.metrics.registry.collect()
            for sample in family.samples
            if sample.name == "midplan_janitor_actions_total" and sample.value
        ]


async def _without_a_janitor(sandbox: _JanitorSandbox, web: Pod, batch: Pod) -> ScenarioResult:
    async with _janitor(sandbox, dry_run=True) as janitor:
        events = await janitor.final_events(web, batch, each=1)
    return ScenarioResult(
        "After a reboot, with the janitor only watching, stale pods linger",
        expected="web Failed, batch Failed",
        observed=await sandbox.states(web, batch),
        evidence=tuple(events),
    )


async def _stale_pods_go(janitor: _Janitor, web: Pod, batch: Pod) -> ScenarioResult:
    sandbox = janitor.sandbox
    events = await janitor.final_events(web, batch, each=1)
    with suppress(
        WaitTimeout
    ):  # A Job's finalizer holds its pod until the failure has been counted.
        await sandbox.stage.eventually(
            "batch to go", lambda: sandbox.is_now(batch, "gone"), TIMEOUT
        )
    return ScenarioResult(
        "The janitor deletes them",
        expected="web gone, batch gone",
        observed=await sandbox.states(web, batch),
        evidence=(*events, *janitor.counts()),
    )


async def _lost_node_is_left(
    janitor: _Janitor, node: SpareNode, cache: Pod, db: Pod
) -> ScenarioResult:
    seen = partial(janitor.has_seen_the_change_to, cache, db)
    await janitor.sandbox.stage.eventually("the janitor to see the pods", seen, TIMEOUT)
    await janitor.final_events(cache, db, each=0)
    if not await janitor.sandbox.node_is(node, ready=False):
        raise MidplanError(f"{node.name} came back too soon to show anything")
    return ScenarioResult(
        "It leaves alone the pods of a node that is still away",
        expected="cache Unknown, db Unknown",
        observed=await janitor.sandbox.states(cache, db),
        evidence=(f"{node.name} is not Ready, and the janitor has no work or timer left",),
    )


async def _claim_is_respected(janitor: _Janitor, cache: Pod, db: Pod) -> ScenarioResult:
    # Each pod gets one Event for the delete, and one for what follows when the delete hangs.
    events = await janitor.final_events(cache, db, each=2)
    process = await janitor.sandbox.stage.cluster.process_state(db)
    return ScenarioResult(
        "That node is Ready again but hung: only the pod with no claim is force-deleted",
        expected="cache gone, db Terminating",
        observed=await janitor.sandbox.states(cache, db),
        evidence=(*events, f"db's process is {process}", *janitor.counts()),
    )


@asynccontextmanager
async def _janitor(sandbox: _JanitorSandbox, *, dry_run: bool) -> AsyncIterator[_Janitor]:
    name = "janitor-dry-run" if dry_run else "janitor"
    manager = Manager(sandbox.stage.cluster.kube, name)
    pods = manager.informer(PODS, Pod.model_validate, Selection(sandbox.namespace))
    nodes = manager.informer(NODES, Node.model_validate)
    add_janitor(manager, pods, nodes, JanitorOptions(GRACE * sandbox.stage.scale, dry_run))
    async with running(manager.run(signals=False)):
        yield _Janitor(sandbox, name, manager, pods)


async def _silence_node(sandbox: _JanitorSandbox, node: SpareNode) -> None:
    await node.silence()
    lost = partial(sandbox.node_is, node, ready=False)
    await sandbox.stage.eventually("the node controller to miss the node", lost, within=120)


async def _send_heartbeats(stage: Stage, node: SpareNode) -> None:
    while True:
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": timestamp(time.time())}
        status = {"status": {"conditions": [ready]}}
        await stage.cluster.kube.patch(NODES, Key("", node.name), status, "status")
        await asyncio.sleep(1)


async def _run(sandbox: _JanitorSandbox, *workloads: Json) -> list[Pod]:
    """Applies the workloads, and returns the pod of each once it is ready."""
    await sandbox.stage.cluster.apply(workloads)
    return [
        await sandbox.stage.eventually(f"{app} to run", partial(sandbox.ready_pod, app), within=120)
        for app in (workload["metadata"]["name"] for workload in workloads)
    ]


def _restartable_workloads(namespace: str, node: SpareNode) -> list[Json]:
    return [
        _workload(namespace, "Deployment", "web", node),
        _workload(namespace, "Job", "batch", node),
    ]


def _stateful_workloads(namespace: str, node: SpareNode) -> list[Json]:
    wanted = _STORAGE | {"volumeName": namespace, "resources": {"requests": _SIZE}}
    claim = {"metadata": {"name": "data"}, "spec": wanted}
    return [
        _workload(namespace, "StatefulSet", "cache", node),
        _workload(namespace, "StatefulSet", "db", node, volumeClaimTemplates=[claim]),
    ]


def _volume(namespace: str) -> Json:
    spec = _STORAGE | {
        "capacity": _SIZE,
        "claimRef": {"namespace": namespace, "name": "data-db-0"},
        "hostPath": {"path": f"/tmp/{namespace}"},
    }
    metadata = {"name": namespace}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}


def _workload(namespace: str, kind: str, app: str, node: SpareNode, **spec: Any) -> Json:
    container = {
        "name": "main",
        "image": RUNNER_IMAGE,
        "command": ["python3", "-c", "import signal; signal.pause()"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [container],
        "restartPolicy": "Never" if kind == "Job" else "Always",
        "terminationGracePeriodSeconds": 1,
        "nodeSelector": {SPARE: node.name},
        # The pod tolerates a lost node's taints too, so it is not evicted and only the janitor
        # deletes it.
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
