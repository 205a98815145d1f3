"""Groups a sweep's failed cells by their cause, and tells the story of each cause."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from midplan.chaos.points import ANNOTATIONS, Write
from midplan.testbed.check import findings
from midplan.testbed.check.wedge import retried_call
from midplan.testbed.history import StepSeen
from midplan.testbed.history.entries import ApiCalled, Finished, latest, select
from midplan.testbed.history.names import Names
from midplan.testbed.sweep.plan import plan_of
from midplan.testbed.verdict.outcome import Outcome

_CALLS_TOLD, _LONGEST_LINE = 5, 300


@dataclass(frozen=True)
class Failure:
    """One failed cell."""

    outcome: Outcome

    @cached_property
    def cause(self) -> str:
        """Cells for which this is equal are one finding, and this is its title."""
        run, unharmed, step = self.outcome.history, self.outcome.compared_with, self._halted
        found = (each for each in findings(run, unharmed) if each.verdict == self.outcome.verdict)
        if causes := [each.cause for each in found if each.cause]:
            return min(causes)
        if not step.done and (call := retried_call(step, unharmed)):
            name = Names(unharmed).steady(call.name)
            tried = Write(call.verb, call.resource, name, call.subresource)
            return f"It keeps trying to {tried}, and gets {call.status}"
        if step.gave_up:
            return f"It gives up, and {self._lack or 'says so'}"
        return f"It stops, and {self._lack or f'the step {step.name} does not end'}"

    @property
    def story(self) -> dict[str, str]:
        """A few lines, by their headings."""
        run, step = self.outcome.history, self.outcome.history.harmed_step
        assert step
        landed, reason, *_ = self.outcome.why
        waited = takewhile(
            lambda entry: entry.kind != "overdue", run.timeline[len(step.before_fault) :]
        )
        calls = Counter(
            call.text for call in select(waited, ApiCalled) if not call.left_out or call.failed
        )
        told = [text if n == 1 else f"{text} ({n} times)" for text, n in calls.items()]
        lines = {
            "Fault": f"{run.fault}: {landed.removeprefix('The fault landed: ')}",
            "Its next calls": "\n".join(told[:_CALLS_TOLD] + ["..."] * (len(told) > _CALLS_TOLD)),
            "Never made": ", ".join(map(str, self._never_made[:3])),
            "Result": f"{self.outcome.verdict}. {reason}",
            "Last error": _gist(last.error if (last := latest(run.timeline, Finished)) else ""),
        }
        return {heading: text for heading, text in lines.items() if text}

    @cached_property
    def _halted(self) -> StepSeen:
        """The step that the operator did not finish by itself, or else the last one."""
        steps = self.outcome.history.steps
        return next((step for step in steps if step.first("overdue") or step.gave_up), steps[-1])

    @cached_property
    def _never_made(self) -> list[Write]:
        """The writes of an unharmed run that the operator had not made when its time ran out."""
        step = self._halted
        if step.done and not step.first("overdue"):
            return []
        calls = (c for c in select(step.entries, ApiCalled) if not step.follows(c, "overdue"))
        made = [call.write for call in calls if call.changed]
        points = plan_of(self.outcome.compared_with).points
        usual = (point.write for point in points if point.step == step.name and point.write)
        # A framework's notes say nothing of where the operator's own work stopped.
        own = (write for write in usual if write.changes != (ANNOTATIONS,))
        return [write for write in own if not any(map(write.matches, made))]

    @property
    def _lack(self) -> str:
        return f"does not {self._never_made[0]}" if self._never_made else ""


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
