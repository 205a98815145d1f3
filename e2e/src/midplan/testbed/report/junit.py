"""The report as JUnit XML, for a CI system."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from midplan.testbed.report.common import by_policy, gaps, notice, printable, title
from midplan.testbed.verdict.outcome import Outcome


def to_junit(outcomes: Sequence[Outcome]) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="midplan")
    notes = {policy: gaps(row) for policy, row in by_policy(outcomes).items()}
    for outcome in outcomes:
        suite.append(_case(outcome, notes[outcome.history.policy]))
    for element in (root, suite):
        element.attrib |= {
            "tests": str(len(outcomes)),
            "failures": str(len(suite.findall("testcase/failure"))),
            "errors": "0",
            "skipped": str(len(suite.findall("testcase/skipped"))),
            "time": f"{sum(map(_duration, outcomes)):.3f}",
        }
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{printable(tostring(root, "unicode"))}\n'


def _case(outcome: Outcome, notes: list[str]) -> Element:
    run = outcome.history
    case = Element(
        "testcase", classname=run.target, name=title(run), time=f"{_duration(outcome):.3f}"
    )
    message = f"{outcome.verdict}: {' '.join(outcome.why)}"
    if outcome.verdict == "skipped":
        SubElement(case, "skipped", message=message)
    elif not outcome.passed:
        kind = "over-budget" if outcome.over_budget else outcome.verdict
        failure = SubElement(case, "failure", type=kind, message=message)
        failure.text = "\n".join([*outcome.why, *outcome.advice_lines, f"Replay: {run.replay}"])
    if own := notice(outcome):
        notes = [f"Time to notice under its own timers: {own}", *notes]
    SubElement(case, "system-out").text = "\n".join([*outcome.story, message, *notes])
    return case


def _duration(outcome: Outcome) -> float:
    return max((entry.t for entry in outcome.history.timeline), default=0.0)
