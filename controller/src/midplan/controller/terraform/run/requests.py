"""Converts between the resource's fields and the runner's messages."""

from midplan.base.durations import parse_duration
from midplan.proto.v1 import runner_pb2 as pb

from ..prerequisites.inputs import Inputs
from ..resource.spec import Spec
from ..resource.status import StateMark, Status
from ..resource.transitions import Stalled


def plan_request(
    spec: Spec, status: Status, inputs: Inputs, run_id: str, describe: bool
) -> pb.PlanRequest:
    goal, applied = inputs.goal, status.applied
    # Targets that were checked for an Apply match nothing once they are destroyed.
    checked = goal.destroy and applied is not None and applied.settings == inputs.basis.settings
    # A Plan finds an abandoned lock by failing to take it. So if there may be one to release, the
    # Plan asks for the lock and does not wait for it, whatever the spec says.
    may_unlock = bool(status.calls) or spec.tfstate.force_unlock == "yes"
    return pb.PlanRequest(
        run_id=run_id,
        destroy=goal.destroy,
        describe=describe or spec.store_readable_plan in ("human", "json"),
        hide_old_values=status.secrets_digest != goal.secrets,
        readable_as_json=spec.store_readable_plan == "json",
        want_outputs=spec.write_outputs_to_secret is not None,
        output_selection=_output_selection(spec),
        targets=spec.targets,
        targets_may_be_gone=checked,
        # A destroy locks too, or the state could be deleted under someone else's Apply.
        skip_lock=not (spec.plan.lock or may_unlock or goal.destroy),
        lock_timeout_seconds=0 if may_unlock else parse_duration(spec.tfstate.lock_timeout),
    )


def apply_request(spec: Spec, run_id: str, attach_only: bool) -> pb.ApplyRequest:
    return pb.ApplyRequest(
        run_id=run_id,
        attach_only=attach_only,
        want_outputs=spec.write_outputs_to_secret is not None,
        output_selection=_output_selection(spec),
        parallelism=spec.parallelism,
    )


def require_protocol(runner: pb.Identity) -> None:
    """An older runner would ignore a field in silence, and without `targets` it would apply all."""
    if runner.protocol < pb.PROTOCOL_CURRENT:
        message = "The runner's image is older than the controller. Use one of the same release."
        raise Stalled("RunnerTooOld", message)


def state_mark(state: pb.State) -> StateMark:
    return StateMark(
        secret=state.secret,
        lineage=state.lineage,
        serial=state.serial,
        has_resources=state.has_resources,
    )


def _output_selection(spec: Spec) -> pb.OutputSelection:
    entries = spec.write_outputs_to_secret.outputs if spec.write_outputs_to_secret else ()
    return pb.OutputSelection(names=[entry.partition(":")[0] for entry in entries])
