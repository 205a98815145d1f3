"""A matrix or a sweep for a terminal: its findings, its table, and what it did not test."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from midplan.testbed.report import common, findings, sweep
from midplan.testbed.report.terminal import command, plain, table
from midplan.testbed.verdict.outcome import Outcome


def overview(outcomes: Sequence[Outcome]) -> RenderableType:
    return Group(
        *(part for finding in findings.findings_of(outcomes) for part in _told(finding)),
        sweep.table(outcomes) if sweep.is_sweep(outcomes) else table(outcomes),
        *(plain(line, "dim") for line in findings.untested(outcomes)),
        *(plain(f"\n{note}") for note in findings.notes(outcomes)),
        Text(f"\n{findings.tally(outcomes)}", "bold"),
        plain(common.made_by(outcomes), "dim"),
    )


def _told(finding: findings.Finding) -> Iterator[RenderableType]:
    lines = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for heading, text in finding.story.items():
        lines.add_row(heading, plain(text))
    lines.add_row("Cells", plain(findings.cell_names(finding.outcomes)))
    yield from (plain(finding.title, "bold red"), lines, command(f"$ {finding.replay}\n"))
