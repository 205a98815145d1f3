from dataclasses import replace
from itertools import product

import pytest

from midplan.runtime.conditions import Conditions

EMPTY = Conditions((), generation=1, now=0)
STEPS = {
    "progressing": lambda c: c.progressing("m"),
    "retrying": lambda c: c.retrying("Why", "m"),
    "stalled": lambda c: c.stalled("Why", "m"),
    "ready": lambda c: c.ready("Why", "m"),
}
EXPECTED = {
    "progressing": {"Ready": ("Unknown", "Progressing"), "Reconciling": ("True", "Progressing")},
    "retrying": {"Ready": ("False", "Why"), "Reconciling": ("True", "ProgressingWithRetry")},
    "stalled": {"Ready": ("False", "Why"), "Stalled": ("True", "Why")},
    "ready": {"Ready": ("True", "Why")},
}


@pytest.mark.parametrize(("first", "then"), list(product(STEPS, repeat=2)))
def test_ready_is_always_there_and_reconciling_or_stalled_only_while_true(first, then):
    items = STEPS[then](STEPS[first](EMPTY)).items
    assert {item.type: (item.status, item.reason) for item in items} == EXPECTED[then]
    assert len(items) == len(EXPECTED[then])


def test_each_condition_carries_the_generation_at_which_it_was_set():
    earlier = EMPTY.set("Plan", "True", "Why", "m").ready("Why", "m")
    items = replace(earlier, generation=2).progressing("m").items
    generations = {item.type: item.wire()["observedGeneration"] for item in items}
    assert generations == {"Plan": 1, "Ready": 2, "Reconciling": 2}


def test_the_transition_time_moves_only_with_the_status():
    later = replace(EMPTY.retrying("Why", "m"), now=60)
    assert later.stalled("Other", "n").get("Ready").last_transition_time == "1970-01-01T00:00:00Z"
    assert later.ready("Why", "m").get("Ready").last_transition_time == "1970-01-01T00:01:00Z"


def test_messages_are_cut_at_32768_characters():
    assert EMPTY.ready("Why", "é" * 32768).get("Ready").message == "é" * 32768
    assert len(EMPTY.ready("Why", "é" * 40000).get("Ready").message) == 32768


def test_a_long_message_keeps_its_start_and_the_cause_at_its_end():
    message = (
        Conditions((), 1, 0).retrying("No", "Failed: " + "x" * 99999 + " denied").items[0].message
    )
    assert (message[:8], message[-7:]) == ("Failed: ", " denied")
