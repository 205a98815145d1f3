"""The part of kubectl's JSONPath that picks values: fields, indexes, `*` and equality filters."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_STEP = re.compile(
    r"""\.(?P<field>(?:\\\.|[^.\[\]\s=!()])+)
    | \[(?P<index>-?\d{1,9})\]
    | \[(?P<all>\*)\]
    | \['(?P<quoted>[^']+)'\]
    | \[\?\(\s*@(?P<path>[^\s=!<>?]+)\s*(?P<test>==|!=)\s*(?P<value>"[^"]*"|'[^']*'|[\w.-]+)\s*\)\]
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class JsonPath:
    steps: tuple[re.Match[str], ...] = ()
    dotted: str = ""
    """A path with no escapes, in which a dot either parts two keys or belongs to one."""

    @classmethod
    def parse(cls, text: str) -> "JsonPath":
        """Parses a path that has no braces, such as `.status.phase`, or raises ValueError."""
        text = text.strip().removeprefix("$")
        text, steps = text if text.startswith((".", "[")) else f".{text}", []
        while text:
            if not (step := _STEP.match(text)):
                raise ValueError(
                    f"cannot read the JSONPath at {text[:40]!r}. Use fields, [0], [*] and "
                    'filters such as [?(@.type=="Ready")]'
                )
            if step["path"]:
                cls.parse(step["path"])
            steps.append(step)
            text = text[step.end() :]
        return cls(tuple(steps))

    def find(self, document: Any) -> list[Any]:
        found = list(_follow(document, self.dotted)) if self.dotted else [document]
        for step in self.steps:
            found = [child for value in found for child in _children(value, step)]
        return found


def as_text(value: Any) -> str:
    """Returns the text by which kubectl compares a value."""
    return value if isinstance(value, str) else json.dumps(value)


def _follow(value: Any, path: str) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        if key == path:
            yield value[key]
        elif path.startswith(f"{key}."):
            yield from _follow(value[key], path[len(key) + 1 :])


def _children(value: Any, step: re.Match[str]) -> Iterator[Any]:
    name = (step["field"] or step["quoted"] or "").replace("\\.", ".")
    if isinstance(value, dict):
        if name == "*":
            yield from value.values()
        elif name and name in value:
            yield value[name]
    elif isinstance(value, list):
        if step["all"] or name == "*":
            yield from value
        elif step["index"] and -len(value) <= int(step["index"]) < len(value):
            yield value[int(step["index"])]
        elif step["path"]:
            path, wanted = JsonPath.parse(step["path"]), step["value"].strip("\"'")
            for item in value:
                found = [as_text(each) for each in path.find(item)]
                if found and (found == [wanted]) == (step["test"] == "=="):
                    yield item
