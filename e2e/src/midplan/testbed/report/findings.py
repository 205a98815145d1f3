"""What a matrix or a sweep found, in the words that every form of the report uses."""

from collections.abc import Sequence
from dataclasses import dataclass

from midplan.testbed.check.finding import GOOD
from midplan.testbed.report import common, sweep
from midplan.testbed.verdict.causes import by_cause
from midplan.testbed.verdict.outcome import Outcome


@dataclass(frozen=True)
class Finding:
    title: str
    story: dict[str, str]
    """It is that of the first cell."""
    outcomes: list[Outcome]

    @property
    def replay(self) -> str:
        return self.outcomes[0].history.replay


def findings_of(outcomes: Sequence[Outcome]) -> list[Finding]:
    """Gives each cause of a new failure once."""
    causes = by_cause([each for each in outcomes if not each.known])
    return [
        Finding(f"Finding {number}: {cause}", cells[0].story, [each.outcome for each in cells])
        for number, (cause, cells) in enumerate(causes.items(), 1)
    ]


def notes(outcomes: Sequence[Outcome]) -> list[str]:
    """Has a line for each reason that a cell is inconclusive, known, or known and passing."""

    def note(each: Outcome) -> tuple[str, str]:
        if not each.known:
            return "Inconclusive", " ".join(each.why)
        if each.passed:
            return "Now passing", f"Take it out of the baseline, which says: {each.known}"
        return "Known", each.known

    groups: dict[tuple[str, str], list[Outcome]] = {}
    for each in (each for each in outcomes if each.known or each.verdict == "inconclusive"):
        groups.setdefault(note(each), []).append(each)
    rows = len({each.history.policy for each in outcomes}) > 1
    return [
        f"{kind}: {cell_names(cells, with_rows=rows)}. {text}"
        for (kind, text), cells in groups.items()
    ]


def untested(outcomes: Sequence[Outcome]) -> list[str]:
    return sweep.omissions(outcomes) if sweep.is_sweep(outcomes) else common.gaps(outcomes)


def tally(outcomes: Sequence[Outcome]) -> str:
    new = [each for each in outcomes if not (each.known or each.passed)]
    known = sum(bool(each.known) and not each.passed for each in outcomes)
    skipped, unsure = (sum(e.verdict == v for e in new) for v in ("skipped", "inconclusive"))
    foreseen = sum(each.passed and each.verdict not in GOOD for each in outcomes)
    found = common.count(len(by_cause(new)), "new finding" if known else "finding")
    return (
        f"{found} in {common.count(len(outcomes), 'cell')}: "
        f"{sum(each.passed for each in outcomes)} passed, {sum(each.failed for each in new)} "
        f"failed, {f'{known} known, ' if known else ''}{unsure} inconclusive, {skipped} skipped "
        "and so not tested."
    ) + (f" Of those that passed, {foreseen} went wrong just as expected." if foreseen else "")


def cell_names(outcomes: Sequence[Outcome], *, with_rows: bool = False) -> str:
    """Names cells by their faults, with each point once."""

    def place(each: Outcome) -> str:
        return each.history.at + (f" for {each.history.policy}" if with_rows else "")

    return "; ".join(
        f"{', '.join(each.history.fault for each in cells)} at {at}"
        for at, cells in common.grouped(outcomes, place).items()
    )
