"""Does the target's own `check` pass after each step that has one?"""

from collections.abc import Iterator, Sequence

from midplan.testbed.check.finding import Finding, broke
from midplan.testbed.history import History


def check(history: History, unharmed: Sequence[History]) -> Iterator[Finding]:
    for step in history.steps:
        if not (failure := step.settled and step.settled.check):
            continue
        text = f"after the step {step.name}, {failure}"
        if history.harmed:
            yield broke("check_passes", text, transient=True)
        else:
            yield Finding("inconclusive", f"Its check fails with no fault: {text}.", transient=True)
