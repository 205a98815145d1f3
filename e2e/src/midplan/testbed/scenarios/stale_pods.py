"""A node is lost twice and comes back, and the janitor clears up only what is safe to.

The first time it reboots. The second time it stays away, and then sends heartbeats again while its
pods stay frozen, as when a kubelet's pod workers hang. The scenario writes those heartbeats itself,
and three pods' phases, because no kubelet can be told to misbehave in just this way.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from midplan.base.errors import MidplanError
from midplan.cluster.interface import SPARE, SpareNode
from midplan.controller.janitor import JanitorOptions, add_janitor
from midplan.controller.settings import RUNNER_IMAGE
from midplan.controller.terraform.run.pod_template import CONTAINER_SECURITY, POD_SECURITY
from midplan.kube import Json, Key, Node, Pod, Selection
from midplan.kube.models import timestamp
from midplan.kube.resources import EVENTS, NODES, PODS
from midplan.runtime import Informer, Manager
from midplan.testbed.scenarios import ScenarioResult
from midplan.testbed.stage import Sandbox, Stage, WaitTimeout, running, together

GRACE = 2.0
TIMEOUT = 20.0


async def play(stage: Stage) -> list[ScenarioResult]:
    async with stage.cluster.spare_node() as node, stage.namespace("stale-pods") as namespace:
        scene = _Scene(stage, namespace, node)
        web, batch = await together(scene.start("Deployment", "web"), scene.start("Job", "batch"))
        await scene.silence_node()
        # A kubelet reports this phase as its machine shuts down.
        await scene.set_phase(web, "Failed")
        await node.reboot()
        await scene.until(batch, "Failed")
        await stage.eventually("the Deployment's new pod", lambda: scene.ready_pod("web"))

        async with scene.janitor(dry_run=True):
            events = await scene.final_events(web, batch, each=1)
        title = "After a reboot, with the janitor only watching, stale pods linger"
        results = [await scene.result(title, events, web="Failed", batch="Failed")]

        async with scene.janitor(dry_run=False) as cached:
            events = await scene.final_events(web, batch, each=1)
            # A Job's finalizer holds its pod until the failure has been counted.
            with suppress(WaitTimeout):
                await scene.until(batch, "gone", TIMEOUT)
            title, evidence = "The janitor deletes them", events + scene.counts()
            results.append(await scene.result(title, evidence, web="gone", batch="gone"))
            return results + await _lose_stateful_pods(scene, cached)


async def _lose_stateful_pods(scene: "_Scene", cached: Informer[Pod]) -> list[ScenarioResult]:
    stage, node = scene.stage, scene.node
    claims = [await scene.make_volume("db")]
    cache, db = await together(
        scene.start("StatefulSet", "cache"),
        scene.start("StatefulSet", "db", volumeClaimTemplates=claims),
    )
    await scene.silence_node()
    await scene.set_phase(cache, "Unknown")
    await scene.set_phase(db, "Unknown")

    def seen() -> bool:
        """Once its cache shows neither pod as Running, the janitor has queued their keys."""
        phases = {pod.uid: pod.status.phase for pod in cached.values()}
        return "Running" not in (phases.get(cache.uid), phases.get(db.uid))

    await stage.eventually("the janitor to see the pods", seen, TIMEOUT)
    await scene.final_events(cache, db, each=0)
    if not await scene.node_is_lost():
        raise MidplanError(f"{node.name} came back too soon to show anything")
    title = "It leaves alone the pods of a node that is still away"
    evidence = [f"{node.name} is not Ready, and the janitor has no work or timer left"]
    away = await scene.result(title, evidence, cache="Unknown", db="Unknown")

    async with running(scene.send_heartbeats()):
        # Each pod gets one Event for the delete, and one for what follows when the delete hangs.
        events = await scene.final_events(cache, db, each=2)
        process = await stage.cluster.process_state(db)
        title = "That node is Ready again but hung: only the pod with no claim is force-deleted"
        evidence = [*events, f"db's process is {process}", *scene.counts()]
        return [away, await scene.result(title, evidence, cache="gone", db="Terminating")]


class _Scene(Sandbox):
    """The node, the pods on it and the janitor.

    Its methods read the API server directly, so they never see a stale cache.
    """

    _manager: Manager
    _source: str
    """The name under which the latest janitor reports its Events."""

    def __init__(self, stage: Stage, namespace: str, node: SpareNode) -> None:
        super().__init__(stage, namespace)
        self.node = node
        self._first_pods: dict[str, Pod] = {}

    async def start(self, kind: str, app: str, **spec: Any) -> Pod:
        """Applies a workload, and returns its pod once it is ready."""
        await self.cluster.apply([_workload(kind, self.key(app), self.node, spec)])
        pod = await self.stage.eventually(f"{app} to run", lambda: self.ready_pod(app), 120)
        self._first_pods[app] = pod
        return pod

    async def make_volume(self, app: str) -> Json:
        """Makes a volume for a StatefulSet's one pod, and returns the template of its claim."""
        name, size = self.namespace, {"storage": "1Mi"}
        storage = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
        spec = storage | {
            "capacity": size,
            "claimRef": self.key(f"data-{app}-0")._asdict(),
            "hostPath": {"path": f"/tmp/{name}"},
        }
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}}
        await self.cluster.apply([await self.stage.owned_by(name, volume | {"spec": spec})])
        wanted = storage | {"volumeName": name, "resources": {"requests": size}}
        return {"metadata": {"name": "data"}, "spec": wanted}

    async def ready_pod(self, app: str) -> Pod | None:
        listing = await self.kube.list(PODS, Selection(self.namespace, f"app={app}"))
        pods = map(Pod.model_validate, listing.items)
        return next((pod for pod in pods if pod.ready and pod.status.phase == "Running"), None)

    async def state(self, pod: Pod) -> str:
        raw = await self.kube.find(PODS, pod.key)
        if raw is None or (now := Pod.model_validate(raw)).uid != pod.uid:
            return "gone"
        return "Terminating" if now.deleting else now.status.phase

    async def until(self, pod: Pod, state: str, within: float = 60.0) -> None:
        async def reached() -> bool:
            return await self.state(pod) == state

        await self.stage.eventually(f"{pod.key.name} to be {state}", reached, within)

    async def set_phase(self, pod: Pod, phase: str) -> None:
        await self.kube.patch(PODS, pod.key, {"status": {"phase": phase}}, "status")

    async def result(self, title: str, evidence: list[str], **states: str) -> ScenarioResult:
        """Compares the first pod of each app with the state that is expected of it."""
        expected = [f"{app} {state}" for app, state in states.items()]
        observed = [f"{app} {await self.state(self._first_pods[app])}" for app in states]
        return ScenarioResult(title, ", ".join(expected), ", ".join(observed), tuple(evidence))

    async def node_is_lost(self) -> bool:
        return not Node.model_validate(await self.kube.get(NODES, Key("", self.node.name))).ready

    async def silence_node(self) -> None:
        await self.node.silence()
        await self.stage.eventually("the node controller to miss the node", self.node_is_lost, 120)

    async def send_heartbeats(self) -> None:
        while True:
            ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": timestamp(time.time())}
            status = {"status": {"conditions": [ready]}}
            await self.kube.patch(NODES, Key("", self.node.name), status, "status")
            await asyncio.sleep(1)

    @asynccontextmanager
    async def janitor(self, *, dry_run: bool) -> AsyncIterator[Informer[Pod]]:
        """Runs a janitor for the block, and yields its cache of pods."""
        self._source = "janitor-dry-run" if dry_run else "janitor"
        self._manager = manager = Manager(self.kube, self._source)
        pods = manager.informer(PODS, Pod.model_validate, self.here)
        nodes = manager.informer(NODES, Node.model_validate)
        add_janitor(manager, pods, nodes, JanitorOptions(GRACE * self.stage.scale, dry_run))
        async with running(manager.run(signals=False)):
            yield pods

    async def final_events(self, *pods: Pod, each: int) -> list[str]:
        """Returns the janitor's Events, once every pod has `each` of them and its queue is idle."""

        async def finished() -> bool:
            reported = all([len(await self._events(pod)) >= each for pod in pods])
            queue = self._manager.metrics.queues["janitor"].statistics()
            return reported and not (any(queue.depth.values()) or queue.waiting or queue.working)

        await self.stage.eventually("the janitor to finish", finished, TIMEOUT)
        return [event for pod in pods for event in await self._events(pod)]

    def counts(self) -> list[str]:
        return [
            f"{sample.name}{{action={sample.labels['action']}}} {sample.value:g}"
            for family in self._manager.metrics.registry.collect()
            for sample in family.samples
            if sample.name == "midplan_janitor_actions_total" and sample.value
        ]

    async def _events(self, pod: Pod) -> list[str]:
        about = f"involvedObject.uid={pod.uid},source={self._source}"
        events = (await self.kube.list(EVENTS, Selection(self.namespace, fields=about))).items
        events.sort(key=lambda event: event["firstTimestamp"])
        return [f"{pod.metadata.labels['app']}: {e['reason']}: {e['message']}" for e in events]


def _workload(kind: str, key: Key, node: SpareNode, spec: Json) -> Json:
    labels = {"app": key.name}
    container = {
        "name": "main",
        "image": RUNNER_IMAGE,
        "command": ["python3", "-c", "import signal; signal.pause()"],
        "securityContext": CONTAINER_SECURITY,
    }
    pod = {
        "containers": [container],
        "restartPolicy": "Never" if kind == "Job" else "Always",
        "terminationGracePeriodSeconds": 1,
        "nodeSelector": {SPARE: node.name},
        # The pod tolerates a lost node's taints too, so it is not evicted and only the janitor
        # deletes it.
        "tolerations": [{"operator": "Exists"}],
        "securityContext": POD_SECURITY,
    }
    if kind != "Job":
        spec["selector"] = {"matchLabels": labels}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": key._asdict(),
        "spec": spec | {"template": {"metadata": {"labels": labels}, "spec": pod}},
    }
