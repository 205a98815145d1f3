"""Prints outcomes in the form that suits them, and saves them."""

import os
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from typer import echo

from midplan.cli.options import Files, save
from midplan.testbed.report import overview, run_details, to_html, to_json, to_junit, to_markdown
from midplan.testbed.report.common import printable
from midplan.testbed.verdict.baseline import Baseline
from midplan.testbed.verdict.outcome import Outcome, exit_code


def marked(outcomes: Sequence[Outcome], baseline: Baseline) -> list[Outcome]:
    outcomes = baseline.mark(outcomes)
    for line in baseline.near_misses(outcomes):
        echo(printable(line), err=True)
    return outcomes


def publish(outcomes: Sequence[Outcome], files: Files, baseline: Baseline | None = None) -> int:
    """Prints a sweep or a matrix, and returns its exit status."""
    outcomes = marked(outcomes, baseline) if baseline else outcomes
    try:
        Console().print(overview(outcomes), crop=False)
    finally:  # The files are saved even if the terminal has gone.
        _save(outcomes, files, alone=False)
    return exit_code(outcomes)


def publish_one(outcome: Outcome, files: Files, *, alone: bool = True) -> None:
    """Prints one run in detail. With `alone`, its keys are the JSON file's own."""
    try:
        Console().print(run_details(outcome), crop=False)
    finally:
        _save([outcome], files, alone=alone)


def _save(outcomes: Sequence[Outcome], files: Files, *, alone: bool) -> None:
    if files.json:
        save(files.json, to_json(outcomes, alone=alone))
    if files.html:
        save(files.html, to_html(outcomes))
    if files.junit:
        save(files.junit, to_junit(outcomes))
    if files.markdown:
        save(files.markdown, to_markdown(outcomes))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        save(Path(summary), to_markdown(outcomes), append=True)
