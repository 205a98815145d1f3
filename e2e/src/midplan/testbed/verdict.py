"""The verdict, as a pure function of a recording, so that a saved run can be judged again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from midplan.base.durations import format_duration
from midplan.testbed.invariants import controller_stays_up, violations
from midplan.testbed.timeline import Entry, Kind, Recording, Unharmed
from midplan.testbed.untested import could_hide

Verdict = Literal["survived", "recovered", "wedged", "stuck", "unsafe", "inconclusive", "skipped"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
EXIT_CODES: dict[Verdict, int] = {
    "survived": 0,
    "recovered": 0,
    "wedged": 1,
    "stuck": 1,
    "unsafe": 1,
    "inconclusive": 3,
    "skipped": 3,
}
GOOD: tuple[Verdict, ...] = ("survived", "recovered")
NO_FAULT = "none"
MAY_HAVE_FINISHED = (
    "The resource was done with no other worker seen at work, so the work may have "
    "ended before the fault took effect. Give the worker more to do."
)

_MUST_AWAIT_PROOF = ("apply", "after-apply")


@dataclass(frozen=True)
class Outcome:
    recording: Recording
    verdict: Verdict
    why: tuple[str, ...]
    detect_seconds: float | None = None
    """From the injection until the controller gave up on the call."""
    recover_seconds: float | None = None
    """From the injection until Ready, or from the fault's end if an Apply had to wait for it."""

    @property
    def passed(self) -> bool:
        """The one rule of passing, for every command and every form of the report."""
        return self.verdict in (self.recording.expected or GOOD) and not self.over_budget

    @property
    def over_budget(self) -> bool:
        notice, budget = self.recording.notice_seconds, self.recording.notice_budget
        return self.verdict in GOOD and bool(notice and budget and notice > budget)

    def entries(self, *kinds: Kind) -> list[Entry]:
        return [entry for entry in self.recording.timeline if entry.kind in kinds]

    def to_json(self) -> dict[str, Any]:
        judged = {
            "verdict": self.verdict,
            "passed": self.passed,
            "why": list(self.why),
            "detect_seconds": self.detect_seconds,
            "recover_seconds": self.recover_seconds,
        }
        return judged | self.recording.model_dump(mode="json")

    def __str__(self) -> str:
        run = self.recording
        return f"{run.policy} + {run.fault} at {run.at}: {self.verdict}. {' '.join(self.why)}"


def exit_code(outcomes: Sequence[Outcome]) -> int:
    """A skipped cell fails nothing, but at least one cell has to pass."""
    failed = [each for each in outcomes if not each.passed and each.verdict != "skipped"]
    if any(each.verdict != "inconclusive" for each in failed):
        return 1
    return 0 if not failed and any(each.passed for each in outcomes) else 3


def judge(recording: Recording) -> Outcome:
    entries = recording.timeline
    start = next((i for i, entry in enumerate(entries) if entry.kind == "injected"), len(entries))
    first: dict[Kind, Entry] = {entry.kind: entry for entry in reversed(entries[start:])}
    if unjudged := _unjudged(recording, first):
        return unjudged
    verdict, why = _decide(recording, first)
    if broken := _broken(recording, first):
        verdict, why = "unsafe", [f"Broke {violation}." for violation in broken[:10]]
    injected, failed, ready = first["injected"].t, first.get("failed"), first.get("ready")
    detect = recover = None
    if ready and verdict in GOOD:
        ended = first.get("ended") if recording.at in _MUST_AWAIT_PROOF else None
        recover = round(ready.t - (ended.t if ended and ended.t < ready.t else injected), 3)
    if recording.fault != NO_FAULT:
        detect = round(failed.t - injected, 3) if failed else None
        why.insert(0, f"The fault landed: {first['landed'].text}.")
    outcome = Outcome(recording, verdict, tuple(why), detect, recover)
    return replace(outcome, why=(*why, _overspent(recording))) if outcome.over_budget else outcome


def as_baseline(unharmed: Outcome) -> Unharmed:
    """What other runs need to know of a run with the fault `none`."""
    if unharmed.verdict in ("inconclusive", "skipped") or not unharmed.entries("ready"):
        return Unharmed(problem=" ".join(unharmed.why))
    seconds = unharmed.entries("ready")[-1].t - unharmed.entries("aimed")[0].t
    leftovers = unharmed.entries("finished")[0].data.get("leftovers", ())
    return Unharmed(seconds=round(max(seconds, 0), 3), leftovers=len(leftovers))


def _unjudged(recording: Recording, first: dict[Kind, Entry]) -> Outcome | None:
    """The outcome of a run that did not get as far as its last look."""
    stop = next((e for e in recording.timeline if e.kind in ("missed", "aborted")), None)
    if stop and stop.data.get("unsupported"):
        why = f"Not tested: {stop.text}.", could_hide(recording.fault)
        return Outcome(recording, "skipped", tuple(filter(None, why)))
    if stop and stop.kind == "aborted":
        reason = f"The run was cut short: {stop.text}."
    elif stop and recording.fault == NO_FAULT:
        reason = f"It did not finish unharmed: {stop.text}."
    elif stop:
        reason = f"The fault did not land: {stop.text}."
    elif "landed" in first and "finished" in first:
        return None
    elif recording.unharmed and recording.unharmed.problem:
        reason = f"Not run, since the run with no fault failed. {recording.unharmed.problem}"
    else:
        reason = "Nothing proves that the fault ran its course."
    return Outcome(recording, "inconclusive", (reason,))


def _broken(recording: Recording, first: dict[Kind, Entry]) -> list[str]:
    entries, unharmed = recording.timeline, recording.unharmed
    broken = violations(entries)
    visits = {entry.data["number"]: entry.data for entry in entries if entry.kind == "visit"}
    if "ready" in first and visits and (last := visits[max(visits)])["outcome"] == "hung-up":
        broken.append(
            f"killed_work_is_not_done: it is Ready, but its last {last['gate']} was cut short"
        )
    if (unharmed and unharmed.problem) or (recording.fault == NO_FAULT and "ready" not in first):
        return broken  # the rest blames the fault, and this subject fails without one
    broken += controller_stays_up(entries, 1 if recording.fault == "controller-kill" else 0)
    if not unharmed:
        return broken
    if _work_was_cut(recording, first) and not first["unworked"].data.get("allowed"):
        broken.append(
            f"killed_work_is_not_done: {first['unworked'].text}. Unharmed, the work takes "
            f"{unharmed.seconds:.1f}s. If the operator means it, allow skipped-work in its file"
        )
    if len(left := first["finished"].data.get("leftovers", ())) > unharmed.leftovers:
        broken.append(
            f"nothing_leaks: it left behind {', '.join(left)}, where its unharmed run leaves "
            f"{unharmed.leftovers}. If the operator means it, allow leftover-pods in its file"
        )
    return broken


def _work_was_cut(recording: Recording, first: dict[Kind, Entry]) -> bool:
    """It is done with no other worker, and the victim had far too little time to have done it."""
    if "unworked" not in first or not recording.unharmed:
        return False
    aimed = next((e for e in recording.timeline if e.kind == "aimed"), first["injected"])
    had = min(first["landed"].t, first.get("ready", first["landed"]).t) - aimed.t
    return recording.unharmed.seconds >= max(2 * had, had + 1)


def _overspent(recording: Recording) -> str:
    notice = format_duration(round(recording.notice_seconds or 0, 1))
    return (
        f"But under its own timers it would take {notice} to notice, which is over the budget of "
        f"{format_duration(recording.notice_budget or 0)}. Shorten them, or raise --notice-budget."
    )


def _decide(recording: Recording, first: dict[Kind, Entry]) -> tuple[Verdict, list[str]]:
    """`first` has the first entry of each kind since the injection."""
    lapses = [entry.t for entry in recording.timeline if entry.kind == "not-ready"]
    ready = "ready" in first and all(t <= first["ready"].t for t in lapses)
    if recording.fault == NO_FAULT:
        if ready:
            return "survived", ["With no fault, the object became Ready."]
        pods = first["finished"].data.get("pods", "")
        reason = f"It did not finish unharmed: Ready did not come and stay.\n{pods}"
        return "inconclusive", [reason.strip()]
    if recording.unharmed and (problem := recording.unharmed.problem):
        return "inconclusive", [
            "Its recovery cannot be judged, as it fails with no fault.",
            problem,
        ]
    if "unclear" in first:
        return "inconclusive", [first["unclear"].text]
    if "unworked" in first:
        return _decide_unworked(recording, first, ready)
    return _decide_recovery(recording, first, ready)


def _decide_unworked(
    recording: Recording, first: dict[Kind, Entry], ready: bool
) -> tuple[Verdict, list[str]]:
    """Where the target's file does not allow it, `_broken` overrides this."""
    if not _work_was_cut(recording, first):
        return "inconclusive", [MAY_HAVE_FINISHED]
    if not ready:
        return "stuck", ["The resource was done, but did not stay so."]
    if first.get("failed", first["ready"]).t > first["landed"].t + recording.bound:
        return "inconclusive", [f"It was done, but after the bound of {recording.bound:g}s."]
    return "recovered", ["It was done with no worker busy since, which the target's file allows."]


def _decide_recovery(
    recording: Recording, first: dict[Kind, Entry], ready: bool
) -> tuple[Verdict, list[str]]:
    entries, bound = recording.timeline, recording.bound
    failed, injected = first.get("failed"), first["injected"].t
    earlier = {e.data["uid"] for e in entries if e.kind == "pod" and e.t <= injected}
    replaced = any(e.kind == "pod" and e.data["uid"] not in earlier for e in entries)
    if ready and not replaced:
        if any(e.kind == "visit" and e.data["outcome"] == "hung-up" for e in entries):
            return "inconclusive", ["The same worker finished, but it had to start its run again."]
        return "survived", ["The same worker finished its run, and the object is Ready."]
    if failed is None:
        calls = [entry for entry in entries if entry.kind == "call"]
        pending = not calls or calls[-1].data["call"]  # another operator's calls cannot be seen
        if pending and "nudged" in first and "nudge-handled" not in first and not replaced:
            parked = f" It is parked in {calls[-1].text}." if calls else ""
            return "wedged", [
                f"No failure was seen within the bound of {bound:g}s.{parked}",
                "A requestedAt nudge was absorbed.",
            ]
        return "inconclusive", ["The call was neither seen to fail nor seen to be pending."]
    if failed.t > first["landed"].t + bound:
        late = f"The call did fail, but after the bound of {bound:g}s."
        return "inconclusive", [late, "On a slow cluster, raise MIDPLAN_TIME_SCALE."]
    noticed = f"It was noticed after {failed.t - injected:.2f}s: {failed.text.rstrip('.')}."
    if "requeued" not in first:
        return "stuck", [noticed, "The key was not requeued."]
    if not ready:
        states = [entry.text for entry in entries if entry.kind == "status"]
        last = f" Last seen: {states[-1]}" if states else ""
        return "stuck", [noticed, f"The key was requeued, but Ready did not come and stay.{last}"]
    return "recovered", [noticed, "The key was requeued, and a new pod took the object to Ready."]
