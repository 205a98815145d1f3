"""A baseline lists the cells that are known to fail, so that only a new failure fails a run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

import yaml
from pydantic import AfterValidator, Field

from midplan.base.documents import FileModel
from midplan.base.errors import UsageError, choose, suggest
from midplan.chaos.faults import CHOICES, WRITE_FAULTS
from midplan.testbed.check.finding import GOOD, VERDICTS
from midplan.testbed.verdict.causes import Failure
from midplan.testbed.verdict.outcome import Outcome


def _one_of(kind: str, known: Sequence[str]) -> AfterValidator:
    def check(word: str) -> str:
        try:
            return choose(kind, word, known)
        except UsageError as error:
            raise ValueError(str(error)) from None

    return AfterValidator(check)


class Known(FileModel, str_strip_whitespace=True, str_min_length=1, coerce_numbers_to_str=True):
    """A key that is left out matches every cell."""

    target: str | None = None
    fault: Annotated[str, _one_of("fault", [*(CHOICES | WRITE_FAULTS)])]
    at: str | None = None
    verdict: Annotated[str, _one_of("verdict", VERDICTS)] | None = None
    reason: str

    def names(self, target: str, fault: str, at: str) -> bool:
        return self.fault == fault and _fits(self.at, at) and _fits(self.target, target)

    def covers(self, outcome: Outcome) -> bool:
        return self.names(outcome.history.policy, outcome.history.fault, outcome.history.at)

    def excuses(self, outcome: Outcome) -> bool:
        """A known failure may be a race, which is inconclusive. Its fault must have landed."""
        if outcome.verdict == "inconclusive":
            return bool(outcome.history.harmed_step)
        return outcome.failed and self.verdict in (None, outcome.verdict)


class BaselineFile(FileModel):
    version: Literal[1] = 1
    known: list[Known] | None = Field(description="It is empty once every failure is fixed.")


@dataclass(frozen=True)
class Baseline:
    known: Sequence[Known] = ()

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> Self:
        """Lists the cells that did not pass. A lone row is not named, so it may be renamed."""
        rows = {each.history.policy for each in outcomes}
        return cls(
            [
                Known(
                    target=each.history.policy if len(rows) > 1 else None,
                    fault=each.history.fault,
                    at=each.history.at,
                    verdict=each.verdict,
                    reason=each.known or _reason(each),
                )
                for each in outcomes
                if not each.passed and each.verdict != "skipped"
                if each.history.fault in CHOICES | WRITE_FAULTS
            ]
        )

    def names(self, target: str, fault: str, at: str) -> bool:
        return any(each.names(target, fault, at) for each in self.known)

    def mark(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Gives its reason to each known failure, and to the cells of an entry that all pass."""
        reasons: dict[int, str] = {}
        for entry in self.known:
            cells = {
                index: each
                for index, each in enumerate(outcomes)
                if entry.covers(each) and each.verdict != "skipped"
            }
            fixed = all(each.passed and each.verdict in GOOD for each in cells.values())
            marked = (index for index, each in cells.items() if fixed or entry.excuses(each))
            reasons |= dict.fromkeys(marked, entry.reason)
        return [replace(each, known=reasons.get(i, "")) for i, each in enumerate(outcomes)]

    def near_misses(self, marked: Sequence[Outcome]) -> Iterator[str]:
        """Names each entry that has no cell here, although its fault has a new failure.

        That is no error, since one file may serve a matrix, a sweep and a part of either.
        """
        for entry in self.known:
            new = [o.history for o in marked if o.failed and not o.known]
            new = [run for run in new if run.fault == entry.fault]
            if not new or any(map(entry.covers, marked)):
                continue
            if points := [run.at for run in new if _fits(entry.target, run.policy)]:
                wrong, hint = f"at {entry.at}", suggest(entry.at or "", points)
            else:
                rows = (run.policy for run in new)
                wrong, hint = f"for {entry.target}", suggest(entry.target or "", rows)
            yield f"The baseline lists {entry.fault} {wrong}, which is no cell of this run. {hint}"

    def to_yaml(self) -> str:
        known = [each.model_dump(exclude_none=True) for each in self.known]
        text = yaml.safe_dump({"version": 1, "known": known}, sort_keys=False, allow_unicode=True)
        return f"# Known failures, for midplan's --baseline. Say why each one may stay.\n{text}"


def _fits(wanted: str | None, name: str) -> bool:
    return wanted is None or wanted.casefold() == name.casefold()


def _reason(outcome: Outcome) -> str:
    return Failure(outcome).cause if outcome.failed else "It was inconclusive"
