"""Errors for a person to read. Each gives a cause and a fix, and is shown with no traceback."""

import difflib
from collections.abc import Iterable


class MidplanError(Exception):
    """Something outside the program went wrong. The message says what, and what to do."""


class UsageError(MidplanError):
    """The user's input is wrong. A program that meets this error exits with status 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest known word, or else lists all of them."""
    by_folded = {name.casefold(): name for name in known}
    if close := difflib.get_close_matches(word[:200].casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]}?"
    return f"Choose from: {', '.join(by_folded.values())}."


def choose(kind: str, word: str, known: Iterable[str]) -> str:
    """Returns the known word that matches `word` in any letter case, or raises UsageError."""
    names = list(known)
    for name in names:
        if name.casefold() == word.strip().casefold():
            return name
    raise UsageError(f"unknown {kind} {word!r}. {suggest(word, names)}")
