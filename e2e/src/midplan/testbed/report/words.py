"""The wording that every form of the report shares."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from midplan.base.durations import format_duration
from midplan.testbed.verdict.advice import LESSONS
from midplan.testbed.verdict.outcome import Outcome, Verdict
from midplan.testbed.verdict.timeline import Recording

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
    "late": Look("…", "red", "It is not wedged, but it reacted only after the bound."),
    "gave-up": Look("↓", "red", "It did not try again, and the resource says so."),
    "wedged": Look("✗", "red", "The call is still pending after the bound, and a nudge is lost."),
    "stuck": Look("■", "red", "No call is seen to be pending, but Ready never came."),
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


def notice(outcome: Outcome) -> str:
    """The time to notice under the operator's own timers, or nothing if it is not known."""
    if (value := outcome.recording.notice_seconds) is None:
        return ""
    return seconds(value) if value < 100 else format_duration(round(value))


def gaps(outcomes: Sequence[Outcome]) -> list[str]:
    """What these runs leave untested or unchecked, with the operators that each is true of."""
    rows: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        rows.setdefault(outcome.recording.policy, []).append(outcome)
    found: dict[tuple[str, str], dict[str, None]] = {}
    for name, row in rows.items():
        for gap in _gaps(row):
            found.setdefault(gap, {})[name] = None
    return [f"{kind} ({', '.join(names)}): {text}" for (kind, text), names in found.items()]


def _gaps(row: Sequence[Outcome]) -> list[tuple[str, str]]:
    asked = {each.recording.fault for each in row}
    left_out = ", ".join(fault for fault in LESSONS if fault not in asked)
    skipped = (" ".join(each.why) for each in row if each.verdict == "skipped")
    return [
        *(("Not tested", why.removeprefix("Not tested: ")) for why in skipped),
        *([("Not asked for", left_out)] if left_out else []),
        *(("Not checked", check) for each in row for check in each.recording.not_checked),
    ]


def timers(run: Recording) -> list[tuple[str, str]]:
    return [(name, f"{value:g}s") for name, value in [*run.timers.items(), ("bound", run.bound)]]
