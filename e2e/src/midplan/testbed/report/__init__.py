"""Renders judged runs as JSON, JUnit, Markdown, a page or terminal text. It needs no cluster."""

from midplan.testbed.report.junit import to_junit
from midplan.testbed.report.markdown import to_markdown
from midplan.testbed.report.overview import overview
from midplan.testbed.report.page import to_html
from midplan.testbed.report.saved import load, load_baseline, to_json
from midplan.testbed.report.terminal import run_details, table

__all__ = [
    "load",
    "load_baseline",
    "overview",
    "run_details",
    "table",
    "to_html",
    "to_json",
    "to_junit",
    "to_markdown",
]
