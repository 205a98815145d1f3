"""Prints outcomes in the form that suits them, and saves them."""

from collections.abc import Sequence

from rich.console import Console

from midplan.cli.options import Files, save
from midplan.testbed.report import run_details, summary, table, to_html, to_json, to_junit
from midplan.testbed.report.sweep import is_sweep, sweep_report
from midplan.testbed.verdict.outcome import Outcome


def publish(outcomes: Sequence[Outcome], files: Files) -> None:
    """Prints a sweep or a matrix."""
    try:
        if is_sweep(outcomes):
            Console().print(sweep_report(outcomes), crop=False)
        else:
            Console().print(table(outcomes), summary(outcomes))
    finally:  # The files are saved even if the terminal has gone.
        _save(outcomes, files, alone=False)


def publish_one(outcome: Outcome, files: Files, *, alone: bool = True) -> None:
    """Prints one run in detail. With `alone`, its keys are the JSON file's own."""
    try:
        Console().print(run_details(outcome))
    finally:
        _save([outcome], files, alone=alone)


def _save(outcomes: Sequence[Outcome], files: Files, *, alone: bool) -> None:
    if files.json:
        save(files.json, to_json(outcomes, alone=alone))
    if files.html:
        save(files.html, to_html(outcomes))
    if files.junit:
        save(files.junit, to_junit(outcomes))
