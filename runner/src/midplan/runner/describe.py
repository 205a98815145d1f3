"""Describes a saved plan twice: as a digest to approve, and as text for the approver."""

import hashlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from midplan.runner import exact_json
from midplan.runner.failures import cut
from midplan.runner.jobs import in_thread
from midplan.runner.redaction import Redactor, secrets_in_value
from midplan.runner.tofu import Tofu

_READABLE_BYTES = 512 * 1024


async def describe(tofu: Tofu) -> tuple[str, str]:
    plan = await in_thread(exact_json.loads, await tofu.show_plan("-json"))
    state = await in_thread(_planned_state, tofu.files.plan)
    if state is None:
        state = await tofu.pull_state()
    digest = await in_thread(_digest, plan, state)
    return digest, await in_thread(_readable, await tofu.show_plan(), plan, tofu.redactor)


def _planned_state(plan: Path) -> bytes | None:
    """The state that the plan was made against. None if the plan is encrypted."""
    try:
        with zipfile.ZipFile(plan) as archive:
            return archive.read("tfstate")
    except (zipfile.BadZipFile, KeyError):
        return None


def _digest(plan: dict[str, Any], state_text: bytes) -> str:
    # What stays as it is does not count: a refreshed timestamp must not void an approval.
    state = exact_json.loads(state_text.strip() or b"{}")
    resources = [
        exact_json.dumps(resource)
        for resource in plan.get("resource_changes", [])
        if _acts(resource["change"]) or "previous_address" in resource
    ]
    outputs = {name: c for name, c in plan.get("output_changes", {}).items() if _acts(c)}
    facts = [state.get("lineage"), state.get("serial"), sorted(resources), outputs]
    return "sha256:" + hashlib.sha256(exact_json.dumps(facts).encode()).hexdigest()


def _acts(change: dict[str, Any]) -> bool:
    return change["actions"] != ["no-op"] or "importing" in change


def _readable(text: bytes, plan: dict[str, Any], redactor: Redactor) -> str:
    changes = [resource["change"] for resource in plan.get("resource_changes", [])]
    changes += plan.get("output_changes", {}).values()
    former = [
        secret
        for change in changes
        for secret in _former_secrets(change.get("before"), change.get("after"), redactor)
    ]
    return cut(redactor.including(former).redact(text.decode(errors="replace")), _READABLE_BYTES)


def _former_secrets(before: object, after: object, redactor: Redactor) -> Iterator[str]:
    """What a secret replaces. A plan that rotates a password would otherwise show the old one."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before.keys() & after.keys():
            yield from _former_secrets(before[key], after[key], redactor)
    elif isinstance(before, list) and isinstance(after, list):
        for old, new in zip(before, after, strict=False):
            yield from _former_secrets(old, new, redactor)
    elif before != after and any(map(redactor.finds, secrets_in_value(after))):
        yield from secrets_in_value(before)
