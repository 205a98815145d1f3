"""A sweep's table of writes and faults, and what it left out."""

from collections.abc import Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from midplan.testbed.check.finding import GOOD
from midplan.testbed.report import common
from midplan.testbed.report.terminal import plain, verdict_text
from midplan.testbed.sweep.plan import Plan, plan_of
from midplan.testbed.verdict.outcome import Outcome

SLOW = 20.0
"""A pass that took this many seconds more than an unharmed run has its time shown."""


def is_sweep(outcomes: Sequence[Outcome]) -> bool:
    return bool(outcomes) and all(each.history.at_write for each in outcomes)


def grid(outcomes: Sequence[Outcome]) -> tuple[list[str], dict[str, dict[str, int]]]:
    """Returns the faults, and for each write, in the operator's order, its outcomes' indexes."""
    rows: dict[str, dict[str, int]] = {point.name: {} for point in _plan(outcomes).points}
    for index, run in enumerate(each.history for each in outcomes):
        rows.setdefault(run.at, {})[run.fault] = index
    faults = list(dict.fromkeys(each.history.fault for each in outcomes))
    return faults, {at: row for at, row in rows.items() if row}


def delay(outcome: Outcome) -> str:
    """Returns how long a pass took from the fault, if the operator had to back off."""
    took, usual = outcome.recover_seconds or 0, outcome.unharmed.seconds if outcome.unharmed else 0
    return f"{took:.0f}s" if outcome.passed and took > usual + SLOW else ""


def omissions(outcomes: Sequence[Outcome]) -> list[str]:
    skipped = (each for each in outcomes if each.verdict == "skipped")
    reasons = common.grouped(skipped, lambda each: " ".join(each.why))
    return [
        *(f"Left out {text}" for text in _plan(outcomes).omissions),
        *(f"{why} ({len(cells)} of the cells)" for why, cells in reasons.items()),
    ]


def table(outcomes: Sequence[Outcome]) -> RenderableType:
    faults, rows = grid(outcomes)
    # A fault's name is broken at its hyphens, which leaves the width to the writes.
    columns = (Column(plain(fault.replace("-", "\n")), no_wrap=True) for fault in faults)
    table = Table(
        Column("write", overflow="fold"), *columns, box=box.SIMPLE_HEAD, show_edge=False, padding=0
    )
    for at, row in rows.items():
        table.add_row(plain(at), *(_cell(outcomes[row[f]]) if f in row else "" for f in faults))
    key = (
        "✓ passed, with its time if that was slow. - was skipped.\n"
        "A blank does not apply, or was not asked for.\n"
    )
    return Group(table, Text(key, "dim"))


def _plan(outcomes: Sequence[Outcome]) -> Plan:
    return plan_of(next((each.compared_with for each in outcomes if each.compared_with), ()))


def _cell(outcome: Outcome) -> Text:
    if outcome.verdict in ("inconclusive", "skipped"):
        return verdict_text(outcome)[:1]
    if outcome.verdict in GOOD:
        return Text(f"✓ {delay(outcome)}".strip(), "green")
    return Text(
        outcome.verdict, "green" if outcome.passed else "yellow" if outcome.known else "bold red"
    )
