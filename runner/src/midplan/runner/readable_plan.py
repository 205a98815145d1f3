"""Renders a saved plan for a person to approve: with no secrets, and small enough for a ConfigMap.

A plan that is too long loses values, never changes. Secrets are redacted before anything is
shortened, because half of a secret would no longer be recognised.
"""

import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import cache
from typing import Any

from midplan.runner import exact_json
from midplan.runner.failures import shorten
from midplan.runner.plan import Json, all_changes, output_changes, resource_changes, summarize
from midplan.runner.redaction import MARK, Redactor, secrets_in_value

_LIMIT_BYTES = 512 * 1024
# The bare list of changes may go past the limit, up to nearly all that a ConfigMap holds.
_LIST_LIMIT_BYTES = 960 * 1024
_VALUE_BYTES = 200
_SENSITIVE = "(sensitive value)"
_SHORTENED = "This plan is over 512 KiB, so values are shortened or left out. No change is missing."
_TOO_LONG = (
    "This plan has too many changes to list in 960 KiB, so none is shown. "
    "Split the module, or plan a part of it with `targets`."
)
_SECTION_START = re.compile(r"(?<=\n\n)(?=  # |Plan: |Changes to Outputs:)")


@dataclass(frozen=True)
class ReadablePlan:
    text: str
    shortened: bool = False


def as_text(shown: str, plan: Json, redactor: Redactor) -> ReadablePlan:
    """`shown` is what `tofu show` printed for the plan."""
    redactor = _with_former_secrets(redactor, plan)
    text = redactor.redact(shown)
    if _size(text) <= _LIMIT_BYTES:
        return ReadablePlan(text)
    changes = redactor.redact("\n".join(_list_changes(plan)))
    heading = f"{_SHORTENED}\n\nPlan: {summarize(plan).planned}.\n\n{changes}\n"
    if _size(heading) > _LIST_LIMIT_BYTES:
        return ReadablePlan(_TOO_LONG, shortened=True)
    details = _shorten_sections(text, _LIMIT_BYTES - _size(heading))
    return ReadablePlan(heading + details, shortened=True)


def as_json(plan: Json, redactor: Redactor, old_values: Set[str]) -> ReadablePlan:
    """Keeps only the changes. The variables, configuration and prior state hold secrets."""
    hide = _hider(plan, _with_former_secrets(redactor, plan), old_values)
    resources = [
        {key: _map_text(value, hide) for key, value in resource.items() if key != "change"}
        | {"change": _hide_values(resource["change"], hide)}
        for resource in resource_changes(plan)
    ]
    outputs = {name: _hide_values(change, hide) for name, change in output_changes(plan).items()}
    document = {key: plan[key] for key in ("format_version", "terraform_version")}
    document |= {"resource_changes": resources, "output_changes": outputs}
    if _size(text := exact_json.dumps(document)) <= _LIMIT_BYTES:
        return ReadablePlan(text)
    return ReadablePlan(_shorten_json(document), shortened=True)


def _with_former_secrets(redactor: Redactor, plan: Json) -> Redactor:
    """A plan that rotates a password would otherwise show the old one."""

    def replaced(before: object, after: object) -> Iterator[str]:
        if isinstance(before, dict) and isinstance(after, dict):
            for key in before.keys() & after.keys():
                yield from replaced(before[key], after[key])
        elif isinstance(before, list) and isinstance(after, list):
            for old, new in zip(before, after, strict=False):
                yield from replaced(old, new)
        elif before not in (None, after) and any(map(redactor.finds, secrets_in_value(after))):
            yield from secrets_in_value(before)

    return redactor.including(
        secret
        for change in all_changes(plan)
        for secret in replaced(change.get("before"), change.get("after"))
    )


def _list_changes(plan: Json) -> Iterator[str]:
    for resource in resource_changes(plan):
        actions = [action for action in resource["change"]["actions"] if action != "no-op"]
        address = resource["address"]
        if "importing" in resource["change"]:
            actions.insert(0, "import")
        if "previous_address" in resource:
            actions.insert(0, "move")
            address += f" (from {resource['previous_address']})"
        if "deposed" in resource:
            address += f" (deposed object {resource['deposed']})"
        yield f"  {', '.join(actions)}: {address}"
    for name, change in output_changes(plan).items():
        yield f"  {', '.join(change['actions'])}: output.{name}"


def _shorten_sections(text: str, room: int) -> str:
    """Shortens long lines, and then the longest resources, until the text fits in `room` bytes."""
    text = "\n".join(shorten(line, _VALUE_BYTES) for line in text.split("\n"))
    sections = _SECTION_START.split(text)
    # Each section gets an equal share, and a small one passes on what it does not need.
    share, sizes = room, sorted(map(_size, sections))
    for index, size in enumerate(sizes):
        share = room // (len(sizes) - index)
        if size > share:
            break
        room -= size
    if share < _VALUE_BYTES:
        return ""
    return "".join(shorten(section, share) for section in sections)


def _shorten_json(document: Json) -> str:
    """Shortens long strings, and then strips the largest changes down to their actions."""
    document["notice"] = _SHORTENED
    resources, outputs = document["resource_changes"], document["output_changes"]
    changes = [*(resource["change"] for resource in resources), *outputs.values()]
    for change in changes:
        for side in change.keys() & {"before", "after"}:
            change[side] = _map_text(change[side], lambda text: shorten(text, _VALUE_BYTES))
    excess = _json_size(document) - _LIMIT_BYTES
    for change in sorted(changes, key=_json_size, reverse=True):
        if excess <= 0:
            break
        excess -= _json_size(change)
        _keep_only(change, {"actions", "importing"})
        excess += _json_size(change)
    if excess > 0:
        for resource in resources:
            _keep_only(resource, {"address", "previous_address", "deposed", "change"})
    text = exact_json.dumps(document)
    return text if _size(text) <= _LIST_LIMIT_BYTES else exact_json.dumps({"notice": _TOO_LONG})


def _keep_only(fields: Json, keys: set[str]) -> None:
    for key in fields.keys() - keys:
        del fields[key]


def _hider(plan: Json, redactor: Redactor, old_values: Set[str]) -> Callable[[str], str]:
    """Providers copy sensitive strings into unmarked attributes, so those are hidden as well."""
    sensitive: set[str] = set()

    def collect(value: object) -> str:
        sensitive.update(text for text in secrets_in_value(value) if len(text) > 2)
        return _SENSITIVE

    for change in all_changes(plan):
        for side in "before", "after":
            _mask(change.get(side), change.get(f"{side}_sensitive"), collect)

    @cache
    def hide(text: str) -> str:
        if text in sensitive:
            return _SENSITIVE
        return MARK if text in old_values else redactor.redact(text)

    return hide


def _hide_values(change: Json, hide: Callable[[str], str]) -> Json:
    change = dict(change)
    # As in `tofu show`, a value that is sensitive on either side is hidden on both.
    for side in change.keys() & {"before", "after"}:
        for marks in change.get("before_sensitive"), change.get("after_sensitive"):
            change[side] = _mask(change[side], marks, lambda _: _SENSITIVE)
    hidden = {key: _map_text(value, hide) for key, value in change.items()}
    return hidden | {"actions": change["actions"]}


def _mask(value: Any, marks: Any, replace: Callable[[object], str]) -> Any:
    """`marks` has the shape of `value`, with `true` in place of each sensitive part."""
    if marks is True and value is not None:
        return replace(value)
    if isinstance(value, dict) and isinstance(marks, dict):
        return {key: _mask(item, marks.get(key), replace) for key, item in value.items()}
    if isinstance(value, list) and isinstance(marks, list):
        marked = [_mask(item, mark, replace) for item, mark in zip(value, marks, strict=False)]
        return marked + value[len(marked) :]
    return value


def _map_text(value: object, change: Callable[[str], str]) -> object:
    """Applies `change` to every string and key. A number that it would change is redacted."""
    match value:
        case str():
            return change(value)
        case exact_json.Number(text) if change(text) != text:
            return MARK
        case dict():
            return {change(key): _map_text(item, change) for key, item in value.items()}
        case list():
            return [_map_text(item, change) for item in value]
        case _:
            return value


def _size(text: str) -> int:
    return len(text.encode())


def _json_size(value: object) -> int:
    return _size(exact_json.dumps(value))
