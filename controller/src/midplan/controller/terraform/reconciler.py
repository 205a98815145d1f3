"""The Terraform reconciler.

However a runner pod dies, the call to it (run/steps.py) raises WorkerLost (midplan.link). That ends
up in `reconcile`, which raises RetryError so that the key is requeued. The next reconcile cleans up
after the dead call, and starts a fresh pod.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from midplan.kube import ApiError, Client, Key
from midplan.link import WorkerLost
from midplan.runtime import Informer, Result, RetryError, TerminalError
from midplan.runtime.events import Recorder

from .deletion import Deletion
from .prerequisites.certificates import Certificates
from .prerequisites.copies import as_last_applied
from .prerequisites.dependencies import require_dependencies
from .prerequisites.inputs import Inputs, read_inputs
from .prerequisites.owners import Owners
from .prerequisites.slots import Slots
from .recovery.open_calls import Recovery
from .resource.status import FINALIZER, TERRAFORMS, Goal, Status, Terraform
from .resource.transitions import Failed, NotReady, Stalled, Waiting
from .resource.writer import StatusWriter
from .run.converge import converge
from .run.health_checks import run_health_checks
from .run.pods import RunnerPods
from .run.publish import Publisher
from .run.steps import Run


@dataclass(frozen=True)
class Reconciler:
    kube: Client
    terraforms: Informer[Terraform]
    events: Recorder
    certificates: Certificates
    slots: Slots
    pods: RunnerPods
    publisher: Publisher
    recovery: Recovery
    owners: Owners
    deletion: Deletion
    clock: Callable[[], float] = time.time

    async def reconcile(self, key: Key) -> Result | None:
        with self.slots.releasing(key):
            # The cache says whether the object is ours. It can lag, so the object is read afresh.
            raw = await self.kube.find(TERRAFORMS, key) if self.terraforms.get(key) else None
            if raw is None:
                return None
            tf = Terraform.model_validate(raw)
            if tf.deleting and not tf.spec.destroy:
                tf = await as_last_applied(self.kube, tf)
            writer = StatusWriter(self.kube, self.events, tf, self.clock)
            try:
                if inputs := await self._prepare(writer):
                    async with self._start_run(writer, inputs) as run:
                        doubt = await converge(run, self.owners)
                    if tf.deleting and not writer.status.plan.pending:
                        await self.deletion.go_after_destroy(writer, doubt)
                if writer.goal and writer.status.awaits_health_checks:
                    await run_health_checks(self.kube, writer)
                return self._requeue_for_next_run(writer)
            except WorkerLost as lost:
                message = f"Lost the runner during {lost.call} ({lost.code}): {lost.cause}"
                writer.warn("RunnerLost", message)
                await self._finish(writer, writer.next.runner_lost(message, writer.goal))
                raise RetryError(message) from None  # The runtime requeues the key, with back-off.
            except NotReady as problem:
                return await self._report(writer, problem)
            except ApiError as error:
                # Some API errors last, as when a webhook is broken, so status has to show them.
                waiting = Waiting("ApiError", f"Retrying an API call: {error}", in_run=True)
                await self._finish(writer, writer.next.not_ready(waiting, writer.goal))
                raise

    async def _prepare(self, writer: StatusWriter) -> Inputs | None:
        """Does everything that needs no new runner. Returns the inputs of a run, if one is due."""
        tf = writer.tf
        if tf.deleting and FINALIZER not in tf.metadata.finalizers:
            return None
        await writer.set_finalizer(True)
        await self.recovery.close_open_calls(writer)
        if tf.deleting and not tf.spec.destroy_resources_on_deletion:
            if lost := writer.status.lost_state:
                writer.warn("StateLost", lost.message)
            await self.deletion.finalize(writer)
            return None
        if tf.spec.suspend and not tf.deleting:
            ready = writer.status.condition("Ready")
            if ready and ready.status == "True" and writer.status.unedited:
                return None
            raise Stalled("Suspended", "Suspended. Set spec.suspend to false to go on.")
        if tf.deleting:
            if writer.status.state is None:
                await self.deletion.go_without_applying(writer)
                return None
            await self.deletion.require_ready_to_destroy(writer)
        inputs = await read_inputs(self.kube, tf, await self.certificates.keys())
        writer.goal = inputs.goal
        if not await self._is_due(writer, inputs.goal):
            return None
        if not tf.deleting:
            await require_dependencies(self.kube, self.terraforms, tf)
        return inputs if self._take_slot(writer) else None

    async def _is_due(self, writer: StatusWriter, goal: Goal) -> bool:
        next_run = writer.status.next_run
        if next_run is None or next_run.is_due(goal, self.clock()):
            return True
        return not writer.status.unedited or await self.publisher.was_edited(writer)

    def _take_slot(self, writer: StatusWriter) -> bool:
        tf, next_run = writer.tf, writer.status.next_run
        writer.stage(run_started_at=writer.status.run_started_at or self.clock())
        # The deadline is checked first, or a run that never gets a slot would never time out.
        if writer.time_left == 0:
            raise _timed_out(tf)
        if self.slots.acquire(tf.key):
            return True
        unchanged = next_run and writer.goal and next_run.request == writer.goal.request
        if unchanged and (tf.ready or writer.status.plan.pending) and not tf.spec.timeout:
            return False  # A periodic run waits quietly, and leaves the last result in status.
        message = "Postponed: queued for a slot. The limits are --workers and --max-parallel-runs."
        raise Waiting(
            "Postponed", message, writer.time_left or tf.spec.interval_seconds, in_run=True
        )

    @asynccontextmanager
    async def _start_run(self, writer: StatusWriter, inputs: Inputs) -> AsyncIterator[Run]:
        """Connects to a runner pod, under spec.timeout. Afterwards it stores the run's result."""
        tf, spec, kept = writer.tf, writer.tf.spec, writer.status.kept_runner
        try:
            async with asyncio.timeout(writer.time_left) as timeout:
                await writer.write(writer.next.starting(inputs.goal))
                async with self.pods.start(writer, kept, inputs.environment) as runner:
                    yield Run(self.kube, self.pods, self.publisher, writer, inputs, runner, timeout)
        except TimeoutError as error:
            if timeout.expired():
                raise _timed_out(tf) from None
            step = writer.status.condition("Reconciling")
            message = f"A step of the run timed out ({step and step.message}). {error}"
            raise Failed("StepTimedOut", message.strip()) from error
        if not spec.always_cleanup_runner_pod and not tf.deleting:
            writer.stage(kept_runner=runner.pod.metadata.name)
        await self._finish(writer, writer.status)

    async def _report(self, writer: StatusWriter, problem: NotReady) -> Result:
        if not isinstance(problem, Waiting):
            writer.warn(problem.reason, problem.message)
        await self._finish(writer, writer.next.not_ready(problem, writer.goal))
        if isinstance(problem, Stalled) and not problem.requeue_after:
            raise TerminalError(problem.message)
        if isinstance(problem, Failed):
            return Result(writer.tf.spec.retry_seconds_after(writer.status.reconciliation_failures))
        return Result(problem.requeue_after or writer.tf.spec.retry_seconds)

    async def _finish(self, writer: StatusWriter, status: Status) -> None:
        """Status is written first. If that fails, the pod and its answer must still be there."""
        await writer.write(status)
        await self.pods.delete_unused(writer.tf, status)

    def _requeue_for_next_run(self, writer: StatusWriter) -> Result | None:
        """A suspended object has no goal, and one that is queued will be woken."""
        status, waits = writer.status, []
        if writer.goal is None or writer.tf.key in self.slots.waiting:
            return None
        if status.next_run and status.next_run.until:
            waits.append(max(status.next_run.until - self.clock(), 0))
        if status.awaits_health_checks:
            waits.append(writer.tf.spec.retry_seconds_after(status.reconciliation_failures))
        return Result(min(waits)) if waits else None


def _timed_out(tf: Terraform) -> Failed:
    return Failed("TimedOut", f"The run took longer than spec.timeout ({tf.spec.timeout}).")
