"""A sweep for a terminal: a table of writes and faults, and then each finding's story."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from midplan.testbed.report import common
from midplan.testbed.report.terminal import plain, verdict_text
from midplan.testbed.sweep.causes import Failure, by_cause
from midplan.testbed.sweep.plan import plan_of
from midplan.testbed.verdict.outcome import Outcome

SLOW = 20.0
"""A pass that took this many seconds more than an unharmed run has its time shown."""


def is_sweep(outcomes: Sequence[Outcome]) -> bool:
    return bool(outcomes) and all(each.history.at_write for each in outcomes)


def grid(outcomes: Sequence[Outcome]) -> tuple[list[str], dict[str, dict[str, int]]]:
    """Returns the faults, and for each write, in the operator's order, its outcomes' indexes."""
    compared = next((each.compared_with for each in outcomes if each.compared_with), ())
    rows: dict[str, dict[str, int]] = {point.name: {} for point in plan_of(compared).points}
    for index, run in enumerate(each.history for each in outcomes):
        rows.setdefault(run.at, {})[run.fault] = index
    faults = list(dict.fromkeys(each.history.fault for each in outcomes))
    return faults, {at: row for at, row in rows.items() if row}


def delay(outcome: Outcome) -> str:
    """Returns how long a pass took from the fault, if the operator had to back off."""
    took, usual = outcome.recover_seconds or 0, outcome.unharmed.seconds if outcome.unharmed else 0
    return f"{took:.0f}s" if outcome.passed and took > usual + SLOW else ""


def omissions(outcomes: Sequence[Outcome]) -> list[str]:
    compared = next((each.compared_with for each in outcomes if each.compared_with), ())
    skipped = (each for each in outcomes if each.verdict == "skipped")
    reasons = common.grouped(skipped, lambda each: " ".join(each.why))
    return [
        *(f"Left out {text}" for text in plan_of(compared).omissions),
        *(f"{why} ({len(cells)} of the cells)" for why, cells in reasons.items()),
    ]


def tally(outcomes: Sequence[Outcome]) -> str:
    findings = by_cause(outcomes)
    passed = sum(each.passed for each in outcomes)
    skipped, unsure = (sum(e.verdict == v for e in outcomes) for v in ("skipped", "inconclusive"))
    return (
        f"{common.count(len(findings), 'finding')} in {common.count(len(outcomes), 'cell')}: "
        f"{passed} passed, {sum(map(len, findings.values()))} failed, {unsure} inconclusive, "
        f"{skipped} skipped and so not tested."
    )


def sweep_report(outcomes: Sequence[Outcome]) -> RenderableType:
    unsure = (each for each in outcomes if each.verdict == "inconclusive")
    doubts = common.grouped(unsure, lambda each: " ".join(each.why))
    causes = enumerate(by_cause(outcomes).items(), 1)
    return Group(
        _table(outcomes),
        *(plain(line, "dim") for line in omissions(outcomes)),
        *(plain(f"\nInconclusive: {_cells(cells)}. {why}") for why, cells in doubts.items()),
        *(part for number, cause in causes for part in _finding(number, *cause)),
        Text(f"\n{tally(outcomes)}", "bold"),
    )


def _table(outcomes: Sequence[Outcome]) -> RenderableType:
    faults, rows = grid(outcomes)
    # A fault's name is broken at its hyphens, which leaves the width to the writes.
    columns = (Column(plain(fault.replace("-", "\n")), no_wrap=True) for fault in faults)
    table = Table(
        Column("write", overflow="fold"), *columns, box=box.SIMPLE_HEAD, show_edge=False, padding=0
    )
    for at, row in rows.items():
        table.add_row(plain(at), *(_cell(outcomes[row[f]]) if f in row else "" for f in faults))
    key = (
        "✓ passed, with its time if that was slow. A blank does not apply, or was not asked for.\n"
    )
    return Group(table, Text(key, "dim"))


def _cell(outcome: Outcome) -> Text:
    if outcome.verdict in ("inconclusive", "skipped"):
        return verdict_text(outcome)[:1]
    if outcome.verdict in ("survived", "recovered"):
        return Text(f"✓ {delay(outcome)}".strip(), "green")
    return Text(outcome.verdict, "green" if outcome.passed else "bold red")


def _finding(number: int, cause: str, failures: list[Failure]) -> Iterator[RenderableType]:
    story = failures[0].story
    if others := [each.outcome for each in failures[1:]]:
        story["Also by"] = _cells(others)
    lines = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for heading, text in story.items():
        lines.add_row(heading, plain(text))
    yield plain(f"\nFinding {number}: {cause}", "bold red")
    yield lines
    command = plain(f"$ {failures[0].outcome.history.replay}")
    command.no_wrap, command.overflow = True, "ignore"  # A wrapped command cannot be copied.
    yield command


def _cells(outcomes: Sequence[Outcome]) -> str:
    return ", ".join(f"{each.history.fault} at {each.history.at}" for each in outcomes)
