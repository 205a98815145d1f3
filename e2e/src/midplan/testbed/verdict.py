"""The verdict, as a pure function of a recording, so that a saved run can be judged again."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from midplan.testbed.invariants import violations
from midplan.testbed.timeline import Entry, Kind, Recording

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

    def entries(self, *kinds: Kind) -> list[Entry]:
        return [entry for entry in self.recording.timeline if entry.kind in kinds]

    def to_json(self) -> dict[str, Any]:
        judged = {
            "verdict": self.verdict,
            "why": list(self.why),
            "detect_seconds": self.detect_seconds,
            "recover_seconds": self.recover_seconds,
        }
        return judged | self.recording.model_dump(mode="json")

    def __str__(self) -> str:
        run = self.recording
        return f"{run.policy} + {run.fault} at {run.at}: {self.verdict}. {' '.join(self.why)}"


def judge(recording: Recording) -> Outcome:
    entries = recording.timeline
    start = next((i for i, entry in enumerate(entries) if entry.kind == "injected"), len(entries))
    first: dict[Kind, Entry] = {entry.kind: entry for entry in reversed(entries[start:])}
    if missed := next((entry for entry in entries if entry.kind == "missed"), None):
        verdict: Verdict = "skipped" if missed.data.get("unsupported") else "inconclusive"
        return Outcome(recording, verdict, (f"The fault did not land: {missed.text}.",))
    if "landed" not in first or "finished" not in first:
        return Outcome(
            recording, "inconclusive", ("Nothing proves that the fault ran its course.",)
        )
    verdict, why = _decide(recording, first)
    if broken := violations(entries):
        verdict, why = "unsafe", [f"Broke {violation}." for violation in broken[:10]]
    injected, failed, ready = first["injected"].t, first.get("failed"), first.get("ready")
    detect = round(failed.t - injected, 3) if failed else None
    recover = None
    if ready and verdict in ("survived", "recovered"):
        ended = first.get("ended") if recording.at in _MUST_AWAIT_PROOF else None
        recover = round(ready.t - (ended.t if ended and ended.t < ready.t else injected), 3)
    why.insert(0, f"The fault landed: {first['landed'].text}.")
    return Outcome(recording, verdict, tuple(why), detect, recover)


def _decide(recording: Recording, first: dict[Kind, Entry]) -> tuple[Verdict, list[str]]:
    """`first` has the first entry of each kind since the injection."""
    entries, bound = recording.timeline, recording.bound
    failed, injected = first.get("failed"), first["injected"].t
    lapses = [entry.t for entry in entries if entry.kind == "not-ready"]
    ready = "ready" in first and all(t <= first["ready"].t for t in lapses)
    earlier = {e.data["uid"] for e in entries if e.kind == "pod" and e.t <= injected}
    replaced = any(e.kind == "pod" and e.data["uid"] not in earlier for e in entries)
    if "unclear" in first:
        return "inconclusive", [first["unclear"].text]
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
