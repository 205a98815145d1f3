"""The wording and the matrix layout that the forms of the report share."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from midplan.base.durations import format_duration
from midplan.chaos.faults import FAULTS, WRITE_FAULTS
from midplan.testbed.check.finding import Verdict
from midplan.testbed.history import History
from midplan.testbed.verdict.advice import could_hide
from midplan.testbed.verdict.outcome import Outcome

# This matches terminal escapes, characters that XML forbids or UTF-8 cannot encode, and the
# bidirectional controls that reorder a line.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)

T = TypeVar("T")


@dataclass(frozen=True)
class VerdictStyle:
    sign: str
    """The sign tells verdicts apart where there is no colour."""
    colour: str
    meaning: str


STYLES: dict[Verdict, VerdictStyle] = {
    "survived": VerdictStyle("✓", "green", "Every step ended, and no other worker was needed."),
    "recovered": VerdictStyle("↻", "green", "It reacted in time, and another worker finished."),
    "late": VerdictStyle("…", "red", "It is not wedged, but it reacted only after the bound."),
    "gave-up": VerdictStyle("↓", "red", "It did not try again, and the resource says so."),
    "wedged": VerdictStyle(
        "✗", "red", "The call is still pending after the bound, and a nudge is lost."
    ),
    "stuck": VerdictStyle("■", "red", "A step never ended, though no call is seen to be parked."),
    "unsafe": VerdictStyle("!", "red", "An invariant broke."),
    "inconclusive": VerdictStyle("?", "yellow", "The run proves nothing. It is never a pass."),
    "skipped": VerdictStyle("-", "default", "The fault cannot be made on this cluster or target."),
}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = 2 if value < 1 else 1 if value < 100 else 0
    return f"{value:.{decimals}f}s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def notice(outcome: Outcome) -> str:
    """Formats the time to notice under the operator's own timers. It is empty if unknown."""
    if (value := outcome.history.notice_seconds) is None:
        return ""
    return seconds(value) if value < 100 else format_duration(round(value))


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def gaps(outcomes: Sequence[Outcome]) -> list[str]:
    """Lists what these runs leave untested or unchecked, and for which operators."""
    found: dict[tuple[str, str], dict[str, None]] = {}
    for name, row in grouped(outcomes, lambda each: each.history.policy).items():
        for gap in _gaps(row):
            found.setdefault(gap, {})[name] = None
    return [f"{kind} ({', '.join(names)}): {text}" for (kind, text), names in found.items()]


def _gaps(row: Sequence[Outcome]) -> list[tuple[str, str]]:
    asked = {each.history.fault for each in row}
    known = WRITE_FAULTS if row[0].history.at_write else FAULTS
    left_out = ", ".join(fault for fault in known if fault not in asked)
    checks = "; ".join({check: None for each in row for check in each.history.not_checked})
    skipped = grouped((each for each in row if each.verdict == "skipped"), _why_skipped)
    return [
        *(("Not tested", _skip_line(why, cells)) for why, cells in skipped.items()),
        *([("Not asked for", left_out)] if left_out else []),
        *([("Not checked", checks)] if checks else []),
    ]


def _why_skipped(outcome: Outcome) -> str:
    """Returns the reason with the fault's name left out, so that other faults can share it."""
    why = " ".join(outcome.why).removeprefix("Not tested: ")
    return why.removesuffix(could_hide(outcome.history)).removeprefix(outcome.history.fault).strip()


def _skip_line(why: str, cells: Sequence[Outcome]) -> str:
    faults, run = list(grouped(cells, lambda each: each.history.fault)), cells[0].history
    begins_with_fault = cells[0].why[0].startswith(f"Not tested: {run.fault} ")
    if len(faults) > 1:
        return f"{', '.join(faults)}: {'each ' if begins_with_fault else ''}{why}"
    return f"{run.fault}{'' if begins_with_fault else ':'} {why} {could_hide(run)}".strip()


def made_by(outcomes: Sequence[Outcome]) -> str:
    versions = {each.history.midplan_version or "0.1.0" for each in outcomes}
    return f"Run by midplan {', '.join(sorted(versions))}."


def timers(run: History) -> list[tuple[str, str]]:
    return [(name, f"{value:g}s") for name, value in [*run.timers.items(), ("bound", run.bound)]]


@dataclass(frozen=True)
class Grid:
    at: str
    policies: list[str] = field(default_factory=list)
    rows: dict[str, dict[str, int]] = field(default_factory=dict)
    """The index of each outcome, by fault and then by policy."""


def grids(outcomes: Sequence[Outcome]) -> list[Grid]:
    """Arranges the runs as one matrix for each point, with faults down and policies across.

    Rows and columns keep the order of the outcomes. A repeated experiment gets a further row, so
    that none is hidden. A fault that was skipped for every policy has no row, since `gaps` has it.
    """
    found: dict[str, Grid] = {}
    repeats: Counter[str] = Counter()
    ran = {(each.history.fault, each.history.at) for each in outcomes if each.verdict != "skipped"}
    for index, run in enumerate(outcome.history for outcome in outcomes):
        if (run.fault, run.at) not in ran:
            continue
        repeats[run.title] += 1
        fault = run.fault if repeats[run.title] == 1 else f"{run.fault} ({repeats[run.title]})"
        grid = found.setdefault(run.at, Grid(run.at))
        grid.rows.setdefault(fault, {})[run.policy] = index
        if run.policy not in grid.policies:
            grid.policies.append(run.policy)
    return list(found.values())
