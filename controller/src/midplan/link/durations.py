"""A duration is a number of seconds in code, and Go's notation, such as `1m30s`, in text."""

import re
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, ValidationInfo

_MILLISECONDS = {"h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_PART = r"([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)"
_MAX_SECONDS = 290 * 365 * 86400


def parse_duration(text: str) -> float:
    if len(text) > 32 or not re.fullmatch(f"({_PART})+", text):
        raise ValueError(f"{text[:40]!r} is not a duration. Write it like 500ms, 30s, 10m or 1h30m")
    parts = re.findall(_PART, text)
    return sum(float(number) * _MILLISECONDS[unit] for number, unit in parts) / 1000


def format_duration(seconds: float) -> str:
    milliseconds = max(round(seconds * 1000), 0)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    hours, milliseconds = divmod(milliseconds, _MILLISECONDS["h"])
    minutes, milliseconds = divmod(milliseconds, _MILLISECONDS["m"])
    parts = {"h": hours, "m": minutes, "s": milliseconds / 1000}
    return "".join(f"{count:.10g}{unit}" for unit, count in parts.items() if count) or "0s"


def _validate(value: object, info: ValidationInfo) -> float:
    if isinstance(value, str):
        value = parse_duration(value)
    elif isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("must be a duration, such as 500ms, 30s or 10m")
    elif "source" in (info.context or ()):  # The value comes from a file.
        raise ValueError(f"{value} has no unit. Write it like {value}s or {value}m")
    if not 0.001 <= value <= _MAX_SECONDS:
        raise ValueError("must be at least 1ms, and under 290 years")
    # Durations are written to the millisecond, and must load back equal.
    return round(value, 3)


Seconds = Annotated[float, BeforeValidator(_validate), PlainSerializer(format_duration)]
