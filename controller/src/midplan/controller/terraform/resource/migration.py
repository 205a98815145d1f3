"""Converts a status that midplan 0.1.0 stored, once, as its object loads."""

from collections.abc import Callable

from midplan.kube import Json

VERSION = 2
OLD_FIELDS = ("rest",)
"""The CRD keeps these, or the API server would drop them before they could be converted."""


def migrate(raw: Json, digest_of: Callable[[Json], str]) -> Json:
    """Returns the object with a status of this version. `digest_of` gives `Status.digest`."""
    status = dict(raw.get("status") or {})
    if not status or "version" in status:
        return raw
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    ready, apply = conditions.get("Ready", {}), conditions.get("Apply", {})
    # Digests of inputs are now made differently. So a run is due, which records what was applied.
    if rest := status.pop("rest", None):
        status["nextRun"] = rest | {"statusDigest": rest.get("report") or digest_of(status)}
    status["calls"] = [_migrate_call(call, ready) for call in status.get("calls", ())]
    if lost := status.get("lostState"):
        status["lostState"] = lost | {"reason": "StateLost", "inputs": ""}
    elif apply.get("reason") == "ApplyInterrupted" and not _has_open_apply(status):
        message = "An Apply was cut short, so resources that it made may be missing from state."
        status["lostState"] = {"reason": "ApplyInterrupted", "message": message, "inputs": ""}
    return raw | {"status": status | {"version": VERSION, "state": _state_of(raw, status)}}


def _migrate_call(call: Json, ready: Json) -> Json:
    call = dict(call)
    if call.get("goal"):
        call["goal"] = call["goal"] | {"inputs": ""}
    if not call.get("leaseSeconds"):
        call.setdefault("whyNoLease", "its image predates them")
    if call["call"] == "Apply" and ready.get("reason") == "StateNotSaved":
        call.setdefault("unsaved", ready["message"])
    return call


def _has_open_apply(status: Json) -> bool:
    return any(call["call"] == "Apply" and not call.get("stopped") for call in status["calls"])


def _state_of(raw: Json, status: Json) -> Json | None:
    """An object that has applied owns its state, whose lineage the next Plan will tell."""
    spec, metadata = raw["spec"], raw["metadata"]
    only_plans = spec.get("planOnly") or spec.get("approvePlan") == "disable"
    converged = bool(status.get("lastAppliedRevision"))
    if not status.get("applies") and (only_plans or not converged):
        return None
    state: Json = {"hasResources": converged and not status.get("plan", {}).get("isDestroyPlan")}
    backend = spec.get("backendConfig", {})
    elsewhere = backend.get("disable") or backend.get("customConfiguration")
    if not elsewhere and not spec.get("backendConfigsFrom"):
        suffix = backend.get("secretSuffix") or metadata["name"]
        name = f"tfstate-{spec.get('workspace', 'default')}-{suffix}"
        state["secret"] = f"{metadata['namespace']}/{name}"
    return state
