"""How the suite is shared among processes."""

from lanes import balance


def test_the_longest_pieces_are_spread_out_and_the_short_ones_fill_the_gaps():
    lanes = balance({"a": 1, "b": 9, "c": 4, "d": 5, "e": 1}, 2)
    assert lanes == {"b": 0, "a": 0, "d": 1, "c": 1, "e": 1}
