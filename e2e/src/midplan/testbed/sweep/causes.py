"""Groups a sweep's failed cells by their cause, and tells the story of each cause."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from midplan.chaos.points import Write
from midplan.testbed.check import findings
from midplan.testbed.check.wedge import retried_call
from midplan.testbed.history.entries import ApiCalled, Finished, latest, select
from midplan.testbed.sweep.plan import Names, plan_of
from midplan.testbed.verdict.outcome import Outcome

_CALLS_TOLD, _LONGEST_LINE = 5, 300


@dataclass(frozen=True)
class Failure:
    """One failed cell."""

    outcome: Outcome

    @cached_property
    def cause(self) -> str:
        """Cells for which this is equal are one finding, and this is its title."""
        run, unharmed = self.outcome.history, self.outcome.compared_with
        found = (each for each in findings(run, unharmed) if each.verdict == self.outcome.verdict)
        if causes := [each.cause for each in found if each.cause]:
            return min(causes)
        step = next(
            (step for step in run.steps if step.first("overdue") or step.gave_up), run.steps[-1]
        )
        if not step.done and (call := retried_call(step)):
            name = Names(unharmed).steady(call.name)
            tried = Write(call.verb, call.resource, name, call.subresource)
            return f"It tries for ever to {tried}, and gets {call.status}"
        if self.outcome.verdict == "late":
            return f"It goes on from {run.at} only when the object is changed"
        stops = "gives up" if step.gave_up else "stops"
        if self.never_made:
            return f"It {stops}, and does not {self.never_made[0]}"
        return f"It {stops} after its last write, and the step {step.name} does not end"

    @cached_property
    def never_made(self) -> list[Write]:
        """The writes of an unharmed run that an unfinished step lacks."""
        step = self.outcome.history.steps[-1]
        step = next((each for each in self.outcome.history.steps if each.gave_up), step)
        made = [call.write for call in select(step.entries, ApiCalled) if call.changed]
        points = [] if step.done else plan_of(self.outcome.compared_with).points
        usual = (point.write for point in points if point.step == step.name and point.write)
        return [write for write in usual if not any(map(write.matches, made))]

    @property
    def story(self) -> dict[str, str]:
        """A few lines, by their headings."""
        run, step = self.outcome.history, self.outcome.history.harmed_step
        assert step
        landed, *reasons = self.outcome.why
        later = select(run.timeline[len(step.before_fault) :], ApiCalled)
        calls = Counter(call.text for call in later if (call.failed or call.changed))
        told = [text if n == 1 else f"{text} ({n} times)" for text, n in calls.items()]
        if len(told) > _CALLS_TOLD:
            told = [*told[: _CALLS_TOLD - 2], "...", *told[-2:]]
        lines = {
            "Fault": f"{run.fault}: {landed.removeprefix('The fault landed: ')}",
            "Its calls": "\n".join(told),
            "Never made": ", ".join(map(str, self.never_made[:3])),
            "Result": f"{self.outcome.verdict}. {' '.join(reasons)}",
            "Last error": _gist(last.error if (last := latest(run.timeline, Finished)) else ""),
        }
        return {heading: text for heading, text in lines.items() if text}


def by_cause(outcomes: Sequence[Outcome]) -> dict[str, list[Failure]]:
    """A cell that proves nothing is no finding."""
    found: dict[str, list[Failure]] = {}
    for outcome in outcomes:
        proved = outcome.history.harmed_step and outcome.verdict not in ("inconclusive", "skipped")
        if proved and not outcome.passed:
            failure = Failure(outcome)
            found.setdefault(failure.cause, []).append(failure)
    return found


def _gist(error: str) -> str:
    """Python ends a traceback with the error, and other logs begin with it."""
    lines = error.strip().splitlines() or [""]
    return lines[-1 if "Traceback (" in error else 0].strip()[:_LONGEST_LINE]
