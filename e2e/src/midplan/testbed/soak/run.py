"""Runs a soak: it keeps objects busy, injects faults on schedule, and then checks the recovery."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from midplan.base.errors import MidplanError
from midplan.chaos import api_proxy
from midplan.chaos.points import POINTS
from midplan.chaos.victim import Missed, Victim
from midplan.chaos.witness import Gate
from midplan.cluster.interface import SpareNode
from midplan.controller.terraform.resource.status import Terraform
from midplan.kube import Pod
from midplan.testbed.check.exits import controller_stays_up
from midplan.testbed.check.terraform import INVARIANTS
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.reference.observer import Observer
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup, open_reference
from midplan.testbed.soak.faults import (
    CONTROLLER_FAULT,
    EVERY_FAULT,
    NODE_GAP,
    RATE,
    Step,
    held_on,
    schedule,
)
from midplan.testbed.soak.result import SPARE_DESCRIPTORS, Footprint, SoakResult
from midplan.testbed.stage import Stage, WaitTimeout, running

BUSY_RUNNERS = 3
"""This many runners are kept busy at the default rate, so that there is always one to hit."""
LEADER_LEASE = 20.0
"""API faults hit the Lease's renewals too, and a few in a row would outlast a shorter Lease."""
RECOVERY_TIMEOUT = 90.0
STAY_READY = 5.0


async def soak(
    stage: Stage,
    setup: Setup,
    *,
    seed: int,
    objects: int,
    duration: float,
    rate: float = RATE,
    on_step: Callable[[Step], None] = lambda step: None,
) -> SoakResult:
    async with api_proxy.api_proxy(stage.cluster) as proxy:
        timers = replace(setup.timers, lease_duration=LEADER_LEASE)
        setup = replace(setup, timers=timers, kubeconfig=proxy.kubeconfig.read_text())
        async with open_reference(stage, "soak", setup) as sandbox:
            run = _Soak(sandbox, proxy, seed, objects, rate)
            await run.create_objects()
            before = await run.footprint()
            steps = schedule(seed, duration, rate)
            async with running(*map(sandbox.keep_approving, run.names)):
                try:
                    midway = await run.inject_faults(steps, duration, on_step)
                except ExceptionGroup as errors:
                    # The first error is unwrapped, because a group would be shown with a traceback.
                    raise errors.exceptions[0] from None
                return await run.check_recovery(before, midway)


class _Soak:
    def __init__(
        self,
        sandbox: ReferenceSandbox,
        proxy: api_proxy.ApiProxy,
        seed: int,
        objects: int,
        rate: float,
    ) -> None:
        self._sandbox, self._proxy, self._seed = sandbox, proxy, seed
        self.names = [f"object-{number}" for number in range(objects)]
        self._timelines = {name: Timeline() for name in self.names}
        self._landed: Counter[str] = Counter()
        self._missed = self._controller_kills = 0
        self._victims: set[str] = set()
        self._pace = max(rate / RATE, 1.0)
        self._node_lock = asyncio.Lock()
        self._on_spare_node: str | None = None
        """The object that a node fault is using. Other faults leave it alone."""
        observers = {name: Observer(sandbox, name, line) for name, line in self._timelines.items()}
        sandbox.witness.on_visit = lambda visit: observers[visit.name].visit(visit)
        sandbox.witness.delay = 0.5 * sandbox.stage.scale

    async def create_objects(self) -> None:
        names = self.names
        for index, name in enumerate(names):
            await self._sandbox.create(name)
            if index >= BUSY_RUNNERS:
                await self._sandbox.ready(names[index - BUSY_RUNNERS])
        for name in names:
            await self._sandbox.ready(name)
        # This is called only to wait until the last pods have gone.
        await self._sandbox.leaks(*names)

    async def inject_faults(
        self, steps: list[Step], duration: float, on_step: Callable[[Step], None]
    ) -> Footprint:
        scale, clock = self._sandbox.stage.scale, asyncio.get_running_loop().time
        began, midway = clock(), None
        async with running(self._keep_busy()), asyncio.TaskGroup() as tasks:
            for step in steps:
                await asyncio.sleep(began + step.at * scale - clock())
                if midway is None and step.at >= duration / 2:
                    midway = tasks.create_task(self.footprint())
                injection = tasks.create_task(self._inject(step))
                on_step(step)
                # The schedule pauses until there is a leader again, or the next faults would find
                # no runner.
                if step.fault == CONTROLLER_FAULT:
                    self._controller_kills += 1
                    await injection
                    await self._sandbox.leader()
                    began = clock() - step.at * scale
        return midway.result() if midway else await self.footprint()

    async def check_recovery(self, before: Footprint, midway: Footprint) -> SoakResult:
        sandbox, names = self._sandbox, self.names

        async def recovered() -> bool:
            return not self._not_ready() and not await sandbox.reconciles(await sandbox.leader())

        with suppress(WaitTimeout):
            await sandbox.stage.eventually("the objects to recover", recovered, RECOVERY_TIMEOUT)
        await asyncio.sleep(STAY_READY * sandbox.stage.scale)
        not_ready, workers = self._not_ready(), await sandbox.reconciles(await sandbox.leader())
        broken = [
            f"{name}: {invariant.__name__}: {violation}"
            for name, timeline in self._timelines.items()
            for invariant in INVARIANTS
            for violation in invariant(timeline.entries)
        ]
        # All the timelines show the same controller, so one of them is enough.
        exits = controller_stays_up(self._timelines[names[0]].entries, self._controller_kills)
        broken += [f"controller_stays_up: {text}" for text in exits]
        if not not_ready:
            broken += [f"leaked {leak}" for leak in await sandbox.leaks(*names)]
        wedged = [
            f"{w['key']} in {w['call']} for {w['age_seconds']:.0f}s, channel {w['channel']}"
            for w in workers
            if w["age_seconds"] > RECOVERY_TIMEOUT * sandbox.stage.scale / 2
        ]
        everything = (entry for line in self._timelines.values() for entry in line.entries)
        applies = sum(len(sandbox.witness.effects(name)) for name in names)

        async def pool_has_shrunk() -> bool:
            return (await self.footprint()).descriptors <= before.descriptors + SPARE_DESCRIPTORS

        # Idle connections close after 15 s, and a leaked one never does.
        with suppress(WaitTimeout):
            await sandbox.stage.eventually("idle connections to close", pool_has_shrunk, 30)
        return SoakResult(
            seed=self._seed,
            objects=len(names),
            landed=dict(self._landed),
            missed=self._missed,
            applies=applies,
            approvals=sum(entry.kind == "approved" for entry in everything),
            wedged=wedged,
            not_ready=not_ready,
            violations=broken,
            before=before,
            midway=midway,
            after=await self.footprint(),
        )

    async def footprint(self) -> Footprint:
        metrics = await self._sandbox.metrics(await self._sandbox.leader())
        memory = round(metrics["process_resident_memory_bytes"] / 2**20, 1)
        return Footprint(memory, int(metrics["asyncio_tasks"]), int(metrics["process_open_fds"]))

    def _not_ready(self) -> list[str]:
        return [
            f"{tf.key.name}: {(ready := tf.status.condition('Ready')) and ready.message}"
            for tf in self._sandbox.terraforms.values()
            if not _is_at_rest(tf)
        ]

    async def _keep_busy(self) -> None:
        """Gives work only to idle objects, so that it never rescues one that is stuck."""
        sandbox, rng = self._sandbox, random.Random(self._seed)
        while True:
            idle = self._idle()
            if idle and len(self._live_runners()) < math.ceil(BUSY_RUNNERS * self._pace):
                name = rng.choice(idle)
                sandbox.witness.drift(name)
                await sandbox.edit(name, approvePlan="auto")  # An approval leaves its ID there.
                await sandbox.nudge(name)
            await asyncio.sleep(0.4 * sandbox.stage.scale / self._pace)

    def _idle(self) -> list[str]:
        at_rest = filter(_is_at_rest, self._sandbox.terraforms.values())
        return [tf.key.name for tf in at_rest if tf.key.name != self._on_spare_node]

    def _live_runners(self) -> list[Pod]:
        names = (name for name in self._timelines if name != self._on_spare_node)
        pods = (pod for name in names for pod in self._sandbox.runners(name))
        return [
            pod for pod in pods if pod.ready and not pod.deleting and pod.uid not in self._victims
        ]

    async def _inject(self, step: Step) -> None:
        fault = EVERY_FAULT[step.fault]
        try:
            if "node" in fault.needs:
                await self._inject_node_fault(step)
            elif "worker" in fault.needs:
                pods = await self._sandbox.stage.eventually("a pod to hit", self._live_runners, 20)
                await self._inject_into(step, pods[step.pick % len(pods)])
            else:
                await self._inject_into(step, await self._sandbox.leader())
        except MidplanError:  # A fault misses if, for example, its runner finished just before.
            self._missed += 1
        else:
            self._landed[step.fault] += 1

    async def _inject_node_fault(self, step: Step) -> None:
        """Runs node faults one at a time, because kind has one spare node.

        A fault that waits too long for the node is dropped.
        """
        sandbox = self._sandbox
        gate: Gate = "plan" if step.pick % 3 == 0 else "apply"

        try:
            await asyncio.wait_for(self._node_lock.acquire(), NODE_GAP * sandbox.stage.scale)
        except TimeoutError:
            raise Missed("the spare node was not free") from None
        try:
            async with sandbox.cluster.spare_node() as node:
                idle = await sandbox.stage.eventually("an idle object", self._idle)
                name = self._on_spare_node = idle[0]
                async with held_on(sandbox, node, name, gate):
                    await self._inject_into(step, await sandbox.runner(name), node)
                # The pause gives a node that came back time to report on its pods.
                await asyncio.sleep(sandbox.timers.fault_duration)
        finally:
            self._on_spare_node = None
            self._node_lock.release()

    async def _inject_into(self, step: Step, pod: Pod, node: SpareNode | None = None) -> None:
        sandbox, fault = self._sandbox, EVERY_FAULT[step.fault]
        self._victims.add(pod.uid)
        victim = Victim(
            sandbox.cluster,
            POINTS["plan"],
            pod,
            sandbox.leader,
            sandbox.timers.keepalive_time,
            sandbox.stage.scale,
            step.pick,
            node,
            self._proxy,
        )
        async with asynccontextmanager(fault.inject)(victim):
            if fault.lasting:
                await asyncio.sleep(2 * sandbox.timers.fault_duration)


def _is_at_rest(tf: Terraform) -> bool:
    return tf.ready and tf.requested_at == tf.status.last_handled_reconcile_at
