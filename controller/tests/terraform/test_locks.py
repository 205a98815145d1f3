from dataclasses import replace

import pytest

from midplan.controller.terraform.prerequisites.backend import Lock
from midplan.controller.terraform.resource.transitions import Waiting
from midplan.controller.terraform.run.locks import may_release

PLAN = Lock("id", "tf@p", "OperationTypePlan", 1001)
APPLY = replace(PLAN, operation="OperationTypeApply")
INIT = replace(PLAN, operation="init")


def judge(lock, records):
    try:
        return "release" if may_release(lock, records) else "foreign"
    except Waiting:
        return "await-proof"


@pytest.mark.parametrize(
    ("lock", "call", "stopped", "ruling"),
    [
        (PLAN, "Plan", False, "release"),
        (APPLY, "Apply", False, "await-proof"),
        (APPLY, "Apply", True, "release"),
        (INIT, "Init", False, "await-proof"),
        (INIT, "Init", True, "release"),
        (APPLY, "Plan", True, "foreign"),
        (replace(PLAN, owner="ops@laptop"), "Plan", True, "foreign"),
        (replace(PLAN, created=999.9), "Plan", True, "foreign"),
        (replace(PLAN, created=1011), "Plan", True, "foreign"),
    ],
)
def test_a_lock_is_ours_only_by_owner_operation_and_time(record, lock, call, stopped, ruling):
    assert judge(lock, [record(call).ended(110, stopped=stopped)]) == ruling


def test_no_age_makes_an_unrecorded_lock_ours():
    assert judge(replace(PLAN, created=0), []) == "foreign"


def test_an_earlier_death_still_vouches_for_its_lock(record):
    later = record("Init", since=2000.0).ended(110)
    assert judge(PLAN, [record().ended(110), later]) == "release"


def test_a_loss_is_dated_once(record):
    assert record().ended(110).ended(500, stopped=True).until == 1010


@pytest.mark.parametrize(
    ("lock", "call", "before_proof"), [(PLAN, "Plan", "release"), (INIT, "Init", "await-proof")]
)
@pytest.mark.parametrize(
    ("exited_at", "after_proof"), [(1014, "release"), (None, "release"), (1011, "foreign")]
)
def test_a_lock_that_a_lost_runner_took_before_it_stopped_is_ours(
    record, lock, call, before_proof, exited_at, after_proof
):
    lost, late = record(call).ended(110), replace(lock, created=1013)
    assert judge(late, [lost]) == before_proof
    assert judge(late, [lost.proven_stopped(120, exited_at)]) == after_proof
    assert judge(replace(lock, created=1021), [lost.proven_stopped(120, exited_at)]) == "foreign"
