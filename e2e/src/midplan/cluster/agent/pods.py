"""Gives each of the node's pods a worker, and writes the workers' statuses to the API server."""

import asyncio
from contextlib import suppress
from functools import partial

from midplan.cluster.agent.container import Container
from midplan.cluster.agent.node import Node
from midplan.cluster.agent.spec import BoundPod
from midplan.cluster.agent.status import TERMINAL
from midplan.cluster.agent.worker import PodWorker
from midplan.kube import Conflict, Json, Key, NotFound, Selection
from midplan.kube.resources import PODS
from midplan.kube.transport import Request
from midplan.runtime import Change, Manager

_STRATEGIC = "application/strategic-merge-patch+json"


class Pods:
    def __init__(self, manager: Manager, node: Node) -> None:
        self._node = node
        self._workers: dict[Key, PodWorker] = {}
        self._new: asyncio.Queue[PodWorker] = asyncio.Queue()
        here = Selection(fields=f"spec.nodeName={node.settings.name}")
        self._informer = manager.informer(PODS, BoundPod.model_validate, here)
        self._informer.on_change(self._changed)
        self._controller = manager.controller("status", self._report, workers=8, max_backoff=2.0)
        self._controller.watch(self._informer)
        manager.job("pods", self._run_workers)

    def container(self, namespace: str, pod: str, name: str) -> Container | None:
        worker = self._workers.get(Key(namespace, pod))
        return next((c for c in worker.containers if c.spec.name == name), None) if worker else None

    def _changed(self, change: Change[BoundPod]) -> None:
        key, pod = change.key, change.new
        if pod is None:
            self._workers.pop(key).remove()
        elif key in self._workers:
            self._workers[key].update(pod)
        else:
            if pod.status.get("phase") not in TERMINAL:
                self._node.addresses.reserve([pod.status.get("podIP", "")])
            wake = partial(self._controller.queue.add, key, "its status changed")
            self._workers[key] = PodWorker(pod, self._node, wake)
            self._new.put_nowait(self._workers[key])

    async def _run_workers(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task((await self._new.get()).run())

    async def _report(self, key: Key) -> None:
        pod, worker = self._informer.get(key), self._workers.get(key)
        if pod is None or worker is None:
            return
        with suppress(NotFound):
            if not worker.unsent and _overwritten(pod, worker):
                worker.unsent.append(worker.latest)
            while worker.unsent and self._workers.get(key) is worker:
                await self._write_next(key, pod.metadata.uid, worker)
            if worker.finished and pod.metadata.deletion_timestamp:
                with suppress(Conflict):
                    await self._node.kube.delete(PODS, key, uid=pod.metadata.uid, grace=0)

    async def _write_next(self, key: Key, uid: str, worker: PodWorker) -> None:
        status = worker.unsent[0]
        # A strategic merge patch keeps the conditions that others own. The UID makes the write
        # fail if the pod has been replaced by another with the same name.
        patch = {"metadata": {"uid": uid}, "status": status}
        written = await self._node.kube.request(
            Request("PATCH", PODS.path(*key, "status"), {}, patch, _STRATEGIC)
        )
        worker.written_version = int(written["metadata"]["resourceVersion"])
        if worker.unsent[0] is status:
            worker.unsent.popleft()


def _overwritten(pod: BoundPod, worker: PodWorker) -> bool:
    """Whether the stored status differs from the agent's latest, which must then be sent again.

    The node controller marks pods unready when it loses their node, and only the agent can undo
    that. A write of the agent's that timed out can also commit after a later one.
    """

    def summary(status: Json) -> object:
        ready = [c["status"] for c in status.get("conditions", ()) if c["type"] == "Ready"]
        states = [list(c["state"]) for c in status.get("containerStatuses", ())]
        return status.get("phase"), ready, states

    is_newer = int(pod.metadata.resource_version) > worker.written_version
    if pod.status.get("phase") in TERMINAL:
        return False
    return bool(worker.latest) and is_newer and summary(pod.status) != summary(worker.latest)
