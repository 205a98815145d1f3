"""Hides the values that a plan takes out of the state.

One of them may have come from a Secret that has since been changed or is no longer read. Nothing
tells it from the others then, so all are hidden, unless the module or the plan still has them.
"""

import re
from collections.abc import Iterator, Set

from midplan.runner.plan import Json, all_changes
from midplan.runner.redaction import MARK, secrets_in_value, spellings_of

_QUOTED_OR_NUMBER = re.compile(r'(?<!\\)"((?:[^"\\\n]|\\.)*)"|(?<=[=-] )(-?\d[\d.]*)(?=,?$| ->)')


def only_in_state(plan: Json, updates_too: bool) -> set[str]:
    """Returns the old values of what is destroyed or replaced, and each of their lines."""
    changes = all_changes(plan)
    leaving = [each for each in changes if updates_too or "delete" in each["actions"]]
    old = [_without_id(change.get("before")) for change in leaving]
    names = [resource.get("index") for resource in plan.get("resource_changes", [])]
    known = [change.get("after") for change in changes]
    known += [plan.get("configuration"), plan.get("variables"), names]
    return set(_values(old)) - set(_values(known))


def hide_in_text(shown: str, old_values: Set[str]) -> str:
    """Looks each value of `tofu show` up, because a search for thousands would be too slow."""
    hidden = {spelling for value in old_values for spelling in spellings_of(value)}

    def hide_value(match: re.Match[str]) -> str:
        if match[1] in hidden:
            return f'"{MARK}"'
        return MARK if match[2] in hidden else match[0]

    def hide(line: str) -> str:
        text = line.strip()
        for value in text, text.removeprefix("- ").lstrip():  # It may be a line of a heredoc.
            if value in hidden and any(map(str.isalnum, value)):
                return line.replace(value, MARK)
        return _QUOTED_OR_NUMBER.sub(hide_value, line)

    return "\n".join(map(hide, shown.split("\n"))) if hidden else shown


def _without_id(before: object) -> object:
    """A person needs the ID to know what is destroyed, and tofu logs it in any case."""
    return before | {"id": None} if isinstance(before, dict) else before


def _values(value: object) -> Iterator[str]:
    for text in secrets_in_value(value):
        yield from filter(None, (text, *map(str.strip, text.splitlines())))
