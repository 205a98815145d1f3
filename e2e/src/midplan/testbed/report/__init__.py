"""Renders judged runs as JSON, JUnit, a web page or terminal text. It needs no cluster."""

from midplan.testbed.report.junit import to_junit
from midplan.testbed.report.page import to_html
from midplan.testbed.report.saved import load, to_json
from midplan.testbed.report.terminal import run_details, summary, table

__all__ = ["load", "run_details", "summary", "table", "to_html", "to_json", "to_junit"]
