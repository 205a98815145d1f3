"""Checkers judge a history. Each is a pure function of it and of the unharmed histories.

To add one, write a module like these and list it here.
"""

from collections.abc import Callable, Iterable, Sequence

from midplan.testbed.check import end_state, exits, own_check, progress, terraform, work
from midplan.testbed.check.finding import Finding
from midplan.testbed.history import History

Checker = Callable[[History, Sequence[History]], Iterable[Finding]]

CHECKERS: tuple[Checker, ...] = (
    progress.check,
    work.check,
    end_state.check,
    own_check.check,
    exits.check,
    terraform.check,
)


def findings(history: History, unharmed: Sequence[History]) -> list[Finding]:
    return [finding for checker in CHECKERS for finding in checker(history, unharmed)]
