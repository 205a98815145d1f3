"""The verdict, as a pure function of histories, so that a saved run can be judged again."""

from collections.abc import Sequence

from midplan.base.durations import format_duration
from midplan.testbed.check import findings
from midplan.testbed.check.finding import GOOD, VERDICTS, Finding, Verdict
from midplan.testbed.check.reactions import first_notice
from midplan.testbed.check.wedge import answers_nudge, answers_sibling
from midplan.testbed.history import History, StepSeen, usual_steps
from midplan.testbed.history.entries import FaultMissed, first_of, select
from midplan.testbed.verdict.advice import could_hide
from midplan.testbed.verdict.outcome import Outcome, Unharmed

_MUST_AWAIT_PROOF = ("apply", "after-apply")
_MAX_REASONS = 10


def judge(history: History, unharmed: Sequence[History] = ()) -> Outcome:
    verdict, reasons = _decide(history, unharmed)
    why = [finding.text for finding in reasons]
    if history.repeat and (history.at_write or rests_on_time(history, unharmed)):
        second, _ = _decide(history.model_copy(update={"timeline": history.repeat}), unharmed)
        if second == verdict:
            why.append("A second trial ended the same way.")
        elif history.at_write and second not in (*GOOD, "inconclusive", "skipped"):
            why.append(f"A second trial failed too, as {second}.")
        else:
            opening = f"One trial was {verdict}, but a second was {second}: load, or a race."
            verdict, why = "inconclusive", [opening, *why]
    step = history.harmed_step
    if step and (landed := step.first("landed")):
        why.insert(0, f"The fault landed: {landed.text}.")
    notice, budget = history.notice_seconds or 0, history.notice_budget
    if verdict in GOOD and budget and notice > budget:
        why.append(
            f"But under its own timers it would take {format_duration(round(notice, 1))} to "
            f"notice, which is over the budget of {format_duration(budget)}. Shorten them, or "
            "raise --notice-budget."
        )
    timed = step if history.harmed else next(iter(history.steps), None)
    reaction = first_notice(step, unharmed) if step else None
    return Outcome(
        history,
        verdict,
        tuple(why),
        round(step.seconds_until(reaction), 3) if step and reaction else None,
        _recover_seconds(timed, history.at) if timed and verdict in (*GOOD, "late") else None,
        _summary(unharmed, timed) if unharmed else None,
        tuple(unharmed),
    )


def rests_on_time(history: History, unharmed: Sequence[History]) -> bool:
    """Returns whether only findings that load could explain stand behind the verdict."""
    _, reasons = _decide(history, unharmed)
    return all(finding.timed for finding in reasons if finding.verdict)


def problem_of(unharmed: Sequence[History]) -> str:
    """Returns why other runs cannot be compared with these, or "" if they can."""
    for run in unharmed:
        found = _why_not_judged(run, ()) or findings(run, ())
        if problems := [each.text for each in found if each.verdict in ("inconclusive", "skipped")]:
            return " ".join(problems)
    return ""


def _decide(history: History, unharmed: Sequence[History]) -> tuple[Verdict, list[Finding]]:
    """Returns the gravest verdict that a finding calls for, and the findings that explain it."""
    found = _why_not_judged(history, unharmed) or findings(history, unharmed)
    if not any(finding.verdict for finding in found):
        found.append(Finding("inconclusive", "Nothing shows that the workload ran to its end."))
    verdict = next(v for v in VERDICTS if any(finding.verdict == v for finding in found))
    reasons = [finding for finding in found if finding.verdict == verdict][:_MAX_REASONS]
    return verdict, reasons + [finding for finding in found if not finding.verdict]


def _why_not_judged(history: History, unharmed: Sequence[History]) -> list[Finding]:
    """Returns a finding for a trial that did not reach its end, or whose fault did not land."""
    # What cannot be deployed on this cluster shows that in its unharmed runs.
    lacking = (e for run in unharmed for e in select(run.timeline, FaultMissed) if e.unsupported)
    stop = first_of(history.timeline, "missed", "aborted") or next(lacking, None)
    if isinstance(stop, FaultMissed) and stop.unsupported:
        return [Finding("skipped", f"Not tested: {stop.text}. {could_hide(history)}".strip())]
    if stop and stop.kind == "aborted":
        reason = f"The run was cut short: {stop.text}."
    elif stop and not history.harmed:
        reason = f"It did not finish unharmed: {stop.text}."
    elif stop:
        reason = f"The fault did not land: {stop.text}."
    elif problem := problem_of(unharmed):
        reason = f"Not run, since the run with no fault failed. {problem}"
    elif first_of(history.timeline, "finished") and (history.harmed_step or not history.harmed):
        return []
    else:
        reason = "Nothing proves that the fault ran its course."
    return [Finding("inconclusive", reason)]


def _recover_seconds(step: StepSeen, point: str) -> float | None:
    if not step.done:
        return None
    start = step.first("injected") or step.first("busy") or step.began
    if point in _MUST_AWAIT_PROOF and step.follows(step.done, "ended"):
        start = step.first("ended") or start
    return round(max(step.done.t - start.t, 0), 3)


def _summary(unharmed: Sequence[History], step: StepSeen | None) -> Unharmed:
    usual = usual_steps(step.name, unharmed)[:1] if step else []
    objects = usual[0].settled.objects if usual and usual[0].settled else []
    return Unharmed(
        problem=problem_of(unharmed),
        seconds=(_recover_seconds(usual[0], "") or 0) if usual else 0,
        leftovers=sum(each.kind == "Pod" and each.fields is not None for each in objects),
        answers_nudge=answers_nudge(unharmed),
        answers_sibling=answers_sibling(unharmed),
    )
