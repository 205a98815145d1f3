"""Whether a plan may be applied, as pure functions. Otherwise they say what a person can do."""

from ..resource.spec import Spec
from ..resource.status import Basis, Goal, LostState, Offer, StateMark, Status, Terraform


def doubt_about(status: Status, seen: StateMark) -> LostState | None:
    """Says why `seen`, the state that a plan was made against, may lack resources that exist."""
    known = status.state
    if known is None or not seen.is_behind(known):
        return status.lost_state
    if known.secret != seen.secret:
        what = f"The state was {known}, and is now {seen}"
    elif known.lineage == seen.lineage:
        what = f"The state {known} is an older copy, with serial {seen.serial} for {known.serial}"
    else:
        what = f"The state {known} is gone, or the workspace or the back end has changed"
    message = f"{what}, so it may lack resources that this object made."
    return LostState(reason="StateLost", message=message)


def would_show_the_loss(lost: LostState, goal: Goal, spec: Spec) -> bool:
    """Whether a plan for this goal would want to create whatever the lost Apply had made."""
    if lost.inputs:
        return lost.inputs == goal.inputs
    return not goal.destroy and not spec.targets  # That Apply's inputs are not known.


def is_automatic(tf: Terraform, status: Status, basis: Basis) -> bool:
    """A deletion approves a destroy, but only by what was itself approved and applied."""
    if tf.spec.plan_only:
        return False
    return tf.spec.applies_unasked or (tf.deleting and status.applied == basis)


def may_stand_for_applied(tf: Terraform, status: Status, basis: Basis) -> bool:
    """Whether inputs whose plan has no changes may be used for a later destroy, unapproved.

    An edit that adds a destroy provisioner changes nothing in a plan, so only the variables may
    differ. They hold the credentials that the destroy will need.
    """
    if tf.spec.applies_unasked or (applied := status.applied) is None:
        return True
    return applied.replace(variables=basis.variables) == basis


def why_not_approved(tf: Terraform, status: Status, offer: Offer) -> str:
    """Says why the approval in the spec is not for this plan. It is "" if there is none."""
    given = tf.spec.approve_plan
    if tf.deleting and not any(each.id == given for each in status.offers):
        return " The destroy needs approval, because its inputs are not those last applied."
    if given in ("", "auto"):
        return ""
    if given == status.plan.last_applied:
        return f" {given} has been applied already."
    if (approved := next((each for each in status.offers if each.id == given), None)) is None:
        return f" {given[:64]!r} is not this plan's ID, nor auto or disable."
    if approved.basis.module != offer.basis.module and approved.revision != offer.revision:
        return (
            f" {given} was for {approved.revision}, and the source changed in files that the "
            "module uses. If storing the approval changed them, keep it outside the module's "
            "folder, or change only the approvePlan line."
        )
    if approved.basis.environment != offer.basis.environment:
        return f" {given} was for a runner with another environment, image or account."
    if approved.basis != offer.basis:
        return f" {given} was for other variables, files, providers or back-end settings."
    return f" {given} was for other changes, or for the state as it was then."
