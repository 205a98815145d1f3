"""Takes a run from its Plan to its result: nothing to do, a wait for approval, or an Apply.

Three rules stand between a plan and its Apply. A state has one owner. Nothing is made twice without
a person's word. Only what was approved runs.
"""

from dataclasses import dataclass

from midplan.proto.v1.runner_pb2 import PlanReply

from ..prerequisites.copies import save_copies
from ..prerequisites.inputs import read_inputs
from ..prerequisites.owners import Owners, release, secret_key
from ..resource.status import Basis, LostState, Offer, StateMark
from ..resource.transitions import Stalled, Waiting
from . import approval
from .requests import state_mark
from .steps import Run

_AT_ONCE = 0.01


async def converge(run: Run, owners: Owners) -> str:
    """Stages the run's result. Returns why the state may lack resources, or "" if it does not."""
    writer, spec, goal = run.writer, run.writer.tf.spec, run.inputs.goal
    basis = await run.init()
    automatic = approval.is_automatic(writer.tf, writer.status, basis)
    describe = not automatic or bool(writer.status.plan.pending or writer.status.lost_state)
    plan = await run.plan(describe=describe)
    seen = state_mark(plan.state)
    known = writer.status.state
    if writer.tf.deleting and known and seen.has_moved_from(known):
        message = (
            f"Its resources were applied to the state {known}, which is not the state {seen} that "
            "a destroy would use. Set the workspace and the back end to where they are now."
        )
        raise Stalled("StateMoved", message)
    ours = seen.is_in_same_place(known)
    if ours or not spec.only_plans or writer.tf.deleting:
        await owners.require(writer.tf, seen, claim=ours)

    lost = writer.status.lost_state
    if lost and not plan.creates and approval.would_show_the_loss(lost, goal, spec):
        writer.status = writer.next.state_restored()
    doubt = approval.doubt_about(writer.status, seen)
    held_by = doubt if plan.creates and not spec.safe_to_repeat else None
    if held_by and not describe:
        plan = await run.plan(describe=True)

    result = _Result(run, owners, basis, plan, seen)
    if not plan.has_changes:
        await result.nothing_to_do()
    else:
        if run.checks_drift and not doubt:
            writer.warn("DriftDetected", plan.summary)
        await result.apply_if_approved(automatic=automatic and not held_by, held_by=held_by)
    return doubt.message if doubt else ""


@dataclass(frozen=True)
class _Result:
    run: Run
    owners: Owners
    basis: Basis
    plan: PlanReply
    seen: StateMark

    async def nothing_to_do(self) -> None:
        run, writer, goal = self.run, self.run.writer, self.run.inputs.goal
        owns = not writer.tf.spec.only_plans and await self._take_state()
        if owns and approval.may_stand_for_applied(writer.tf, writer.status, self.basis):
            await self._note_as_applied()
        outputs = await run.publisher.write_outputs(
            writer, self.plan.outputs, destroyed=goal.destroy
        )
        reason = "NoDrift" if run.checks_drift else "TerraformPlannedNoChanges"
        message = f"No changes at {goal.revision}"
        writer.status = writer.next.converged(goal, reason, message, outputs)

    async def apply_if_approved(self, *, automatic: bool, held_by: LostState | None) -> None:
        """The saved plan never leaves its pod. After a manual approval a fresh runner plans again,
        and gets the approved ID only if it would do the same things to the same state."""
        run, writer, spec = self.run, self.run.writer, self.run.writer.tf.spec
        offer, summary = self._offer(), f"{self.plan.summary}."
        if self.plan.readable and spec.store_readable_plan != "none":
            name = await run.publisher.write_plan(writer, offer.id, self.plan.readable)
            summary += f" The plan is in the ConfigMap {name}."
        if not automatic and (spec.approve_plan != offer.id or spec.plan_only):
            self._wait(offer, summary, held_by)
            return
        await self._require_unchanged(environment_too=not spec.applies_unasked)
        if await self._take_state():
            await self._note_as_applied()
        if self.plan.creates:
            writer.stage(lost_state=None)
        await run.apply(offer.id)

    def _offer(self) -> Offer:
        run, writer, goal = self.run, self.run.writer, self.run.inputs.goal
        image = writer.tf.spec.runner_pod_template.spec.image or run.pods.options.image
        facts = self.plan.changes_digest, self.basis.wire(), image, goal.destroy
        digest = run.inputs.keys.digest(writer.tf.uid, facts, writer.status.applies)
        return Offer(id=f"plan-{digest[:16]}", revision=goal.revision, basis=self.basis)

    def _wait(self, offer: Offer, summary: str, held_by: LostState | None) -> None:
        writer, goal = self.run.writer, self.run.inputs.goal
        tf, warning = writer.tf, f" {held_by.message}" if held_by else ""
        hint = approval.why_not_approved(tf, writer.status, offer)
        if tf.spec.plan_only:
            message = f"Planned: {summary} It is not applied, since planOnly is set.{warning}"
            writer.status = writer.next.awaiting_approval(goal, offer, message)
        elif tf.spec.approve_plan == "disable" and not tf.deleting:
            message = f"Drift: {summary} It is left alone, since approvePlan is disable.{warning}"
            writer.status = writer.next.drift_reported(goal, message)
        elif held_by:
            message = (
                f"{held_by.message} The next plan may make them a second time: {summary} Restore "
                "the state or import them, and then ask for a reconcile. Or, to apply this plan "
                f'as it is, set approvePlan: "{offer.id}".{hint}'
            )
            writer.status = writer.next.awaiting_approval(goal, offer, message, held_by.reason)
            writer.warn("ApprovalNeeded", message)
        else:
            message = (
                f'Waiting for approval: {summary} Set approvePlan: "{offer.id}" to apply it.{hint}'
            )
            writer.status = writer.next.awaiting_approval(goal, offer, message)
            writer.event("TerraformPlannedWithChanges", message)

    async def _require_unchanged(self, *, environment_too: bool) -> None:
        """An edit during the Plan stops its Apply, be it to the spec or to what that refers to."""
        run, inputs = self.run, self.run.inputs
        await run.writer.write(same_spec=True)
        now = await read_inputs(run.kube, run.writer.tf, inputs.keys)
        expected = inputs.basis
        if not environment_too:  # Credentials may be rotated more often than a Plan can finish.
            expected = expected.replace(environment=now.basis.environment)
        if now.basis != expected or not await run.has_same_module(now.source):
            message = "The source or another input changed during the Plan, so it plans again."
            run.writer.event("InputsChanged", message)
            raise Waiting("InputsChanged", message, _AT_ONCE, in_run=True)

    async def _take_state(self) -> bool:
        """Makes the state this object's own. Returns False if it goes on remembering another."""
        writer, seen = self.run.writer, self.seen
        tf, known = writer.tf, writer.status.state
        # An empty state that stays empty is no sign that the known one's resources have gone.
        stays_empty = not seen.has_resources and not self.plan.creates
        if known and known.lineage and stays_empty and seen.is_behind(known):
            return False
        await self.owners.require(tf, seen, claim=True)
        if (old := secret_key(tf, known)) and old != secret_key(tf, seen):
            await release(self.run.kube, old, tf.metadata.name)
        # An Apply that fails halfway leaves resources, and no reply to say so.
        filling = self.plan.creates and bool(seen.lineage)
        writer.stage(state=seen.replace(has_resources=seen.has_resources or filling))
        return True

    async def _note_as_applied(self) -> None:
        await save_copies(self.run.kube, self.run.writer, self.run.inputs.used)
        self.run.writer.stage(applied=self.basis)
