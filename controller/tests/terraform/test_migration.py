"""A status that 0.1.0 stored. e2e/tests/cluster/test_upgrade.py runs the releases themselves."""

from midplan.controller.terraform.resource.crd import crd
from midplan.controller.terraform.resource.status import Goal, StateMark
from midplan.controller.terraform.run.approval import would_show_the_loss


def condition(kind, status, reason):
    fields = {"message": "said", "observedGeneration": 2, "lastTransitionTime": "2026-01-01"}
    return {"type": kind, "status": status, "reason": reason, **fields}


READY = {
    "conditions": [condition("Ready", "True", "NoDrift")],
    "observedGeneration": 2,
    "lastAppliedRevision": "r1",
    "rest": {"request": "old"},
}


def test_a_ready_object_stays_so_and_owns_its_state(terraform):
    tf = terraform(status=READY, workspace="prod", backendConfig={"secretSuffix": "other"})
    assert (tf.ready, tf.status.unedited, tf.status.next_run.request) == (True, True, "old")
    assert tf.status.state == StateMark(secret="ns/tfstate-prod-other", has_resources=True)
    assert terraform(status=tf.status.wire()).status == tf.status
    schema = crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert "rest" in schema["properties"]["status"]["properties"]


def test_an_object_that_only_planned_owns_nothing(terraform):
    assert terraform(status=READY, approvePlan="disable").status.state is None
    assert terraform(status={"observedGeneration": -1}).status.state is None


def test_a_first_apply_that_failed_is_not_taken_for_a_lost_state(terraform):
    known = terraform(status={"applies": 1}).status.state
    assert not StateMark(lineage="new").is_behind(known)


def test_an_apply_that_was_cut_short_is_remembered(terraform):
    status = {"applies": 1, "conditions": [condition("Apply", "False", "ApplyInterrupted")]}
    tf = terraform(status=status)
    assert tf.status.lost_state.reason == "ApplyInterrupted"
    for destroy in False, True:
        goal = Goal(generation=2, revision="r1", inputs="i", request="q", destroy=destroy)
        assert would_show_the_loss(tf.status.lost_state, goal, tf.spec) != destroy


def test_unsaved_state_moves_from_ready_to_its_record(terraform, record):
    status = {"conditions": [condition("Ready", "False", "StateNotSaved")]}
    call = terraform(status=status | {"calls": [record("Apply").wire()]}).status.open_apply
    assert (call.unsaved, call.why_no_lease) == ("said", "its image predates them")
