"""The report as one web page, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined

from midplan.chaos.points import POINTS
from midplan.testbed.report import words
from midplan.testbed.report.axis import Axis
from midplan.testbed.report.grid import grids
from midplan.testbed.report.lanes import lanes
from midplan.testbed.verdict.moments import moments
from midplan.testbed.verdict.outcome import Outcome


def to_html(outcomes: Sequence[Outcome]) -> str:
    environment = Environment(
        loader=FunctionLoader(_template),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(words=words, axis_of=Axis.of, lanes=lanes, moments=moments)
    page = environment.get_template("page.html").render(
        outcomes=outcomes,
        grids=grids(outcomes),
        counts=Counter(outcome.verdict for outcome in outcomes),
        points=POINTS,
    )
    return words.printable(page)


def _template(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")
