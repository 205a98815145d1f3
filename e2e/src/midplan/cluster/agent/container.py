"""Runs one container: waits for its image and configuration, probes it, and restarts it."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from midplan.cluster.agent.environment import build_process_spec
from midplan.cluster.agent.probes import Prober
from midplan.cluster.agent.process import Process, ProcessSpec, StartError
from midplan.cluster.agent.sandbox import Sandbox, SetupError, retry_delays
from midplan.cluster.agent.spec import ContainerSpec, Probe
from midplan.cluster.agent.status import ContainerState, timestamp, waiting

_HEALTHY_RUN = 600.0
_PULL_RETRY = 1.0


def crash_delays() -> Iterator[float]:
    yield from (0, 10, 20, 40, 80, 160)
    while True:
        yield 300


@dataclass
class Container:
    spec: ContainerSpec
    state: ContainerState
    sandbox: Sandbox
    is_init: bool
    publish: Callable[[], None]
    warn: Callable[[str, str], None]
    _process: Process | None = None

    def log(self, run: int) -> Path:
        return self.sandbox.logs / f"{self.spec.name}.{run}.log"

    async def run(self) -> None:
        """Returns when the container has ended for good. Cancelling leaves its process running."""
        clock = asyncio.get_running_loop().time
        delays = crash_delays()
        while self.state.exit_code is None or self._restarts():
            if self.state.exit_code is not None:
                await self._back_off(next(delays))
            began = clock()
            await self._run_once(await self._prepare())
            if clock() - began > _HEALTHY_RUN:
                delays = crash_delays()

    def send(self, sig: signal.Signals) -> None:
        if self._process:
            self._process.send(sig)

    async def ended(self) -> None:
        if process := self._process:
            self.state.terminate(await process.wait())
            self.state.ready = self.is_init and self.state.exit_code == 0
            self._process = None
            self.publish()

    def _restarts(self) -> bool:
        policy = self.sandbox.pod.spec.restart_policy
        if self.state.exit_code == 0:
            return policy == "Always" and not self.is_init
        return policy != "Never"

    async def _back_off(self, delay: float) -> None:
        self.state.last_state = self.state.state
        self.state.state = waiting("ContainerCreating")
        if delay:
            self.warn("BackOff", f"Back-off restarting failed container {self.spec.name}")
            self._wait("CrashLoopBackOff", f"back-off {delay:.0f}s restarting failed container")
            await asyncio.sleep(delay)

    async def _prepare(self) -> ProcessSpec:
        entrypoint = await self._pull()
        delays = retry_delays()
        while True:
            try:
                return await build_process_spec(self.spec, entrypoint, self.sandbox)
            except SetupError as error:
                self.warn("Failed", f"Error: {error}")
                self._wait("CreateContainerConfigError", str(error))
                await asyncio.sleep(next(delays))

    async def _pull(self) -> list[str]:
        image, images = self.spec.image, self.sandbox.node.images
        if image not in images():
            why = f'no command stands in for image "{image}" on the local cluster'
            self.warn("Failed", f"Failed to pull image: {why}")
            self._wait("ErrImagePull", why)
            await asyncio.sleep(_PULL_RETRY)
            while image not in images():
                self._wait("ImagePullBackOff", f'Back-off pulling image "{image}": {why}')
                await asyncio.sleep(_PULL_RETRY)
        return images()[image]

    def _wait(self, reason: str, message: str) -> None:
        self.state.state = waiting(reason, message)
        self.publish()

    async def _run_once(self, process_spec: ProcessSpec) -> None:
        state = self.state
        if state.last_state:
            state.restarts += 1
        # Like a kubelet, the agent keeps the logs of the current and the previous run.
        self.log(state.restarts - 2).unlink(missing_ok=True)
        uid = self.sandbox.pod.metadata.uid
        try:
            self._process = await Process.start(process_spec, uid, self.log(state.restarts))
        except (StartError, OSError) as error:
            self.warn("Failed", f"Error: {error}")
            state.terminate(128, "StartError", str(error))
            self.publish()
            return
        state.container_id = f"process://{self._process.pid}"
        state.state = {"running": {"startedAt": timestamp()}}
        async with asyncio.TaskGroup() as tasks:
            probing = tasks.create_task(self._probe(Prober(self.spec, self.sandbox, process_spec)))
            await self.ended()
            probing.cancel()

    async def _probe(self, prober: Prober) -> None:
        if probe := self.spec.startup_probe:
            self.publish()
            if failure := await anext(prober.changes(probe, fast_start=True)):
                await self._kill_unhealthy("Startup", probe, failure)
                return
        self.state.started = True
        self.state.ready = not self.spec.readiness_probe and not self.is_init
        self.publish()
        async with asyncio.TaskGroup() as tasks:
            if probe := self.spec.readiness_probe:
                tasks.create_task(self._follow_readiness(prober, probe))
            if probe := self.spec.liveness_probe:
                tasks.create_task(self._follow_liveness(prober, probe))

    async def _follow_readiness(self, prober: Prober, probe: Probe) -> None:
        async for failure in prober.changes(probe, fast_start=True):
            if failure:
                self.warn("Unhealthy", f"Readiness probe failed: {failure}")
            self.state.ready = failure is None and self._process is not None
            self.publish()

    async def _follow_liveness(self, prober: Prober, probe: Probe) -> None:
        async for failure in prober.changes(probe):
            if failure:
                await self._kill_unhealthy("Liveness", probe, failure)

    async def _kill_unhealthy(self, kind: str, probe: Probe, failure: str) -> None:
        self.warn("Unhealthy", f"{kind} probe failed: {failure}")
        self.send(signal.SIGTERM)
        pod_grace = self.sandbox.pod.spec.termination_grace_period_seconds
        await asyncio.sleep(probe.termination_grace_period_seconds or pod_grace)
        self.send(signal.SIGKILL)
