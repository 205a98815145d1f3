"""The parts of a spec that go into the runner's requests, and the features that they need."""

from midplan.base.durations import parse_duration
from midplan.proto.v1 import runner_pb2 as pb

from ..resource.spec import Spec
from ..resource.status import Goal, Status
from ..resource.transitions import Stalled


def plan_request(spec: Spec, status: Status, goal: Goal, run_id: str, auto: bool) -> pb.PlanRequest:
    # A Plan finds an abandoned lock by failing to take it. So if there may be one to release, the
    # Plan asks for the lock and does not wait for it, whatever the spec says.
    may_unlock = bool(status.calls) or spec.tfstate.force_unlock == "yes"
    return pb.PlanRequest(
        run_id=run_id,
        destroy=goal.destroy,
        describe=not auto or spec.store_readable_plan in ("human", "json"),
        readable_as_json=spec.store_readable_plan == "json",
        want_outputs=spec.write_outputs_to_secret is not None,
        output_selection=_output_selection(spec),
        targets=spec.targets,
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


def require_features(spec: Spec, runner: pb.Identity) -> None:
    """An older runner would ignore a field in silence, and without `targets` it would apply all."""
    needs = {
        "upgradeOnInit": (spec.upgrade_on_init, pb.FEATURE_UPGRADE),
        "tfVarsFiles": (spec.tf_vars_files, pb.FEATURE_VAR_FILES),
        "backendConfigsFrom": (spec.backend_configs_from, pb.FEATURE_BACKEND_SETTINGS),
        "fileMappings": (spec.file_mappings, pb.FEATURE_MAPPED_FILES),
        "targets": (spec.targets, pb.FEATURE_TARGETS),
        "plan.lock": (not spec.plan.lock, pb.FEATURE_SKIP_LOCK),
        "tfstate.lockTimeout": (parse_duration(spec.tfstate.lock_timeout), pb.FEATURE_LOCK_TIMEOUT),
        "storeReadablePlan": (spec.store_readable_plan == "json", pb.FEATURE_JSON_PLAN),
        "parallelism": (spec.parallelism, pb.FEATURE_PARALLELISM),
    }
    for field, (is_set, feature) in needs.items():
        if is_set and feature not in runner.features:
            message = f"The runner's image is too old for spec.{field}. Use a newer image."
            raise Stalled("RunnerTooOld", message)


def _output_selection(spec: Spec) -> pb.OutputSelection:
    entries = spec.write_outputs_to_secret.outputs if spec.write_outputs_to_secret else ()
    return pb.OutputSelection(names=[entry.partition(":")[0] for entry in entries])
