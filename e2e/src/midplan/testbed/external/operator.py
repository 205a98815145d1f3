"""Watches another operator through a trial: it finds the worker, and records what follows."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from midplan.base.errors import MidplanError
from midplan.chaos.faults import Hang, NoFault
from midplan.chaos.points import IDLE
from midplan.chaos.victim import Missed
from midplan.kube import Pod
from midplan.runtime import Change
from midplan.testbed.experiment.target import Operator, Snapshot, Trial
from midplan.testbed.experiment.timers import Timers
from midplan.testbed.external.endpoints import Endpoints
from midplan.testbed.external.evidence import Evidence
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.external.startup import OperatorPods
from midplan.testbed.external.work import Work
from midplan.testbed.external.workers import Logs, Workers, at_most_one, left_behind
from midplan.testbed.stage import WaitTimeout, running
from midplan.testbed.stage.pods import (
    Exits,
    describe,
    describe_crash_loops,
    last_error,
    restarts,
    state,
)
from midplan.testbed.verdict.entries import Probed, latest
from midplan.testbed.verdict.timeline import REACTIONS
from midplan.testbed.verdict.wedge import signs_of_a_wedge

_LOG_PERIOD = 0.3
_IDLE_FOR = 2.0
"""How long the idle sign must hold. An operator may withdraw it during its first reconciles."""


class ExternalOperator(Operator):
    """A target file's operator. Its methods may be used only inside `started`."""

    _work: Work
    _evidence: Evidence

    def __init__(self, sandbox: ExternalSandbox, trial: Trial, timers: Timers) -> None:
        self._sandbox, self._trial, self._timers = sandbox, trial, timers
        self._keys, self._timeline = sandbox.file.keys, trial.timeline
        self._operator_pods, self._workers = OperatorPods(sandbox), Workers(sandbox)
        self._logs = Logs(sandbox.cluster)
        self._endpoints = Endpoints(sandbox, self._operator_pods)
        self._exits = Exits(trial.timeline)
        self._idle = trial.point == IDLE
        self._busy_log = self._keys.busy.log if self._keys.busy else None
        self._victim: Pod | None = None
        self._alive = self._watching = True
        self.hang = self._hang

    @asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        """Waits for the operator to start, and creates the resource. It may raise Missed."""
        sandbox, trial = self._sandbox, self._trial
        await self._operator_pods.await_start()
        if self._keys.metrics:
            await self._endpoints.await_metrics()
        await sandbox.make_namespaces()
        async with self._workers.placement:
            if trial.node:
                await self._workers.send_to(trial.node)
            await self._logs.skip_so_far(self._workers.live())
            await sandbox.set_up()
            work = self._work = await Work.prepare(
                sandbox, self._operator_pods, trial.timeline, idle=self._idle
            )
            self._evidence = Evidence(
                trial.timeline,
                trial.fault,
                self._busy_log,
                await work.begin(hanging=isinstance(trial.fault, Hang)),
                idle=self._idle,
                restart_is_notice=self._keys.version == 1,
            )
            work.watches.on_change(self._signs_changed)
            sandbox.on_pod_change(self._pod_changed)
            async with running(*(informer.run() for informer in work.watches.informers)):
                yield

    async def victim(self) -> Pod:
        self._victim = pod = await self._operator_pods.wait(self._at_point, self._why_not_at_point)
        self._evidence.set_victim(pod, self._sandbox.workers())
        self._sandbox.allow_deletion(pod)
        await self._workers.placement.aclose()
        await self._logs.skip_so_far([pod, *self._operator_pods.now()])
        return pod

    async def controller(self) -> Pod:
        return self._operator_pods.only_pod()

    async def trigger(self) -> None:
        if self._idle:
            for watch in filter(None, (self._work.done, self._work.failed)):
                # An earlier round of work may have left the sign holding.
                watch.ignore_until_it_lapses()
            self._timeline.note("fault", "triggered", "gave the operator a reason to call")
            await self._work.trigger()

    async def nudge(self) -> None:
        await self._work.probes.nudge()

    def still_at_point(self) -> bool:
        at_point = not self._work.at_point or self._work.at_point.holds()
        return at_point and self._alive and not self._timeline.last("ready")

    async def sample(self) -> None:
        if self._keys.metrics and self._watching:
            with suppress(MidplanError):  # An operator that was killed does not answer for a while.
                self._evidence.error_count_read(await self._endpoints.errors())
        if self._victim and not self._evidence.fault_injected:
            self._alive = await self._sandbox.cluster.process_state(self._victim) == "running"

    async def follow(self) -> None:
        while self._watching:
            await self._read_logs()
            if self._timeline.seen("failed"):
                await self._work.end_hang()
            await asyncio.sleep(_LOG_PERIOD)

    async def may_be_waiting(self) -> bool:
        timeline = self._timeline
        longest = await self._endpoints.longest_reconcile()
        answered = timeline.seen("nudge-handled", *REACTIONS)
        text = f"the change was {'answered' if answered else 'not answered'}"
        if longest is not None:
            text += f", and the oldest reconcile has run for {longest:.0f}s"
        wrote = self._work.probes.wrote
        timeline.add(Probed(text=text, answered=answered, wrote=wrote, longest=longest))
        return not self._is_wedged()

    async def conclude(self) -> None:
        await self._read_logs()
        if await self._victim_was_busy_again():
            self._evidence.victim_was_busy_again()
        self._evidence.conclude(skipping_allowed="skipped-work" in self._keys.allow)
        if self._was_silent():
            gave_up = self._work.probes.wrote and not self._keys.failed and not self._is_wedged()
            self._evidence.note_unclear_silence(may_have_given_up=gave_up)

    async def leftovers(self) -> list[str]:
        if "leftover-pods" in self._keys.allow:
            return []
        sandbox, unharmed = self._sandbox, self._trial.unharmed
        usual = unharmed.leftovers if unharmed else 0

        def cleaned_up() -> bool:
            return len(left_behind(sandbox.workers())) <= usual

        with suppress(WaitTimeout):
            await sandbox.stage.eventually(
                "tidiness", cleaned_up, min(self._keys.bound, Timers.cleanup)
            )
        return [f"{pod.metadata.name} ({state(pod)})" for pod in left_behind(sandbox.workers())]

    async def snapshot(self) -> Snapshot:
        logs = [await self._logs.new(pod) or "" for pod in self._operator_pods.now()]
        error = next(filter(None, map(last_error, logs)), "")
        return Snapshot(self._work.subject_now(), await self._sandbox.raw_pods(), error)

    async def run_final_probes(self) -> str:
        self._watching = False  # What the operator does about a probe is not part of its recovery.
        probes, within, timeline = self._work.probes, self._timers.nudge, self._timeline
        probing = self._keys.version > 1
        if isinstance(self._trial.fault, NoFault):
            if probing and timeline.last("ready"):
                answered = await probes.nudge_at_rest(within)
                text = f"unharmed, it {'answers' if answered else 'ignores'} a change"
                timeline.add(Probed(text=text, answered=answered))
                if self._keys.sibling:
                    timeline.add(await probes.try_sibling(within))
            return ""
        if not self._was_silent() or not (probe := latest(timeline.entries, Probed)):
            return ""
        stack = await self._endpoints.stack()
        if probing and self._keys.sibling and not probe.answered:
            sibling = await probes.try_sibling(within)
            # A sibling may be waiting for the same worker, and not for the operator.
            if sibling.answered or not self._shares_its_worker():
                timeline.add(sibling)
        if self._sandbox.file.starts_operator and self._is_wedged():
            self._sandbox.finalizer_timeout = 1
        return stack

    async def describe_pods(self) -> str:
        """Describes the pods, starting with the operator's own."""
        sandbox = self._sandbox
        found = await describe(sandbox.cluster, sorted(sandbox.all_pods(), key=sandbox.is_worker))
        if not self._operator_pods.at_start and (
            loops := await describe_crash_loops(sandbox.cluster)
        ):
            found += f"\nThe operator may be among the pods that are crash-looping:\n{loops}"
        return found.strip()

    async def logs(self) -> dict[str, str]:
        return await self._sandbox.logs()

    async def _hang(self) -> str:
        assert self._victim
        return await self._work.hang(self._victim)

    async def _victim_was_busy_again(self) -> bool:
        hung = isinstance(self._trial.fault, Hang)
        if not (self._victim and self._busy_log and (hung or self._trial.fault.run_can_finish)):
            return False
        # At `idle`, the first busy line after the fault comes from the call that hangs.
        return await self._logs.has(self._victim, self._busy_log, 2 if hung and self._idle else 1)

    def _was_silent(self) -> bool:
        return self._timeline.seen("overdue") and not self._timeline.seen(*REACTIONS)

    def _is_wedged(self) -> bool:
        bound = self._keys.bound * self._sandbox.stage.scale
        return bool(signs_of_a_wedge(self._timeline.entries, self._trial.unharmed, bound))

    def _shares_its_worker(self) -> bool:
        owner = self._victim and self._victim.controller
        return self._idle or bool(
            owner and owner.kind in ("ReplicaSet", "StatefulSet", "DaemonSet")
        )

    def _signs_changed(self) -> None:
        work = self._work
        if self._watching and (not self._idle or self._timeline.seen("triggered")):
            self._evidence.signs_changed(
                busy=not self._idle and bool(work.at_point and work.at_point.holds()),
                done=str(work.done.sign) if work.done.holds() else "",
                failed=str(work.failed.sign) if work.failed and work.failed.holds() else "",
            )

    def _pod_changed(self, change: Change[Pod]) -> None:
        pod = change.new or change.old
        restarted = change.old and change.new and restarts(change.new) > restarts(change.old)
        if pod and self._sandbox.is_worker(pod):
            if self._watching:
                self._evidence.worker_changed(change)
        elif any(own.key == change.key for own in self._operator_pods.at_start):
            self._exits.changed(change)
            if restarted:
                self._evidence.operator_restarted()

    async def _read_logs(self) -> None:
        for pod in self._evidence.logs_to_read():
            if (log := await self._logs.new(pod)) is not None:
                self._evidence.log_read(pod, log)

    async def _at_point(self) -> Pod | None:
        await self._operator_pods.raise_if_exited()
        work, live = self._work, self._workers.live()
        if work.failed and work.failed.holds() and not self._idle:
            raise Missed(f"the resource had failed, and {await self._why_not_at_point()}")
        if not self._idle and work.done.holds():
            raise Missed(f"the resource was done, but {await self._why_not_at_point()}")
        if not work.at_point:
            text = str(self._busy_log)
            return at_most_one([p for p in live if await self._logs.has(p, text)], "busy")
        if not work.at_point.holds():
            return None
        if self._idle:
            steady = work.at_point.unchanged_for() > _IDLE_FOR * self._sandbox.stage.scale
            return at_most_one([pod for pod in live if pod.ready and steady], "idle")
        return at_most_one(live, "busy")

    async def _why_not_at_point(self) -> str:
        sandbox, work, own = self._sandbox, self._work, self._operator_pods
        if workers := sandbox.workers():
            seen = f"The status is {work.status()}"
            if not work.at_point:
                seen = await own.describe_one(workers)
            if own.now():
                seen += f"\n{await own.describe_one(own.now())}"
            point = self._trial.point.name
            sign = work.at_point.sign if work.at_point else self._keys.busy
            return f"no worker was seen {point}, where {point} means that {sign}. {seen}"
        there = (pod for each in sandbox.informers for pod in each.values())
        others = [
            p for p in there if p.key.namespace == sandbox.workers_namespace and p not in own.now()
        ]
        labels = "; ".join(f"{p.metadata.name} has {p.metadata.labels}" for p in others[:3])
        seen = "\n".join(filter(None, [labels, await self.describe_pods()]))
        seen = seen or "Is the operator installed, and running? midplan did not start it"
        selector = self._keys.workers.selector
        return f"no pod in {sandbox.workers_namespace} matches the selector {selector}. {seen}"
