"""A judged experiment, and the one rule for whether it passed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from midplan.testbed.verdict.advice import what_to_fix
from midplan.testbed.verdict.entries import Entry, Finished, Kind, latest
from midplan.testbed.verdict.key_entries import injection_time, key_entries
from midplan.testbed.verdict.timeline import Recording

Verdict = Literal[
    "survived",
    "recovered",
    "late",
    "gave-up",
    "wedged",
    "stuck",
    "unsafe",
    "inconclusive",
    "skipped",
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
GOOD: tuple[Verdict, ...] = ("survived", "recovered")
UNJUDGED: tuple[Verdict, ...] = ("inconclusive", "skipped")


@dataclass(frozen=True, repr=False)
class Outcome:
    """A recording with its verdict. Printing it gives its report."""

    recording: Recording
    verdict: Verdict
    why: tuple[str, ...]
    detect_seconds: float | None = None
    """The time from the injection until the controller gave up on the call."""
    recover_seconds: float | None = None
    """The time until Ready.

    It counts from the injection, or from the fault's end if an Apply had to wait for that.
    """

    @property
    def passed(self) -> bool:
        """Whether the run passed. Every command and every form of the report uses this rule."""
        return self.verdict in (self.recording.expected or GOOD) and not self.over_budget

    @property
    def over_budget(self) -> bool:
        notice, budget = self.recording.notice_seconds, self.recording.notice_budget
        return self.verdict in GOOD and bool(notice and budget and notice > budget)

    @property
    def resource(self) -> dict[str, Any] | None:
        """The resource at the end of the run. A run that was loaded from a file has none."""
        return self.recording.resource

    @property
    def pods(self) -> tuple[dict[str, Any], ...]:
        """The operator's and the workers' pods at the end of the run."""
        return self.recording.pods

    @property
    def advice(self) -> dict[str, str]:
        """What to fix and the facts that help with it, by heading. A good verdict has none."""
        if self.verdict in (*GOOD, "skipped"):
            return {}
        last = latest(self.recording.timeline, Finished) or Finished(text="")
        fix = what_to_fix(self.verdict, self.recording.fault, last.stack)
        parts = {
            "What to fix": "" if self.verdict == "inconclusive" else fix,
            "Last status": last.status,
            "Last error of the operator": last.error,
            "Parked in": last.stack,
        }
        return {heading: text for heading, text in parts.items() if text}

    def entries(self, *kinds: Kind) -> list[Entry]:
        return [entry for entry in self.recording.timeline if entry.kind in kinds]

    def to_json(self) -> dict[str, Any]:
        judged = {
            "verdict": self.verdict,
            "passed": self.passed,
            "why": list(self.why),
            "advice": self.advice,
            "detect_seconds": self.detect_seconds,
            "recover_seconds": self.recover_seconds,
        }
        return judged | self.recording.model_dump(mode="json")

    def __repr__(self) -> str:
        run, zero = self.recording, injection_time(self.recording)
        lines = [
            f"{run.policy} + {run.fault} at {run.at}: {self.verdict}. {' '.join(self.why)}",
            *(f"{entry.t - zero:+7.2f}s {entry.lane}: {entry.text}" for entry in key_entries(run)),
            *(f"{heading}: {text}" for heading, text in self.advice.items()),
            f"Replay: {run.replay}",
        ]
        return "\n".join(lines)


def exit_code(outcomes: Sequence[Outcome]) -> int:
    """Returns 0 if the cells passed, 1 if one failed, and 3 if the run proves nothing.

    A skipped cell is not a failure, but at least one cell has to pass.
    """
    failed = [each for each in outcomes if not each.passed and each.verdict != "skipped"]
    if any(each.verdict != "inconclusive" for each in failed):
        return 1
    return 0 if not failed and any(each.passed for each in outcomes) else 3
