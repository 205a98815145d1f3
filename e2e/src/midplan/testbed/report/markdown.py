"""A short report in Markdown, for a pull request or a GitHub job's summary."""

import re
from collections.abc import Iterator, Sequence

from midplan.testbed.report import common, findings
from midplan.testbed.verdict.outcome import Outcome

_SPECIAL = re.compile(r"[\\`*_\[\]<>|~&@#$]|:(?=//)")
_LONGEST_TEXT = 2000
"""GitHub drops a summary of over 1 MiB."""


def to_markdown(outcomes: Sequence[Outcome]) -> str:
    return "\n".join(_lines(outcomes)) + "\n"


def _lines(outcomes: Sequence[Outcome]) -> Iterator[str]:
    rows = ", ".join(common.grouped(outcomes, lambda each: each.history.policy))
    yield from (f"## midplan: {_text(rows)}", "", _text(findings.tally(outcomes)), "")
    for finding in findings.findings_of(outcomes):
        yield from (f"### {_text(finding.title)}", "")
        story = finding.story | {"Cells": findings.cell_names(finding.outcomes)}
        yield from (f"- **{heading}:** {_text(text)}" for heading, text in story.items())
        # The comment ends the list, so that the indented command is a block of code.
        yield from ("", "<!-- -->", "", f"    {' '.join(finding.replay.splitlines())}", "")
    notes = [*findings.notes(outcomes), *findings.untested(outcomes), common.made_by(outcomes)]
    yield from (f"{_text(note)}\n" for note in notes)


def _text(text: str) -> str:
    """Recorded text stays text: it makes no link, image, mention or HTML."""
    escaped = _SPECIAL.sub(r"\\\g<0>", common.printable(text)[:_LONGEST_TEXT])
    return "<br>".join(line.strip() for line in escaped.strip().splitlines())
