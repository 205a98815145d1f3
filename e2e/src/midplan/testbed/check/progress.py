"""Does every step end, and does the operator react to the fault in time?"""

from collections.abc import Iterator, Sequence

from midplan.testbed.check.finding import Finding
from midplan.testbed.check.reactions import first_notice, reactions, took_another_worker
from midplan.testbed.check.wedge import (
    answered_nudge,
    sign_of_life,
    signs_of_a_wedge,
    wrote_since_fault,
)
from midplan.testbed.history import History, StepSeen
from midplan.testbed.history.entries import (
    FaultEnded,
    Finished,
    PodChanged,
    StatusChanged,
    latest,
    select,
)
from midplan.testbed.history.steps import KEEP_PODS_RUNNING


def check(history: History, unharmed: Sequence[History]) -> Iterator[Finding]:
    steps = history.steps
    for step in steps:
        if not step.done:
            yield _unfinished(history, step, unharmed)
        if step.first("overdue") and (step.done or step.gave_up):
            yield from _late(history, step, unharmed)
    if steps and steps[-1].settled:
        yield _passed(history, unharmed)


def _unfinished(history: History, step: StepSeen, unharmed: Sequence[History]) -> Finding:
    never = f"The step {step.name} never ended, which is when {step.began.sign}."
    if not history.harmed and step.began.action != "delete":
        pods = last.pods if (last := latest(history.timeline, Finished)) else ""
        return Finding("inconclusive", f"It did not finish unharmed. {never}\n{pods}".strip())
    if not history.harmed:
        return Finding("stuck", f"Even with no fault, its deletion fails. {never}")
    if step.gave_up:
        after = step.gave_up.t - (step.first("injected") or step.began).t
        text = f"After {after:.2f}s the operator gave up, and said so: {step.gave_up.text}."
        return Finding("gave-up", text)
    reacted = reactions(step, unharmed)
    silent = step.first("landed") and not reacted
    opening = f"No reaction was seen within the bound of {history.bound:g}s." if silent else never
    if signs := signs_of_a_wedge(step, unharmed, history.bound):
        return Finding("wedged", " ".join([opening, *signs]))
    if _had_no_worker_to_try(step, history):
        return Finding(
            "inconclusive",
            f"{never} The operator noticed and is not wedged, but the worker never came back, and "
            "is not the operator's to replace. Give the worker a liveness probe, or raise bound.",
        )
    sentences = [_noticed(step, unharmed), opening, sign_of_life(step)]
    if silent:
        sentences.append(never)
    if status := latest(step.entries, StatusChanged):
        sentences.append(f"Last seen: {status.text}")
    return Finding("stuck", " ".join(filter(None, sentences)))


def _had_no_worker_to_try(step: StepSeen, history: History) -> bool:
    """Returns whether a live operator was left with a silent worker that Kubernetes looks after."""
    after = step.since("injected")
    long_lived = step.victim and step.victim.owner in KEEP_PODS_RUNNING
    healed = any(each.spared for each in select(after, FaultEnded))
    replaced = any(pod.state == "running" for pod in select(after, PodChanged))
    alive = answered_nudge(step.entries) and wrote_since_fault(step)
    return bool(history.harm.silent and long_lived and alive and not (healed or replaced))


def _late(history: History, step: StepSeen, unharmed: Sequence[History]) -> Iterator[Finding]:
    """An operator that waits out a lasting fault, and then needs no other worker, is not late."""
    if step.done in step.since("ended") and not took_another_worker(step, unharmed):
        return
    overdue = step.since("overdue")
    first = next((e for e in reactions(step, unharmed) if e in overdue), step.done or step.gave_up)
    assert first
    after = first.t - (step.first("injected") or step.began).t
    yield Finding(
        "late",
        f"The step {step.name} was overdue, under a bound of {history.bound:g}s. It went on only "
        f"after {after:.2f}s, and a change to the object: {first.text}.",
        timed=True,
    )


def _passed(history: History, unharmed: Sequence[History]) -> Finding:
    if not (step := history.harmed_step):
        return Finding("survived", "With no fault, every step ended, the deletion too.")
    noticed = _noticed(step, unharmed)
    if took_another_worker(step, unharmed):
        text = f"{noticed} Another worker took the step {step.name} to its end."
        return Finding("recovered", text.strip())
    if step.done in step.before_fault:
        return Finding("survived", f"The step {step.name} had ended by then, and the rest did too.")
    if step.victim and any(busy.uid.startswith(f"{step.victim.uid}/") for busy in step.busy):
        return Finding(
            "survived",
            "Kubernetes restarted the worker in place, and the work was done there. Nothing shows "
            "that the operator noticed: vanish is the same death with no restart.",
        )
    return Finding("survived", f"The step {step.name} ended, and needed no other worker.")


def _noticed(step: StepSeen, unharmed: Sequence[History]) -> str:
    notice, injected = first_notice(step, unharmed), step.first("injected")
    if not (notice and injected):
        return ""
    return f"It was noticed after {notice.t - injected.t:.2f}s: {notice.text.rstrip('.')}."
