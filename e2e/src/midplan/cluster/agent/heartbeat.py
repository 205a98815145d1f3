"""Registers the Node, renews its Lease, and sets it Ready again if it was marked otherwise."""

import asyncio
import platform
import time
import uuid
from contextlib import suppress
from dataclasses import replace

import structlog

from midplan.cluster.agent.node import MAX_PODS, Settings
from midplan.cluster.binaries import KUBERNETES_VERSION
from midplan.cluster.interface import SPARE
from midplan.kube import AlreadyExists, ApiError, Client, Json, Key, Node
from midplan.kube.models import timestamp
from midplan.kube.resources import LEASES, NODES

PERIOD = 1.0
log = structlog.get_logger()


class Heartbeat:
    def __init__(self, kube: Client, settings: Settings, log_port: int) -> None:
        # A short deadline keeps the back-off short, so heartbeats resume soon after an outage.
        self._kube = replace(kube, timeout=6.0)
        self._settings, self._log_port = settings, log_port
        self._key = Key("", settings.name)
        self._boot_id = str(uuid.uuid4())
        self._registered = self._announced = False

    async def run(self) -> None:
        while True:
            try:
                await self._beat()
            except ApiError as error:
                log.warning("heartbeat.failed", error=str(error))
            await asyncio.sleep(PERIOD)

    async def _beat(self) -> None:
        # Like a kubelet, the agent registers only once, so a deleted Node stays deleted.
        if not self._registered:
            with suppress(AlreadyExists):
                await self._kube.create(NODES, self._node())
            self._registered = True
        node = Node.model_validate(await self._kube.get(NODES, self._key))
        await self._kube.apply(LEASES, self._lease(node), "midplan-agent")
        if not (node.ready and self._announced):
            await self._kube.patch(NODES, self._key, {"status": self._status()}, "status")
            self._announced = True

    def _node(self) -> Json:
        name = self._settings.name
        labels = {
            "kubernetes.io/hostname": name,
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": "amd64",
        }
        taints = []
        if self._settings.spare:
            labels[SPARE] = name
            taints.append({"key": SPARE, "value": name, "effect": "NoSchedule"})
        return {"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}}

    def _lease(self, node: Node) -> Json:
        name = self._settings.name
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid}
        return {
            "metadata": {"name": name, "namespace": "kube-node-lease", "ownerReferences": [owner]},
            "spec": {
                "holderIdentity": name,
                "leaseDurationSeconds": 40,
                "renewTime": timestamp(time.time(), micro=True),
            },
        }

    def _status(self) -> Json:
        now = timestamp(time.time())
        # Resource requests reserve nothing here, so the capacity is large enough to admit any pod.
        room = {"cpu": "256", "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": str(MAX_PODS)}
        conditions = [
            ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
            ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
            ("PIDPressure", "False", "KubeletHasSufficientPID"),
            ("Ready", "True", "KubeletReady"),
        ]
        return {
            "capacity": room,
            "allocatable": room,
            "conditions": [
                {"type": kind, "status": holds, "reason": reason}
                | {"lastHeartbeatTime": now, "lastTransitionTime": now}
                for kind, holds, reason in conditions
            ],
            "addresses": [{"type": "InternalIP", "address": self._settings.address}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._log_port}},
            "nodeInfo": {
                "bootID": self._boot_id,
                "kubeletVersion": f"v{KUBERNETES_VERSION}-midplan",
                "containerRuntimeVersion": "process://1",
                "kernelVersion": platform.release(),
                "operatingSystem": "linux",
                "architecture": "amd64",
            },
        }
