"""The report for a terminal. Recorded text goes in as `Text`, so it is never read as markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from midplan.testbed.report import common
from midplan.testbed.verdict.key_entries import key_entries
from midplan.testbed.verdict.outcome import Outcome


def table(outcomes: Sequence[Outcome]) -> RenderableType:
    if not outcomes:
        return Text("No runs.")
    key = (
        "Under a verdict: time to detect / time to recover. Both run from the injection:\n"
        "until the operator first reacted, and until the resource was Ready."
    )
    if any(map(common.notice, outcomes)):
        key += "\nown: the time to notice under the operator's own timers."
    tables = (_table(grid, outcomes) for grid in common.grids(outcomes))
    return Group(*tables, Text(key, "dim"))


def run_details(outcome: Outcome) -> RenderableType:
    """Describes one run: its key entries, its verdict, and the command that replays it."""
    run, zero = outcome.history, outcome.history.zero
    steps = Table.grid(
        Column(justify="right", no_wrap=True),
        Column(style="dim", no_wrap=True),
        Column(overflow="fold"),
        padding=(0, 2),
    )
    for entry in key_entries(run):
        style = "bold" if entry.kind in ("injected", "failed", "overdue", "ready") else ""
        steps.add_row(f"{entry.t - zero:+.2f}s", entry.lane, plain(entry.text, style))
    own = common.notice(outcome)
    unexpected = run.expected and not outcome.as_expected
    timers = ", ".join(f"{name} {value}" for name, value in common.timers(run))
    return Group(
        plain(run.title, "bold"),
        steps,
        Text(),
        verdict_text(outcome).append(_times(outcome), "not bold default"),
        *([plain(f"Expected: {' or '.join(run.expected)}.", "bold")] if unexpected else []),
        *(plain(sentence) for sentence in [*outcome.why, *outcome.advice_lines]),
        Text(),
        *([plain(f"Time to notice under its own timers: {own}")] if own else []),
        plain(f"Timers: {timers}", "dim"),
        *(plain(f"Not checked: {check}") for check in run.not_checked),
        command(f"Replay: {run.replay}"),
        plain(common.made_by([outcome]), "dim"),
    )


def command(text: str) -> Text:
    """A wrapped command cannot be copied. Print this with `crop=False`."""
    line = plain(text)
    line.no_wrap, line.overflow = True, "ignore"
    return line


def _table(grid: common.Grid, outcomes: Sequence[Outcome]) -> Table:
    names = [f"fault at {grid.at}", *grid.policies]
    columns = (Column(plain(name), overflow="fold") for name in names)
    drawn = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for fault, row in grid.rows.items():
        cells = (_cell(outcomes[row[name]]) if name in row else "" for name in grid.policies)
        drawn.add_row(plain(fault), *cells)
    drawn.add_row()
    return drawn


def _cell(outcome: Outcome) -> Text:
    cell, times = verdict_text(outcome), (outcome.detect_seconds, outcome.recover_seconds)
    if times != (None, None):
        cell.append("\n" + " / ".join(map(common.seconds, times)), "not bold default")
    if own := common.notice(outcome):
        cell.append(f"\nown {own}", "not bold default")
    if outcome.known and not outcome.passed:
        cell.append("\nknown", "not bold yellow")
    if outcome.over_budget:
        cell.append("\n✗ over budget", "bold red")
    return cell


def verdict_text(outcome: Outcome) -> Text:
    style = common.STYLES[outcome.verdict]
    return Text(f"{style.sign} {outcome.verdict}", f"bold {style.colour}")


def _times(outcome: Outcome) -> str:
    times = {"detected": outcome.detect_seconds, "Ready": outcome.recover_seconds}
    told = "".join(f", {what} in {common.seconds(t)}" for what, t in times.items() if t is not None)
    return f"{told}, counted from the fault" if told else ""


def plain(text: str, style: str = "") -> Text:
    return Text(common.printable(text), style)
