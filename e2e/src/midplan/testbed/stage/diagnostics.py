"""Collects pods' logs and events while tests run, so that a failing test can save them.

Logs are followed as they are written, because a runner pod's log is deleted with the pod.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from midplan.base.errors import MidplanError
from midplan.cluster.interface import Cluster
from midplan.kube import Pod, Selection
from midplan.kube.resources import EVENTS, PODS
from midplan.runtime import Change, Informer
from midplan.testbed.stage.pods import follow_log

_KEPT_BYTES = 2**20


@dataclass
class _Record:
    logs: dict[str, bytearray] = field(default_factory=dict)
    events: str | None = None
    """None while the namespace is in use."""


class Diagnostics:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._kube = cluster, cluster.kube
        self._records: dict[str, _Record] = {}
        self._since = time.time()

    def begin_test(self) -> None:
        """Forgets the namespaces that earlier tests have finished with."""
        self._records = {name: r for name, r in self._records.items() if r.events is None}
        self._since = time.time()

    @asynccontextmanager
    async def recording(self, namespace: str) -> AsyncIterator[None]:
        record = self._records[namespace] = _Record()
        pods = Informer(self._kube, PODS, Pod.model_validate, Selection(namespace))
        tasks = [asyncio.create_task(pods.run())]

        def follow_new_containers(change: Change[Pod]) -> None:
            if not (pod := change.new):
                return
            for status in (*pod.status.init_container_statuses, *pod.status.container_statuses):
                name = f"{pod.key.name}.{status.name}.{status.restart_count}"
                if name not in record.logs and not status.state.waiting:
                    log = record.logs[name] = bytearray()
                    tasks.append(asyncio.create_task(self._follow(pod, status.name, log)))

        pods.on_change(follow_new_containers)
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            record.events = await self._events(namespace)

    async def save(self, folder: Path) -> None:
        """Writes a folder for each namespace that the test used, and each kubelet's log."""
        folder.mkdir(parents=True, exist_ok=True)
        for namespace, record in list(self._records.items()):
            (home := folder / namespace).mkdir(exist_ok=True)
            events = await self._events(namespace) if record.events is None else record.events
            (home / "events.txt").write_text(events, encoding="utf-8")
            for name, log in record.logs.items():
                (home / f"{name}.log").write_bytes(log)
        for node, text in (await self._cluster.kubelet_logs(self._since)).items():
            (folder / f"kubelet-{node}.log").write_text(text, encoding="utf-8")

    async def _follow(self, pod: Pod, container: str, log: bytearray) -> None:
        with suppress(MidplanError):  # The pod's node may be lost, or the pod may be gone already.
            async with aclosing(follow_log(self._kube, pod, container)) as chunks:
                async for chunk in chunks:
                    log += chunk
                    del log[:-_KEPT_BYTES]

    async def _events(self, namespace: str) -> str:
        try:
            events = (await self._kube.list(EVENTS, Selection(namespace))).items
        except MidplanError as error:
            return f"The events could not be read: {error}\n"
        lines = (
            f"{event.get('lastTimestamp') or event.get('eventTime')} {event.get('type')} "
            f"{event['involvedObject'].get('name')} {event.get('reason')}: {event.get('message')}\n"
            for event in events
        )
        return "".join(sorted(lines))
