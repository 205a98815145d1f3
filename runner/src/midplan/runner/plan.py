"""Reads the JSON form of a saved plan: what it changes, and the digest that a person approves."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

from midplan.runner import exact_json

Json = dict[str, Any]


@dataclass(frozen=True)
class Changes:
    any: bool
    creates: bool
    planned: str
    """The summary before an Apply, such as "1 to add, 0 to change, 0 to destroy"."""
    applied: str
    """The same summary in the past tense."""


def summarize(plan: Json) -> Changes:
    resources, outputs = resource_changes(plan), output_changes(plan)
    # A replacement has two actions, so it counts twice, as it does in tofu's own summary.
    actions = Counter(action for each in resources for action in each["change"]["actions"])
    imports = sum("importing" in each["change"] for each in resources)
    moves = sum("previous_address" in each for each in resources)
    counts = _usual_counts(actions["create"], actions["update"], actions["delete"])
    optional = [
        (imports, "to import", "imported"),
        (moves, "to move", "moved"),
        (actions["forget"], "to forget", "forgotten"),
    ]
    # Reads and outputs accompany most plans, so they are named only when nothing else changes.
    if not any(count for count, _, _ in counts + optional):
        noun = "output" if len(outputs) == 1 else "outputs"
        optional = [
            (actions["read"], "to read", "read"),
            (len(outputs), f"{noun} to change", f"{noun} changed"),
        ]
    counts += [row for row in optional if row[0]]
    return _changes(counts, has_changes=bool(resources or outputs))


def summarize_counts(summary: Json) -> Changes | None:
    """Reads the summary that `tofu plan -json` prints. Returns None if that may not be all."""
    counts = summary["add"], summary["change"], summary["remove"]
    if summary.get("forget") or not any(counts):
        return None
    return _changes(_usual_counts(*counts), has_changes=True)


def _usual_counts(add: int, change: int, destroy: int) -> list[tuple[int, str, str]]:
    return [
        (add, "to add", "added"),
        (change, "to change", "changed"),
        (destroy, "to destroy", "destroyed"),
    ]


def _changes(counts: list[tuple[int, str, str]], *, has_changes: bool) -> Changes:
    return Changes(
        any=has_changes,
        creates=counts[0][0] > 0,
        planned=", ".join(f"{count} {future}" for count, future, _ in counts),
        applied=", ".join(f"{count} {past}" for count, _, past in counts),
    )


def changes_digest(plan: Json, state: Json) -> str:
    """Approvals wait across upgrades, so the same plan must keep the same digest.

    Unchanged resources are left out, so that a refreshed timestamp does not void an approval.
    """
    resources = sorted(
        exact_json.dumps(resource)
        for resource in plan.get("resource_changes", [])
        if _is_affected(resource)
    )
    facts = [state.get("lineage"), state.get("serial"), resources, output_changes(plan)]
    return "sha256:" + hashlib.sha256(exact_json.dumps(facts).encode()).hexdigest()


def resource_changes(plan: Json) -> list[Json]:
    # tofu 1.11 can list ephemeral resources among the changes, though no state ever holds one.
    return [
        resource
        for resource in plan.get("resource_changes", [])
        if _is_affected(resource) and resource["mode"] != "ephemeral"
    ]


def output_changes(plan: Json) -> dict[str, Json]:
    outputs = plan.get("output_changes", {})
    return {name: change for name, change in outputs.items() if change["actions"] != ["no-op"]}


def all_changes(plan: Json) -> list[Json]:
    """Returns the `change` of every resource and output, including those that change nothing."""
    resources = [resource["change"] for resource in plan.get("resource_changes", [])]
    return [*resources, *plan.get("output_changes", {}).values()]


def _is_affected(resource: Json) -> bool:
    # Every plan reads a check block's data source again, and the answer may differ each time.
    if resource.get("action_reason") == "read_because_check_nested":
        return False
    change = resource["change"]
    return change["actions"] != ["no-op"] or "importing" in change or "previous_address" in resource
