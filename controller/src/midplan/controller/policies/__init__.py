"""The preset policies, and the Policy that a user's settings add up to."""

import os
from importlib import resources
from pathlib import Path

from midplan.base.documents import Document, parse, read_text
from midplan.base.errors import UsageError, suggest
from midplan.link import Policy
from midplan.lint.findings import Service
from midplan.lint.service_config import normalise, repair_deadlines, with_wait_for_ready
from midplan.proto.v1 import runner_pb2

__all__ = ["PRESETS", "RUNNER", "resolve"]

PRESETS: tuple[str, ...] = ("incident", "fail-fast", "keepalive", "hardened")

_DESCRIPTOR = runner_pb2.DESCRIPTOR.services_by_name["Runner"]
RUNNER = Service(
    _DESCRIPTOR.full_name,
    methods=tuple(method.name for method in _DESCRIPTOR.methods),
    not_idempotent=("Apply",),
)


def resolve(
    policy: str, service_config: str | None = None, wait_for_ready: bool | None = None
) -> Policy:
    """`policy` is a preset or a path, and `service_config` is JSON or a path. Raises UsageError."""
    document = _policy_document(policy)
    chosen = document.validate(Policy)
    if service_config and service_config.strip():
        override = _service_config_document(service_config.strip())
        config = normalise(override.value, RUNNER, override)
    else:
        config = normalise(chosen.service_config, RUNNER, document, at=("serviceConfig",))
    if wait_for_ready is not None:
        config = with_wait_for_ready(config, RUNNER, wait_for_ready)
    deadlines, findings = repair_deadlines(chosen.deadlines, RUNNER)
    if findings:
        raise document.error(findings[0].path, findings[0].message)
    return chosen.model_copy(update={"service_config": config, "deadlines": deadlines})


def _policy_document(policy: str) -> Document:
    if (preset := policy.strip().casefold()) in PRESETS:
        return parse(_preset_text(preset), f"{preset}.yaml")
    # os.path answers False where pathlib would raise, as for a name that is too long.
    if os.sep in policy or Path(policy).suffix or os.path.exists(policy):  # noqa: PTH110
        return parse(read_text(policy), policy)
    hint = suggest(policy, PRESETS)
    raise UsageError(f"unknown policy {policy[:80]!r}: it is no preset and no file. {hint}")


def _preset_text(name: str) -> str:
    """The link's preset, for the runner's service. Only `hardened` treats its methods apart."""
    if name == "hardened":
        return (resources.files(__name__) / "hardened.yaml").read_text(encoding="utf-8")
    (entry,) = Policy.preset(name).service_config["methodConfig"]
    config = {"methodConfig": [{**entry, "name": [{"service": RUNNER.name}]}]}
    return Policy.preset(name, service_config=config).to_yaml()


def _service_config_document(setting: str) -> Document:
    if setting.startswith(("{", "[")):
        return parse(setting, "MIDPLAN_SERVICE_CONFIG")
    try:
        return parse(read_text(setting), setting)
    except UsageError as error:
        raise UsageError(f"MIDPLAN_SERVICE_CONFIG: {error}") from None
