"""References such as `${{ .network.id }}`, in `values` and `healthChecks`.

tofu-controller treats these fields as Go templates. Only their references to values are supported.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .transitions import Stalled

_ACTION = re.compile(r"\$\{\{(.*?)(\}\}|\Z)", re.DOTALL)
_REFERENCE = re.compile(r"\s*((?:\.[\w-]+)+)\s*")


class MissingValue(Exception):
    """The argument is the reference that leads nowhere."""


def render(template: Any, data: Mapping[str, Any], used: list[str]) -> Any:
    """Replaces the references in each string of a JSON value, and adds their text to `used`.

    Text is only ever put inside a string, so a quote in a Secret cannot change the structure.
    """

    def replace(action: re.Match[str]) -> str:
        used.append(_look_up(_reference_in(action), data))
        return used[-1]

    if isinstance(template, dict):
        return {render(key, data, used): render(item, data, used) for key, item in template.items()}
    if isinstance(template, list):
        return [render(item, data, used) for item in template]
    return _ACTION.sub(replace, template) if isinstance(template, str) else template


def references_in(template: Any) -> Iterator[list[str]]:
    """Yields the names in each reference of a JSON value, such as ["network", "id"]."""
    if isinstance(template, dict):
        yield from references_in([*template, *template.values()])
    elif isinstance(template, list):
        for item in template:
            yield from references_in(item)
    elif isinstance(template, str):
        yield from (_reference_in(action).split(".")[1:] for action in _ACTION.finditer(template))


def check_syntax(template: str) -> None:
    for action in _ACTION.finditer(template):
        _reference_in(action)


def _reference_in(action: re.Match[str]) -> str:
    reference = _REFERENCE.fullmatch(action[1])
    if not reference or not action[2]:
        message = f"{action[0][:80]} is not supported. Write only references: ${{{{ .name }}}}."
        raise Stalled("InvalidTemplate", message)
    return reference[1]


def _look_up(reference: str, value: Any) -> str:
    for name in reference.split(".")[1:]:
        try:
            # An output that is an object is stored as JSON, and a reference can reach into it.
            value = (json.loads(value) if isinstance(value, str) else value)[name]
        except (LookupError, TypeError, ValueError):
            raise MissingValue(reference) from None
    return value if isinstance(value, str) else json.dumps(value)
