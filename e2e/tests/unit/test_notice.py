"""The time to notice under a policy's own timers, from the time under the testbed's."""

import pytest

from midplan.chaos.faults import FAULTS
from midplan.chaos.points import POINTS
from midplan.testbed.history.entries import Entry
from midplan.testbed.reference import Reference

PINGS = "keepalive: {time: 2h, timeout: 20s}\nconnectTimeout: 2s\n"
DEADLINE = "deadlines: {Plan: 10m, Apply: 2h}\n"
TIMEOUT = "serviceConfig: {methodConfig: [{name: [{}], timeout: 8s}]}\n"


@pytest.fixture
def policy(tmp_path):
    def policy(text, **how):
        (path := tmp_path / "mine.yaml").write_text(text)
        return Reference(str(path), **how)

    return policy


@pytest.mark.parametrize(
    ("text", "fault", "cause", "took", "own"),
    [
        (PINGS, "freeze", "UNAVAILABLE", 4, 7220),
        (PINGS, "kill", "UNAVAILABLE", 0.1, 0.1),
        (PINGS, "node-loss", "POD_WATCH", 3, 3),
        (PINGS, "controller-kill", "a new leader", 9, 9),
        (PINGS + DEADLINE, "freeze", "UNAVAILABLE", 4, 600),
        ("keepalive: {time: 1s, timeout: 3s}\nconnectTimeout: 1m", "freeze", "UNAVAILABLE", 6, 64),
        ("connectTimeout: 1h", "kill", "UNAVAILABLE", 2.1, 3600.1),
        (DEADLINE, "hang", "DEADLINE_EXCEEDED", 17, 600),
        (DEADLINE + TIMEOUT, "hang", "DEADLINE_EXCEEDED", 5, 8),
        (DEADLINE, "freeze", None, 12, 600),
        (PINGS, "hang", None, 26, None),
    ],
)
def test_what_was_cut_from_the_timer_that_fired_is_added_back(
    policy, text, fault, cause, took, own
):
    failed = cause and Entry(t=0, lane="call", kind="failed", text=f"lost during Plan ({cause})")
    found = policy(text).time_to_notice(FAULTS[fault], POINTS["plan"], 1, failed, took)
    assert found == pytest.approx(own)


@pytest.mark.parametrize(("as_written", "time", "extra"), [(False, 1, 0), (True, 7200, 7222)])
def test_timers_as_written_are_in_force_and_are_waited_for(policy, as_written, time, extra):
    subject = policy(PINGS, as_written=as_written)
    assert subject.timers_in_force(FAULTS["freeze"], 1)["keepalive time"] == time
    assert subject.bound(FAULTS["freeze"], POINTS["plan"], 1, None) == 12 + extra
    assert ("--timers-as-written" in subject.command) == as_written
