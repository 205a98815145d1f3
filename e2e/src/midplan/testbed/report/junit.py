"""The report as JUnit XML, for a CI system."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from midplan.testbed.report.common import gaps, grouped, made_by, notice, printable
from midplan.testbed.verdict.outcome import Outcome


def to_junit(outcomes: Sequence[Outcome]) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="midplan")
    rows = grouped(outcomes, lambda each: each.history.policy)
    notes = {policy: [*gaps(row), made_by(row)] for policy, row in rows.items()}
    for outcome in outcomes:
        suite.append(_case(outcome, notes[outcome.history.policy]))
    for element in (root, suite):
        element.attrib |= {
            "tests": str(len(outcomes)),
            "failures": str(len(suite.findall("testcase/failure"))),
            "errors": "0",
            "skipped": str(len(suite.findall("testcase/skipped"))),
            "time": _seconds(outcomes),
        }
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{printable(tostring(root, "unicode"))}\n'


def _case(outcome: Outcome, notes: list[str]) -> Element:
    run = outcome.history
    case = Element("testcase", classname=run.target, name=run.title, time=_seconds([outcome]))
    message = f"{outcome.verdict}: {' '.join(outcome.why)}"
    if outcome.verdict == "skipped":
        SubElement(case, "skipped", message=message)
    elif outcome.known and not outcome.passed:
        SubElement(case, "skipped", message=f"known failure: {outcome.known}. {message}")
    elif not outcome.passed:
        kind = "over-budget" if outcome.over_budget else outcome.verdict
        failure = SubElement(case, "failure", type=kind, message=message)
        failure.text = "\n".join([*outcome.why, *outcome.advice_lines, f"Replay: {run.replay}"])
    if own := notice(outcome):
        notes = [f"Time to notice under its own timers: {own}", *notes]
    SubElement(case, "system-out").text = "\n".join([*outcome.story, message, *notes])
    return case


def _seconds(outcomes: Sequence[Outcome]) -> str:
    timelines = (each.history.timeline for each in outcomes)
    return f"{sum(timeline[-1].t for timeline in timelines if timeline):.3f}"
