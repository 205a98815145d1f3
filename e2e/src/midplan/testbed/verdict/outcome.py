"""A judged experiment, and the one rule for whether it passed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat

from midplan.testbed.check.finding import GOOD, Verdict
from midplan.testbed.history import History
from midplan.testbed.history.entries import Duration, Entry, Finished, Kind, latest, of_kind
from midplan.testbed.verdict.advice import what_to_fix
from midplan.testbed.verdict.key_entries import key_entries


class Unharmed(BaseModel, frozen=True):
    """A summary, for readers of the JSON, of what the same operator did with no fault."""

    problem: str = Field("", description="Why it did not finish, if it did not.")
    seconds: Duration = Field(0, description="From a worker getting busy until the step was done.")
    leftovers: int = Field(0, ge=0, description="The pods that it left behind.")
    answers_nudge: bool | None = Field(None, description="None if it was not nudged.")
    answers_sibling: bool | None = Field(None, description="None if it was given no sibling.")


@dataclass(frozen=True, repr=False)
class Outcome:
    """A history with its verdict. Printing it gives its report."""

    history: History
    verdict: Verdict
    why: tuple[str, ...] = ()
    detect_seconds: FiniteFloat | None = None
    """The time from the injection until the controller gave up on the call."""
    recover_seconds: FiniteFloat | None = None
    """The time until Ready.

    It counts from the injection, or from the fault's end if an Apply had to wait for that.
    """
    unharmed: Unharmed | None = None
    compared_with: tuple[History, ...] = ()
    judged_earlier: bool = False
    """True if an earlier midplan gave the verdict, from a history that cannot be judged again."""
    known: str = ""
    """The reason that a baseline gives for this cell."""

    @property
    def passed(self) -> bool:
        """Whether the run passed. Every command and every form of the report uses this rule."""
        return self.as_expected and not self.over_budget

    @property
    def as_expected(self) -> bool:
        return self.verdict in (self.history.expected or GOOD)

    @property
    def failed(self) -> bool:
        """Whether the run shows a failure. One that proves nothing neither passes nor fails."""
        return not self.passed and self.verdict not in ("inconclusive", "skipped")

    @property
    def over_budget(self) -> bool:
        notice, budget = self.history.notice_seconds, self.history.notice_budget
        return self.verdict in GOOD and bool(notice and budget and notice > budget)

    @property
    def resource(self) -> dict[str, Any] | None:
        """The resource at the end of the run. A run that was loaded from a file has none."""
        return self.history.resource

    @property
    def pods(self) -> tuple[dict[str, Any], ...]:
        """The operator's and the workers' pods at the end of the run."""
        return self.history.pods

    @property
    def advice(self) -> dict[str, str]:
        """What to fix and the facts that help with it, by heading. A good verdict has none."""
        if self.verdict in (*GOOD, "skipped"):
            return {}
        last = latest(self.history.timeline, Finished) or Finished(text="")
        parts = {
            "What to fix": what_to_fix(self.verdict, self.history, self.compared_with),
            "Last status": last.status,
            "Last error of the operator": last.error,
            "Parked in": last.stack,
        }
        return {heading: text for heading, text in parts.items() if text}

    @property
    def advice_lines(self) -> list[str]:
        return [f"{heading}: {text}" for heading, text in self.advice.items()]

    @property
    def story(self) -> list[str]:
        """The key entries, with their times counted from the fault."""
        zero = self.history.zero
        return [f"{e.t - zero:+7.2f}s {e.lane}: {e.text}" for e in key_entries(self.history)]

    def entries(self, *kinds: Kind) -> list[Entry]:
        return of_kind(self.history.timeline, *kinds)

    def to_json(self) -> dict[str, Any]:
        judged = {
            "verdict": self.verdict,
            "passed": self.passed,
            "known": self.known,
            "why": list(self.why),
            "advice": self.advice,
            "detect_seconds": self.detect_seconds,
            "recover_seconds": self.recover_seconds,
            "unharmed": self.unharmed and self.unharmed.model_dump(),
            "judged_earlier": self.judged_earlier,
        }
        return judged | self.history.model_dump(mode="json")

    def __repr__(self) -> str:
        run = self.history
        title = f"{run.title}: {self.verdict}. {' '.join(self.why)}"
        return "\n".join([title, *self.story, *self.advice_lines, f"Replay: {run.replay}"])


def exit_code(outcomes: Sequence[Outcome]) -> int:
    """Returns 0 if the cells passed, 1 if one failed, and 3 if the run proves nothing.

    A skipped cell and a known failure fail nothing, but at least one cell has to be judged.
    """
    ran = [each for each in outcomes if each.verdict != "skipped"]
    new = [each for each in ran if not (each.passed or each.known)]
    if any(each.failed for each in new):
        return 1
    return 0 if ran and not new else 3
