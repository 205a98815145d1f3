"""Does every step end, and does the operator react to the fault in time?"""

from collections.abc import Iterator, Sequence

from midplan.chaos.faults import Harm
from midplan.testbed.check import wedge
from midplan.testbed.check.finding import Finding
from midplan.testbed.check.reactions import first_notice, reactions, took_another_worker
from midplan.testbed.history import History, StepSeen
from midplan.testbed.history.entries import (
    ApiCalled,
    Finished,
    PodChanged,
    StatusChanged,
    latest,
    select,
)
from midplan.testbed.history.steps import KEEP_PODS_RUNNING


def check(history: History, unharmed: Sequence[History]) -> Iterator[Finding]:
    for step in history.steps:
        cut_short = history.harm is Harm.DELETION and step is not history.steps[-1]
        if not (step.done or cut_short):
            yield _unfinished(history, step, unharmed)
        if step.first("overdue") and (step.done or step.gave_up):
            yield from _late(history, step, unharmed)
    if history.steps and history.steps[-1].settled:
        yield _passed(history, unharmed)


def _unfinished(history: History, step: StepSeen, unharmed: Sequence[History]) -> Finding:
    never = f"The step {step.name} never ended. It ends on this sign: {step.began.sign}."
    if not history.harmed and step.began.action != "delete":
        pods = last.pods if (last := latest(history.timeline, Finished)) else ""
        return Finding("inconclusive", f"It did not finish unharmed. {never}\n{pods}".strip())
    if not history.harmed:
        return Finding("stuck", f"Even with no fault, its deletion fails. {never}")
    if step.gave_up:
        after = step.seconds_until(step.gave_up)
        text = f"After {after:.2f}s the operator gave up, and said so: {step.gave_up.text}."
        return Finding("gave-up", text)
    silent = step.first("landed") and not (history.at_write or reactions(step, unharmed))
    opening = f"No reaction was seen within the bound of {history.bound:g}s." if silent else never
    hung_up = any(call.injected for call in select(history.timeline, ApiCalled))
    if history.harm is Harm.STALL and not hung_up:
        text = f"{never} After {history.bound:g}s the operator still waits for its answer."
        return Finding("wedged", text, cause="It waits for ever for a write's answer")
    if signs := wedge.signs_of_a_wedge(step, unharmed, history.bound):
        return Finding("wedged", " ".join([opening, *signs]))
    if _had_no_worker_to_try(step, history):
        return Finding(
            "inconclusive",
            f"{never} The operator noticed and is not wedged, but the worker never came back, and "
            "is not the operator's to replace. Give the worker a liveness probe, or raise bound.",
        )
    sentences = [_noticed(step, unharmed), opening, wedge.sign_of_life(step, unharmed)]
    if silent:
        sentences.append(never)
    if status := latest(step.entries, StatusChanged):
        sentences.append(f"Last seen: {status.text}")
    return Finding("stuck", " ".join(filter(None, sentences)))


def _had_no_worker_to_try(step: StepSeen, history: History) -> bool:
    """Returns whether a live operator was left with a silent worker that Kubernetes looks after."""
    long_lived = step.victim and step.victim.owner in KEEP_PODS_RUNNING
    replaced = any(pod.state == "running" for pod in select(step.since("injected"), PodChanged))
    alive = wedge.answered_nudge(step.entries) and wedge.wrote_since_fault(step)
    return bool(history.harm.silent and long_lived and alive and not (step.healed or replaced))


def _late(history: History, step: StepSeen, unharmed: Sequence[History]) -> Iterator[Finding]:
    """An operator that waits out a lasting fault, and then needs no other worker, is not late."""
    if step.follows(step.done, "ended") and not took_another_worker(step, unharmed):
        return
    overdue = (each for each in reactions(step, unharmed) if step.follows(each, "overdue"))
    first = next(overdue, step.done or step.gave_up)
    assert first
    yield Finding(
        "late",
        f"The step {step.name} was overdue, under a bound of {history.bound:g}s. It went on only "
        f"after {step.seconds_until(first):.2f}s, and a change to the object: {first.text}.",
        timed=True,
    )


def _passed(history: History, unharmed: Sequence[History]) -> Finding:
    if not (step := history.harmed_step):
        return Finding("survived", "With no fault, every step ended, the deletion too.")
    if history.harm is not Harm.DELETION and took_another_worker(step, unharmed):
        text = f"{_noticed(step, unharmed)} Another worker took the step {step.name} to its end."
        return Finding("recovered", text.strip())
    if step.done and not step.follows(step.done, "injected"):
        return Finding("survived", f"The step {step.name} had ended by then, and the rest did too.")
    if step.victim and any(busy.uid.startswith(f"{step.victim.uid}/") for busy in step.busy):
        return Finding(
            "survived",
            "Kubernetes restarted the worker in place, and the work was done there. Nothing shows "
            "that the operator noticed: vanish is the same death with no restart.",
        )
    return Finding("survived", f"The step {step.name} ended, and needed no other worker.")


def _noticed(step: StepSeen, unharmed: Sequence[History]) -> str:
    if not (notice := first_notice(step, unharmed)):
        return ""
    return f"It was noticed after {step.seconds_until(notice):.2f}s: {notice.text.rstrip('.')}."
