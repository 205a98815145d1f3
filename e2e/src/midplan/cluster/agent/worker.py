"""A pod worker runs one pod's containers and computes its status, from binding to deletion.

The worker never writes to the API itself, so an API server that hangs cannot delay a kill.
"""

import asyncio
import shutil
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from midplan.cluster.agent import status
from midplan.cluster.agent.container import Container
from midplan.cluster.agent.node import Node
from midplan.cluster.agent.sandbox import Sandbox, SetupError, retry_delays
from midplan.cluster.agent.spec import BoundPod, ContainerSpec, unhonoured
from midplan.cluster.agent.status import ContainerState
from midplan.cluster.agent.volumes import Volumes
from midplan.kube import Json, Meta, Object
from midplan.kube.resources import PODS

_MINIMUM_GRACE = 2.0  # A kubelet gives even a force-deleted pod this many seconds.
_VOLUME_REFRESH = 60.0
_WARN_AT_DELAY = 1.0


class PodWorker:
    def __init__(self, pod: BoundPod, node: Node, on_status: Callable[[], None]) -> None:
        self.unsent: deque[Json] = deque(maxlen=8)
        """These statuses are written in order. If the API server lags, the oldest are dropped."""
        self.latest: Json = {}
        self.written_version = 0
        self.finished = pod.status.get("phase") in status.TERMINAL
        self._sandbox, self._node, self._on_status = Sandbox(pod, node), node, on_status
        self._volumes = Volumes(self._sandbox)
        self._start_time = pod.status.get("startTime") or status.timestamp()
        self._init = self._make(pod.spec.init_containers, "initContainerStatuses")
        self._main = self._make(pod.spec.containers, "containerStatuses")
        self.containers = [*self._init, *self._main]
        self._emitted: set[tuple[str, str]] = set()
        self._kill_at: float | None = None
        self._scope: asyncio.Timeout | None = None
        self._stopping, self._removed = asyncio.Event(), asyncio.Event()
        self.update(pod)

    def update(self, pod: BoundPod) -> None:
        self._sandbox.pod = pod
        if pod.metadata.deletion_timestamp:
            self._stop(pod.metadata.deletion_grace_period_seconds or 0)
        # A terminal phase is final, even if another controller wrote it.
        if pod.status.get("phase") in status.TERMINAL:
            self._stop(0)

    def remove(self) -> None:
        """Stops the pod and removes its folder, because the Pod is gone from the API."""
        self._stop(0)
        self._removed.set()

    async def run(self) -> None:
        if not self.finished:
            async with asyncio.TaskGroup() as tasks:
                containers = tasks.create_task(self._run_containers())
                containers.add_done_callback(lambda _: self._stopping.set())
                await self._stopping.wait()
                containers.cancel()
            await self._terminate()
            self.finished = True
            self._publish()
            self._node.addresses.release(self._sandbox.ip)
        await self._removed.wait()
        await asyncio.to_thread(shutil.rmtree, self._sandbox.root, ignore_errors=True)

    def _make(self, specs: Sequence[ContainerSpec], field: str) -> list[Container]:
        pod = self._sandbox.pod
        reported = {each["name"]: each for each in pod.status.get(field, ())}
        reason = "PodInitializing" if pod.spec.init_containers else "ContainerCreating"
        return [
            Container(
                spec,
                ContainerState.after_reboot(reported[spec.name])
                if spec.name in reported
                else ContainerState(spec.name, spec.image, status.waiting(reason)),
                self._sandbox,
                is_init=field == "initContainerStatuses",
                publish=self._publish,
                warn=self._emit_event,
            )
            for spec in specs
        ]

    def _stop(self, grace: float) -> None:
        deadline = asyncio.get_running_loop().time() + max(grace, _MINIMUM_GRACE)
        if self._kill_at is None or deadline < self._kill_at:
            self._kill_at = deadline
            if self._scope and not self._scope.expired():
                self._scope.reschedule(deadline)
        self._stopping.set()

    async def _run_containers(self) -> None:
        if self._stopping.is_set():
            return
        self._publish()
        await self._set_up()
        async with asyncio.TaskGroup() as tasks:
            refreshing = tasks.create_task(self._refresh_volumes())
            for container in self._init:
                await container.run()
                if container.state.exit_code:
                    break
            else:
                async with asyncio.TaskGroup() as running:
                    for container in self._main:
                        running.create_task(container.run())
            refreshing.cancel()

    async def _set_up(self) -> None:
        sandbox = self._sandbox
        sandbox.home.mkdir(parents=True, exist_ok=True)
        sandbox.logs.mkdir(parents=True, exist_ok=True)
        for delay in retry_delays():
            try:
                await self._volumes.fill()
            except (SetupError, OSError) as error:
                if delay >= _WARN_AT_DELAY:
                    self._emit_event("FailedMount", str(error))
            else:
                sandbox.ip = sandbox.ip or self._node.addresses.take()
                if sandbox.ip:
                    return
                self._emit_event("FailedCreatePodSandBox", "the node has no free pod address")
            await asyncio.sleep(delay)

    async def _refresh_volumes(self) -> None:
        if fields := unhonoured(self._sandbox.pod.spec):
            message = f"These have no effect on the local cluster: {', '.join(fields)}"
            self._emit_event("NotHonoured", message, warning=False)
        while True:
            await asyncio.sleep(_VOLUME_REFRESH)
            try:
                await self._volumes.fill(again=True)
            except (SetupError, OSError) as error:
                self._emit_event("FailedMount", str(error))

    async def _terminate(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._kill_at) as self._scope:
                await self._end_all(signal.SIGTERM)
        self._scope = None
        await self._end_all(signal.SIGKILL)
        if self._kill_at is None:
            return
        for state in (c.state for c in self.containers if "waiting" in c.state.state):
            if state.last_state:
                state.state, state.last_state = state.last_state, {}
            else:
                why = "The container could not be located when the pod was terminated"
                state.terminate(137, "ContainerStatusUnknown", why)

    async def _end_all(self, sig: signal.Signals) -> None:
        async with asyncio.TaskGroup() as tasks:
            for container in self.containers:
                container.send(sig)
                tasks.create_task(container.ended())

    def _publish(self) -> None:
        main, init = [c.state for c in self._main], [c.state for c in self._init]
        ip, host = self._sandbox.ip, self._node.settings.address
        phase = self._sandbox.pod.status.get("phase", "")
        if phase not in status.TERMINAL:
            phase = status.phase(main, init, finished=self.finished)
        before = self.latest or self._sandbox.pod.status
        now: Json = {
            "phase": phase,
            "conditions": status.conditions(
                main,
                init,
                current_phase=phase,
                has_sandbox=bool(ip) and not self.finished,
                before={each["type"]: each for each in before.get("conditions", ())},
            ),
            "startTime": self._start_time,
            "hostIP": host,
            "hostIPs": [{"ip": host}],
            # A kubelet sorts containers by name, and leaves init containers in the spec's order.
            "containerStatuses": [state.render() for state in sorted(main, key=lambda c: c.name)],
            "initContainerStatuses": [state.render() for state in init],
        } | ({"podIP": ip, "podIPs": [{"ip": ip}]} if ip else {})
        if now != self.latest:
            self.latest = now
            self.unsent.append(now)
            self._on_status()

    def _emit_event(self, reason: str, message: str, warning: bool = True) -> None:
        if (reason, message) not in self._emitted:
            self._emitted.add((reason, message))
            meta = self._sandbox.pod.metadata
            about = Object(metadata=Meta(name=meta.name, namespace=meta.namespace, uid=meta.uid))
            self._node.events.emit(PODS, about, reason, message, warning=warning)
