"""What a checker reports."""

from dataclasses import dataclass
from typing import Literal, get_args

Verdict = Literal[
    "skipped",
    "unsafe",
    "wedged",
    "stuck",
    "late",
    "gave-up",
    "inconclusive",
    "recovered",
    "survived",
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
"""A run gets the first of these that a finding calls for."""
GOOD: tuple[Verdict, ...] = ("survived", "recovered")


@dataclass(frozen=True)
class Finding:
    verdict: Verdict | None
    """None if the finding is only shown."""
    text: str
    timed: bool = False
    """True if it rests on how long something took. It then counts only if a replay repeats it."""
    transient: bool = False
    """True if it may go away by itself, so a step is given time to settle before it is recorded."""
    cause: str = ""
    """Says what went wrong, in words that are the same in every trial in which that does."""


def broke(
    invariant: str, text: str, *, timed: bool = False, transient: bool = False, cause: str = ""
) -> Finding:
    cause = cause or f"It breaks {invariant}"
    return Finding("unsafe", f"Broke {invariant}: {text}.", timed, transient, cause)
