"""Groups failed cells by their cause, and tells the story of each cause."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, takewhile

from midplan.chaos.faults import Harm
from midplan.chaos.points import ANNOTATIONS, Write
from midplan.testbed.check import findings
from midplan.testbed.check.finding import GOOD
from midplan.testbed.check.wedge import retried_call
from midplan.testbed.history.entries import ApiCalled, first_of, select
from midplan.testbed.history.names import Names
from midplan.testbed.sweep.plan import plan_of
from midplan.testbed.verdict.outcome import Outcome

_LINES_TOLD, _LONGEST_LINE = 5, 300
_ENDINGS = {
    "wedged": "It is wedged",
    "stuck": "It never finishes",
    "late": "It reacts late",
    "gave-up": "It gives up",
    "unsafe": "It breaks an invariant",
}
_OCCASIONS = dict.fromkeys(Harm, "") | {
    Harm.DEATH: "when a worker ends",
    Harm.SHUTDOWN: "when a worker ends",
    Harm.SILENCE: "when a worker goes silent",
    Harm.HANG: "when a worker goes silent",
    Harm.RESTART: "after a restart",
}


@dataclass(frozen=True)
class Failure:
    """One failed cell."""

    outcome: Outcome

    @cached_property
    def cause(self) -> str:
        """Cells for which this is equal are one finding, and this is its title."""
        outcome, run, step = self.outcome, self.outcome.history, self.outcome.history.halted_step
        unharmed = outcome.compared_with
        if outcome.over_budget:
            return "Under its own timers it would take too long to notice"
        if outcome.verdict in GOOD:
            return f"It is {outcome.verdict}, where {' or '.join(run.expected)} is expected"
        found = () if outcome.judged_earlier else findings(run, unharmed)
        if causes := [
            each.cause for each in found if each.cause and each.verdict == outcome.verdict
        ]:
            return min(causes)
        if step and not step.done and (call := retried_call(step, unharmed)):
            name = Names(unharmed).steady(call.name)
            tried = Write(call.verb, call.resource, name, call.subresource)
            return f"It keeps trying to {tried}, and gets {call.status}"
        if not (step and run.at_write):
            where = f" in the step {step.name}" if step and step is not run.steps[0] else ""
            return f"{_ENDINGS[outcome.verdict]}{where} {_OCCASIONS[run.harm]}".strip()
        lack = f"does not {self._never_made[0]}" if self._never_made else ""
        if step.gave_up:
            return f"It gives up, and {lack or 'says so'}"
        return f"It stops, and {lack or f'the step {step.name} does not end'}"

    @property
    def story(self) -> dict[str, str]:
        """A few lines, by their headings."""
        outcome, run, advice = self.outcome, self.outcome.history, self.outcome.advice
        landed = first_of(run.timeline, "landed")
        reasons = [each for each in outcome.why if not each.startswith("The fault landed")]
        lines = {
            "Fault": f"{run.fault}: {landed.text}." if landed else "",
            "From that call": self._next_calls if run.at_write else "",
            "Never made": ", ".join(map(str, self._never_made[:3])) if run.at_write else "",
            "Result": " ".join([f"{outcome.verdict}.", *reasons[: 1 if run.at_write else None]]),
            "Last status": "" if run.at_write else _cut(advice.get("Last status", "")),
            "Last error": _cut(_gist(advice.get("Last error of the operator", ""))),
            "Parked in": "\n".join(advice.get("Parked in", "").splitlines()[:_LINES_TOLD]),
            "What to fix": advice.get("What to fix", ""),
        }
        return {heading: text for heading, text in lines.items() if text}

    @property
    def _next_calls(self) -> str:
        since = dropwhile(lambda entry: entry.kind != "injected", self.outcome.history.timeline)
        waited = select(takewhile(lambda entry: entry.kind != "overdue", since), ApiCalled)
        # Routine calls and a framework's notes would crowd out the operator's own calls.
        own = (c for c in waited if not c.routine and (c.failed or c.changes != [ANNOTATIONS]))
        calls = Counter(call.text for call in own if not call.left_out or call.failed)
        told = [text if n == 1 else f"{text} ({n} times)" for text, n in calls.items()]
        return "\n".join(told[:_LINES_TOLD] + ["..."] * (len(told) > _LINES_TOLD))

    @cached_property
    def _never_made(self) -> list[Write]:
        """The writes of an unharmed run that the operator had not made when its time ran out."""
        if not (step := self.outcome.history.halted_step):
            return []
        calls = (c for c in select(step.entries, ApiCalled) if not step.follows(c, "overdue"))
        made = [call.write for call in calls if call.changed]
        points = plan_of(self.outcome.compared_with).points
        usual = (point.write for point in points if point.step == step.name and point.write)
        # A framework's notes say nothing of where the operator's own work stopped.
        own = (write for write in usual if write.changes != (ANNOTATIONS,))
        return [write for write in own if not any(map(write.matches, made))]


def by_cause(outcomes: Sequence[Outcome]) -> dict[str, list[Failure]]:
    """A cell that proves nothing is no finding. Each operator has causes of its own."""
    several = len({each.history.policy for each in outcomes}) > 1
    found: dict[str, list[Failure]] = {}
    for failure in (Failure(each) for each in outcomes if each.failed):
        row = f" ({failure.outcome.history.policy})" if several else ""
        found.setdefault(failure.cause + row, []).append(failure)
    return found


def _gist(error: str) -> str:
    """Python ends a traceback with the error, and other logs begin with it."""
    if "Traceback" not in error:
        return error.strip().partition("\n")[0]
    lines = error.rpartition("Traceback")[2].splitlines()[1:]
    return " ".join(line.strip() for line in dropwhile(lambda line: line[:1] == " ", lines))


def _cut(line: str) -> str:
    return f"{line[:_LONGEST_LINE]}..." if len(line) > _LONGEST_LINE else line
