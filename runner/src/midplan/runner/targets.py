"""Refuses a target that matches nothing, which tofu would plan as a success with no changes."""

import re
from collections.abc import Iterable, Iterator

from midplan.runner.failures import bad_input
from midplan.runner.plan import Json
from midplan.runner.state import instances

_KEY = re.compile(r'\[(?:"(?:[^"\\]|\\.)*"|\d+)\]')
_STEP = re.compile(rf"{_KEY.pattern}|[^.\[]+")


def check_targets(targets: Iterable[str], plan: Json, state: Json) -> None:
    existing = [change["address"] for change in plan.get("resource_changes", [])]
    existing += [address for address, _ in instances(state)]
    # An address is matched by itself, and by each module or resource that contains it.
    matches = {address[: step.end()] for address in existing for step in _STEP.finditer(address)}
    declared = set(_declared(plan["configuration"]["root_module"]))
    for target in map(str.strip, targets):
        # The plan does not list the instances of a data source.
        name = _KEY.sub("", target) if "data" in _STEP.findall(target) else target
        if target not in matches and name not in declared:
            raise bad_input(
                f"the target {target[:200]!r} matches nothing in the module or in its state. "
                "Correct it in spec.targets, or remove it"
            )


def _declared(module: Json, prefix: str = "") -> Iterator[str]:
    for resource in module.get("resources", []):
        yield prefix + resource["address"]
    for name, call in module.get("module_calls", {}).items():
        yield f"{prefix}module.{name}"
        yield from _declared(call.get("module", {}), f"{prefix}module.{name}.")
