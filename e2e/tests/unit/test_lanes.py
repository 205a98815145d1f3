"""How the suite is shared among processes."""

import json

from lanes import DURATIONS, balance

ROOT = DURATIONS.parents[2]


def test_the_longest_pieces_are_spread_out_and_the_short_ones_fill_the_gaps():
    lanes = balance({"a": 1, "b": 9, "c": 4, "d": 5, "e": 1}, 2)
    assert lanes == {"b": 0, "a": 0, "d": 1, "c": 1, "e": 1}


def test_every_stored_duration_is_of_a_test_that_exists():
    for tests in json.loads(DURATIONS.read_text()).values():
        for path, _, name in (test.partition("::") for test in tests):
            assert f"def {name.partition('[')[0]}(" in (ROOT / path).read_text(), name
