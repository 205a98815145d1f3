"""The wording that every form of the report shares."""

import re
from dataclasses import dataclass

from midplan.testbed.timeline import Recording
from midplan.testbed.verdict import Verdict

# Terminal escapes, what XML forbids, what UTF-8 cannot encode, and what reorders a line.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


@dataclass(frozen=True)
class Look:
    sign: str
    """Tells verdicts apart where there is no colour."""
    colour: str
    meaning: str


LOOKS: dict[Verdict, Look] = {
    "survived": Look("✓", "green", "The same run finished."),
    "recovered": Look("↻", "green", "The call failed in time, and a new pod reached Ready."),
    "wedged": Look("✗", "red", "The call is still pending after the bound, and a nudge is lost."),
    "stuck": Look("■", "red", "The call failed, but Ready never came."),
    "unsafe": Look("!", "red", "An invariant broke."),
    "inconclusive": Look("?", "yellow", "The run proves nothing. It is never a pass."),
    "skipped": Look("-", "default", "The fault cannot be made on this cluster or target."),
}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def title(run: Recording) -> str:
    return f"{run.policy} + {run.fault} at {run.at}"


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = 2 if value < 1 else 1 if value < 100 else 0
    return f"{value:.{decimals}f}s"


def timers(run: Recording) -> list[tuple[str, str]]:
    return [(name, f"{value:g}s") for name, value in [*run.timers.items(), ("bound", run.bound)]]
