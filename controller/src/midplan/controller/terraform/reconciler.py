"""The Terraform reconciler.

However a runner dies, the call to it raises WorkerLost (see `midplan.link`), `reconcile` returns,
and the key is queued again. The next reconcile settles what was left open, and starts a fresh pod.
"""

import asyncio
import time

from midplan.base.durations import parse_duration
from midplan.controller.terraform.api import FINALIZER, TERRAFORMS, Goal, Status, Terraform
from midplan.controller.terraform.backend import ClusterState
from midplan.controller.terraform.dependencies import await_dependants, await_dependencies
from midplan.controller.terraform.inputs import Inputs, read_inputs
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.run import Run
from midplan.controller.terraform.setbacks import Failed, Setback, Stalled, Waiting
from midplan.controller.terraform.settle import settle
from midplan.kube import ApiError, Key
from midplan.kube.resources import SECRETS
from midplan.link import WorkerLost
from midplan.runtime import Result, RetryError, TerminalError


class TerraformReconciler:
    """One reconcile of one object."""

    def __init__(self, parts: Parts, tf: Terraform) -> None:
        self.parts = parts
        self.tf = tf
        self.ledger = parts.ledger(parts.kube, tf)
        self.goal: Goal | None = None

    @classmethod
    async def reconcile(cls, parts: Parts, key: Key) -> Result | None:
        # The cache says whether the object is ours. It may lag our own writes, so read it afresh.
        raw = await parts.kube.find(TERRAFORMS, key) if parts.terraforms.get(key) else None
        if raw is None:
            return None
        self = cls(parts, Terraform.model_validate(raw))
        try:
            return await self.converge()
        except WorkerLost as lost:
            message = f"Lost the runner during {lost.call} ({lost.code}): {lost.cause}"
            parts.tell(self.tf, "RunnerLost", message, warning=True)
            await self.conclude(self.ledger.next.runner_lost(message, self.goal))
            raise RetryError(message) from None  # the requeue
        except Setback as setback:
            return await self.report(setback)
        except ApiError as error:  # such as a broken admission webhook, which may never mend
            waiting = Waiting("ApiError", f"Retrying an API call: {error}", in_run=True)
            await self.conclude(self.ledger.next.set_back(waiting, self.goal))
            raise

    async def converge(self) -> Result | None:
        parts, ledger, tf = self.parts, self.ledger, self.tf
        if tf.deleting and FINALIZER not in tf.metadata.finalizers:
            return None
        await ledger.set_finalizer(True)
        await settle(parts, ledger)
        if tf.deleting and not tf.spec.destroy_resources_on_deletion:
            await self.let_go(destroyed=False)
            return None
        if tf.spec.suspend and not tf.deleting:
            if (ready := ledger.status.condition("Ready")) and ready.status == "True":
                return None
            raise Stalled("Suspended", "Suspended. Set spec.suspend to false to go on.")
        inputs = await read_inputs(parts.kube, tf, await parts.trust.keys())
        self.goal = inputs.goal
        if await self.is_due(inputs.goal):
            if tf.deleting:
                await await_dependants(parts.kube, tf)
            else:
                await await_dependencies(parts.kube, parts.terraforms, tf)
            await self.admit(inputs)
            if tf.deleting:
                await self.let_go(destroyed=True)
                return None
        rest = ledger.status.rest
        return Result(max(rest.until - time.time(), 0)) if rest and rest.until else None

    async def admit(self, inputs: Inputs) -> None:
        """The deadline comes before the slot, or a postponed run could outstay it for ever."""
        status, timeout = self.ledger.status, self.tf.spec.timeout
        started = status.run_started_at or time.time()
        self.ledger.status = status.replace(run_started_at=started)
        deadline = started + parse_duration(timeout) if timeout else None
        look_again = self.tf.spec.retry_seconds
        if deadline:
            look_again = min(look_again, deadline - time.time())
            if look_again <= 0:
                raise self.timed_out()
        with self.parts.slots.hold(self.tf.key, look_again):
            await self.run(inputs, deadline)

    async def run(self, inputs: Inputs, deadline: float | None) -> None:
        parts, ledger, spec = self.parts, self.ledger, self.tf.spec
        kept, revision = ledger.status.kept_runner, inputs.goal.revision
        changes = {"last_attempted_revision": revision, "kept_runner": None, "rest": None}
        await ledger.write(ledger.next.progressing("Starting a runner", **changes))
        try:
            async with (
                asyncio.timeout(deadline and deadline - time.time()) as timer,
                parts.runners.start(ledger, kept) as runner,
            ):
                run = Run(parts, ledger, inputs, runner)
                if plan_id := await run.plan():
                    timer.reschedule(None)  # an Apply is not abandoned: its pod is told to stop
                    await run.apply(plan_id, deadline)
        except TimeoutError:
            raise self.timed_out() from None
        keep = not spec.always_cleanup_runner_pod and not self.tf.deleting
        await self.conclude(
            ledger.status.replace(kept_runner=runner.pod.key.name if keep else None)
        )

    async def is_due(self, goal: Goal) -> bool:
        rest = self.ledger.status.rest
        if rest is None or not rest.covers(goal, time.time()):
            return True
        outputs = self.tf.spec.write_outputs_to_secret
        if outputs and self.tf.ready and self.tf.status.available_outputs:
            return await self.parts.kube.find(SECRETS, self.tf.sibling(outputs.name)) is None
        return False

    async def let_go(self, *, destroyed: bool) -> None:
        parts, tf = self.parts, self.tf
        state = ClusterState.of(parts.kube, tf)
        if state and destroyed:
            await state.delete()
        elif self.ledger.status.calls and (state is None or await state.lock()):
            # The records go with the object, and nobody can vouch for the lock after that.
            message = "A lost runner may have left the state locked: see tofu force-unlock."
            parts.tell(tf, "StateLocked", message, warning=True)
        message = "Destroyed its resources." if destroyed else "Left its resources and state alone."
        parts.tell(tf, "Finalized", message)
        await self.ledger.set_finalizer(False)

    async def report(self, setback: Setback) -> Result:
        if not isinstance(setback, Waiting):
            self.parts.tell(self.tf, setback.reason, setback.message, warning=True)
        await self.conclude(self.ledger.next.set_back(setback, self.goal))
        if isinstance(setback, Stalled):
            raise TerminalError(setback.message)
        soon = setback.look_again if isinstance(setback, Waiting) else None
        return Result(soon or self.tf.spec.retry_seconds)

    async def conclude(self, status: Status) -> None:
        """Status first: if that write fails, the pod and its answer must still be there."""
        await self.ledger.write(status)
        await self.parts.runners.sweep(self.tf, status)

    def timed_out(self) -> Failed:
        return Failed(
            "TimedOut", f"The run took longer than spec.timeout ({self.tf.spec.timeout})."
        )
