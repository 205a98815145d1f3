"""The Terraform reconciler. Start reading at `reconcile`.

`Reconciliation.run` dials a runner (`Dialer.connect`). However that runner dies, the call to it
raises WorkerLost (`Link.call`), `reconcile` raises RetryError, and the key is queued again. The
next reconcile settles what was left open, and starts a fresh pod.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from midplan.base.durations import parse_duration
from midplan.controller.terraform.api import FINALIZER, TERRAFORMS, Goal, Status, Terraform
from midplan.controller.terraform.backend import ClusterState
from midplan.controller.terraform.dependencies import require_dependencies, require_no_dependants
from midplan.controller.terraform.inputs import Inputs, read_inputs
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.publish import needs_rewriting
from midplan.controller.terraform.run import Run
from midplan.controller.terraform.setbacks import Failed, Setback, Stalled, Waiting
from midplan.controller.terraform.settle import settle
from midplan.kube import ApiError, Key
from midplan.link import WorkerLost
from midplan.runtime import Result, RetryError, TerminalError


async def reconcile(parts: Parts, key: Key, steps: "type[Reconciliation]") -> Result | None:
    # The cache says whether the object is ours. It may lag our own writes, so read it afresh.
    raw = await parts.kube.find(TERRAFORMS, key) if parts.terraforms.get(key) else None
    if raw is None:
        return None
    this = steps(parts, Terraform.model_validate(raw))
    try:
        if inputs := await this.prepare():
            await this.run(inputs)
        return this.next_run()
    except WorkerLost as lost:
        message = f"Lost the runner during {lost.call} ({lost.code}): {lost.cause}"
        parts.event(this.tf, "RunnerLost", message, warning=True)
        await this.conclude(this.ledger.next.runner_lost(message, this.goal))
        raise RetryError(message) from None  # the requeue
    except Setback as setback:
        return await this.report(setback)
    except ApiError as error:  # such as a broken admission webhook, which may never mend
        waiting = Waiting("ApiError", f"Retrying an API call: {error}", in_run=True)
        await this.conclude(this.ledger.next.set_back(waiting, this.goal))
        raise


class Reconciliation:
    """The steps of one reconcile of one object."""

    def __init__(self, parts: Parts, tf: Terraform) -> None:
        self.parts = parts
        self.tf = tf
        self.ledger = parts.ledger(parts.kube, tf)
        self.goal: Goal | None = None

    async def run(self, inputs: Inputs) -> None:
        parts, ledger, tf = self.parts, self.ledger, self.tf
        kept = ledger.status.kept_runner
        async with self.admitted() as (deadline, timer):
            await ledger.write(ledger.next.starting(inputs.goal))
            async with (
                parts.runners.start(ledger, kept, inputs.init.secrets) as pod,
                parts.dialer.connect(pod, new=pod.metadata.name != kept) as runner,
            ):
                run = Run(parts, ledger, inputs, runner)
                await run.init()
                if plan_id := await run.plan():
                    timer.reschedule(None)  # an Apply is not abandoned: its pod is told to stop
                    await run.apply(plan_id, deadline)
            timer.reschedule(None)
            keep = not tf.spec.always_cleanup_runner_pod and not tf.deleting
            await self.conclude(ledger.status.replace(kept_runner=pod.key.name if keep else None))
        if tf.deleting and not ledger.status.plan.pending:
            await self.finalize(destroyed=True)

    async def prepare(self) -> Inputs | None:
        """All that needs no new runner. Returns a run's inputs, if one is due."""
        parts, ledger, tf = self.parts, self.ledger, self.tf
        if tf.deleting and FINALIZER not in tf.metadata.finalizers:
            return None
        await ledger.set_finalizer(True)
        await settle(parts, ledger)
        if tf.deleting and not tf.spec.destroy_resources_on_deletion:
            await self.finalize(destroyed=False)
            return None
        if tf.spec.suspend and not tf.deleting:
            ready = ledger.status.condition("Ready")
            if ready and ready.status == "True" and ledger.status.intact:
                return None
            raise Stalled("Suspended", "Suspended. Set spec.suspend to false to go on.")
        inputs = await read_inputs(parts.kube, tf, await parts.trust.keys())
        self.goal = inputs.goal
        if not await self.is_due(inputs.goal):
            return None
        if tf.deleting:
            await require_no_dependants(parts.kube, tf)
        else:
            await require_dependencies(parts.kube, parts.terraforms, tf)
        return inputs

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[tuple[float | None, asyncio.Timeout]]:
        """A slot, under `spec.timeout`. The deadline is looked at before the slot is asked for, or
        a postponed run could outstay it for ever."""
        status, spec = self.ledger.status, self.tf.spec
        started = status.run_started_at or time.time()
        self.ledger.status = status.replace(run_started_at=started)
        deadline = started + parse_duration(spec.timeout) if spec.timeout else None
        left = deadline - time.time() if deadline else math.inf
        timed_out = Failed("TimedOut", f"The run took longer than spec.timeout ({spec.timeout}).")
        if left <= 0:
            raise timed_out
        with self.parts.slots.hold(self.tf.key, look_again=min(spec.retry_seconds, left)):
            try:
                async with asyncio.timeout(left if deadline else None) as timer:
                    yield deadline, timer
            except TimeoutError as error:
                if timer.expired():
                    raise timed_out from None
                step = self.ledger.status.condition("Reconciling")
                message = f"A step of the run timed out ({step and step.message}). {error}"
                raise Failed("StepTimedOut", message.strip()) from error

    def next_run(self) -> Result | None:
        rest = self.ledger.status.rest if self.goal else None  # no goal: suspended, or finalized
        return Result(max(rest.until - time.time(), 0)) if rest and rest.until else None

    async def is_due(self, goal: Goal) -> bool:
        status = self.ledger.status
        if status.rest is None or not status.rest.covers(goal, time.time()):
            return True
        return not status.intact or await needs_rewriting(self.parts, self.ledger)

    async def finalize(self, *, destroyed: bool) -> None:
        parts, tf = self.parts, self.tf
        state = ClusterState.of(parts.kube, tf)
        if state and destroyed:
            await state.delete()
        elif self.ledger.status.calls and (state is None or await state.lock()):
            # The records go with the object, and nobody can vouch for the lock after that.
            message = "A lost runner may have left the state locked: see tofu force-unlock."
            parts.event(tf, "StateLocked", message, warning=True)
        if lost := self.ledger.status.lost_state:
            parts.event(tf, "StateLost", f"Resources may be left. {lost.message}", warning=True)
        message = "Destroyed its resources." if destroyed else "Left its resources and state alone."
        parts.event(tf, "Finalized", message)
        await self.ledger.set_finalizer(False)

    async def report(self, setback: Setback) -> Result:
        if not isinstance(setback, Waiting):
            self.parts.event(self.tf, setback.reason, setback.message, warning=True)
        await self.conclude(self.ledger.next.set_back(setback, self.goal))
        if isinstance(setback, Stalled):
            raise TerminalError(setback.message)
        soon = setback.look_again if isinstance(setback, Waiting) else None
        return Result(soon or self.tf.spec.retry_seconds)

    async def conclude(self, status: Status) -> None:
        """Status first: if that write fails, the pod and its answer must still be there."""
        await self.ledger.write(status)
        await self.parts.runners.sweep(self.tf, status)
