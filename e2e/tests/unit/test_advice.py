"""Advice follows from what a history shows. Where it shows no cause, there is none."""

import pytest
from histories import DELETION, at, history, timeline

from midplan.chaos.points import Write
from midplan.testbed.history.entries import ApiCalled
from midplan.testbed.verdict.judge import judge

USUAL = [history(f"running:a busy:a ready settled {DELETION}")]
HIT, OVERDUE = "step:create running:a busy:a 1 hit:a", "12 overdue nudged"


def call(t, verb, status, **how):
    return ApiCalled.of(Write(verb, "pods", "a"), status, **how).model_copy(update={"t": t})


def advice(fault, story, *more, error="", **keys):
    entries = [*timeline(f"{HIT} {story}"), *more, at(99, "finished", error=error)]
    return judge(history(entries, fault, **keys), USUAL).advice.get("What to fix", "")


@pytest.mark.parametrize(
    ("fault", "story", "words"),
    [
        ("evict", f"gone:a {OVERDUE}", "Act on a deleted pod"),
        ("kill", f"exit=137:a {OVERDUE}", "Watch its pod"),
        ("freeze", OVERDUE, "Give its work a deadline"),
        ("kill", f"{OVERDUE} longest:99", "Give that wait a deadline"),
    ],
)
def test_grpc_is_not_blamed_where_no_call_was_seen(fault, story, words):
    assert words in advice(fault, story)
    assert "waitForReady" not in advice(fault, story)


def test_a_call_that_is_seen_to_wait_for_a_connection_names_wait_for_ready():
    parked = at(13, "call", call="Plan", channel="TRANSIENT_FAILURE")
    assert "Turn waitForReady off" in advice("kill", f"{OVERDUE} longest:99", parked)


def test_an_operator_that_is_stuck_on_an_error_of_its_own_gets_no_guess():
    assert advice("evict", f"gone:a {OVERDUE}", error='ERROR role "app" already exists') == ""
    assert advice("evict", f"gone:a running:b {OVERDUE}") == ""


def test_a_retry_that_is_refused_says_what_it_trips_over():
    tries = [call(t, "create", 409) for t in (2, 6, 11)]
    assert "AlreadyExists" in advice("kill", OVERDUE, *tries)


def test_only_a_write_that_was_dropped_is_said_to_be():
    failed, point = call(2, "update", 500, injected=True), {"at": "update:pods/a"}
    assert "did not come back to update pods/a" in advice("kill", OVERDUE, failed, **point)
    assert advice("kill", OVERDUE, failed, call(3, "update", 200), **point) == ""
