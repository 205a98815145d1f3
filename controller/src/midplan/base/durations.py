"""Converts between seconds, which the code uses, and Go durations such as `1m30s`."""

import re
from datetime import timedelta

import durationpy

PATTERN = r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$"


def parse_duration(text: str) -> float:
    """Returns seconds. It raises ValueError, so that it can serve as a pydantic validator."""
    if len(text) > 32 or not re.fullmatch(PATTERN, text):
        raise ValueError(f"{text[:40]!r} is not a duration. Write it like 500ms, 30s, 10m or 1h30m")
    try:
        return durationpy.from_str(text).total_seconds()
    except (durationpy.DurationError, OverflowError):
        raise ValueError(f"{text} is too long a duration. Use one under 290 years") from None


def format_duration(seconds: float) -> str:
    text = durationpy.to_str(timedelta(milliseconds=round(seconds * 1000)))
    return "0s" if text == "0" else text
