"""JSON that keeps every digit: tofu's numbers are far more precise than a float."""

import json
from dataclasses import dataclass
from typing import Any, NoReturn


@dataclass(frozen=True)
class Number:
    text: str


def loads(text: str | bytes) -> Any:
    return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=_refuse)


def dumps(value: object) -> str:
    """Compact, with sorted keys: equal values give equal text."""
    match value:
        case Number(text):
            return text
        case dict():
            pairs = (f"{dumps(key)}:{dumps(value[key])}" for key in sorted(value))
            return "{" + ",".join(pairs) + "}"
        case list():
            return "[" + ",".join(map(dumps, value)) + "]"
        case _:
            return json.dumps(value, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
