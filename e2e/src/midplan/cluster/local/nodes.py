"""Starts, freezes and kills the local cluster's nodes. Each node is one agent process."""

import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from midplan.cluster.agent.node import Settings
from midplan.cluster.interface import SpareNode
from midplan.cluster.local.directory import Layout
from midplan.cluster.local.processes import descendants, process_tree, signal_all
from midplan.cluster.local.supervisor import Supervisor
from midplan.cluster.waiting import poll
from midplan.kube import Client, Conflict, Key, Node, Selection
from midplan.kube.resources import NODES, PODS

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_UNHEALTHY_TAINTS = ("/not-ready", "/unreachable")


def pod_path(layout: Layout) -> str:
    return f"{layout.root / 'bin'}:{Path(sys.executable).parent}:{_SYSTEM_PATH}"


class LocalNode(SpareNode):
    _agent: psutil.Process

    def __init__(self, settings: Settings, supervisor: Supervisor, kube: Client, log: Path) -> None:
        self.name = settings.name
        self._settings, self._supervisor, self._kube, self._log = settings, supervisor, kube, log
        self._key = Key("", self.name)
        self._last_boot = ""

    async def boot(self) -> None:
        argv = [sys.executable, "-P", "-m", "midplan.cluster.agent"]
        self._agent = await self._supervisor.start(
            self.name, [*argv, self._settings.model_dump_json()], os.environ
        )

    async def await_ready(self) -> None:
        async def schedulable() -> bool:
            raw = await self._kube.get(NODES, self._key)
            node, boot = Node.model_validate(raw), raw["status"]["nodeInfo"]["bootID"]
            tainted = any(taint.key.endswith(_UNHEALTHY_TAINTS) for taint in node.spec.taints)
            if not node.ready or tainted or boot == self._last_boot:
                return False
            self._last_boot = boot
            return True

        await poll(schedulable, f"{self.name} was not Ready", self._log)

    async def silence(self) -> None:
        await signal_all(lambda: [self._agent], signal.SIGSTOP)
        await signal_all(self._pod_processes, signal.SIGSTOP)

    async def restore(self) -> None:
        await signal_all(lambda: process_tree(self._agent)[::-1], signal.SIGCONT)

    @asynccontextmanager
    async def frozen_kubelet(self) -> AsyncIterator[None]:
        try:
            await signal_all(lambda: [self._agent], signal.SIGSTOP)
            yield
        finally:
            await signal_all(lambda: [self._agent], signal.SIGCONT)

    async def reboot(self) -> None:
        await self.power_off()
        await self.boot()
        await self.await_ready()

    async def destroy(self) -> None:
        await self.power_off()
        await self._kube.delete(NODES, self._key)

    async def remove(self) -> None:
        """Destroys the node and deletes its Pods. The garbage collector would take a minute."""
        await self.destroy()
        here = Selection(fields=f"spec.nodeName={self.name}", metadata_only=True)
        for pod in (await self._kube.list(PODS, here)).items:
            with suppress(Conflict):
                await self._kube.delete(PODS, Key.of(pod), uid=pod["metadata"]["uid"], grace=0)

    async def power_off(self) -> None:
        # The processes are frozen first, so that none of them can react to another's death.
        await self.silence()
        await self._supervisor.kill(self._agent)

    def _pod_processes(self) -> list[psutil.Process]:
        """Leaves out the shims, since a frozen shim could not clean up after its container dies."""
        with suppress(psutil.NoSuchProcess):
            shims = self._agent.children()
            return [process for process in descendants(self._agent) if process not in shims]
        return []
