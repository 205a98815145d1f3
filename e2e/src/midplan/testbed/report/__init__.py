"""Judged runs as JSON, JUnit, a web page and terminal text. None of it needs a cluster."""

from midplan.testbed.report.junit import to_junit
from midplan.testbed.report.page import to_html
from midplan.testbed.report.saved import load, to_json
from midplan.testbed.report.terminal import story, summary, table

__all__ = ["load", "story", "summary", "table", "to_html", "to_json", "to_junit"]
