"""Flux's conventions, and what each outcome leaves in status."""

import pytest

from midplan.controller.terraform.resource.status import Basis, Goal, Offer, Status
from midplan.controller.terraform.resource.transitions import (
    MAX_RECORDS,
    Failed,
    Stalled,
    Transitions,
    Waiting,
)
from midplan.controller.terraform.resource.writer import StatusWriter
from midplan.runtime.conditions import REQUESTED_AT

GOAL = Goal(generation=2, revision="r1", inputs="i", request="q")
OFFER = Offer(
    id="plan-1",
    revision="r1",
    basis=Basis(module="m", settings="s", variables="v", environment="e"),
)
OUTCOMES = {
    "ready": lambda t: t.converged(GOAL, "Done", "done", []),
    "stalled": lambda t: t.not_ready(Stalled("No", "no"), GOAL),
    "failed": lambda t: t.not_ready(Failed("No", "no"), GOAL),
    "waiting": lambda t: t.not_ready(Waiting("No", "no"), GOAL),
    "lost": lambda t: t.runner_lost("lost", GOAL),
    "pending": lambda t: t.awaiting_approval(GOAL, OFFER, "approve"),
}


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_observed_generation_advances_on_ready_or_stalled_alone(terraform, outcome):
    status = OUTCOMES[outcome](Transitions(terraform(), Status(), 0))
    assert status.observed_generation == (2 if outcome in ("ready", "stalled") else -1)
    assert {condition.observed_generation for condition in status.conditions} == {2}


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_the_token_is_copied_when_a_reconcile_ends_however_it_ends(terraform, outcome):
    after = Transitions(
        terraform(metadata={"annotations": {REQUESTED_AT: "any text"}}), Status(), 0
    )
    assert after.progressing("Planning").last_handled_reconcile_at is None
    assert OUTCOMES[outcome](after).last_handled_reconcile_at == "any text"


def test_the_interval_has_five_percent_of_jitter(terraform):
    writer = StatusWriter(None, None, terraform(), lambda: 0)
    waits = [OUTCOMES["ready"](t := writer.next).next_run.until - t.now for _ in range(200)]
    assert 95 <= min(waits) < max(waits) <= 105


def test_an_apply_for_an_older_generation_does_not_make_the_object_ready(terraform):
    status = OUTCOMES["ready"](Transitions(terraform(metadata={"generation": 3}), Status(), 0))
    assert (status.condition("Ready").status, status.next_run) == ("Unknown", None)
    assert status.last_applied_revision == "r1"


def test_a_loss_closes_a_plan_but_leaves_an_apply_open(terraform, record):
    before = Status(calls=(record("Plan"), record("Apply")))
    plan, apply = OUTCOMES["lost"](Transitions(terraform(), before, 105)).calls
    assert (plan.until, apply.until) == (1005, None)


def test_records_are_bounded_and_keep_the_first_and_the_last(terraform, record):
    status = Status()
    for number in range(100):
        status = Transitions(terraform(), status, 0).calling(record(pod=str(number)), "Planning")
    assert len(status.calls) == MAX_RECORDS
    assert (status.calls[0].pod, status.calls[-1].pod) == ("0", "99")


def test_a_status_survives_the_wire(terraform, record):
    status = Status(calls=(record("Apply", goal=GOAL, deadline=12.345678),), last_plan_at=1.5)
    assert Status.model_validate(status.wire()) == status


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_our_own_status_is_unedited_and_an_edited_one_is_not(terraform, outcome):
    ours = Status.model_validate(OUTCOMES[outcome](Transitions(terraform(), Status(), 0)).wire())
    assert ours.unedited
    assert Transitions(terraform(), ours, 0).starting(GOAL).unedited
    assert not ours.replace(conditions=()).unedited
    if ours.next_run:
        after = Transitions(terraform(), ours.replace(reconciliation_failures=0), 0)
        assert not after.progressing("Planning").unedited
