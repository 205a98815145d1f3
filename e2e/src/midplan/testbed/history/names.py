"""Tells the generated parts of objects' names: they are the words that some unharmed run lacks."""

import re
from collections.abc import Sequence

from midplan.chaos.points import Write
from midplan.testbed.history import History
from midplan.testbed.history.entries import ApiCalled, select

_WORDS = re.compile(r"[A-Za-z0-9]+")


class Names:
    def __init__(self, unharmed: Sequence[History]) -> None:
        names = [[call.name for call in select(run.timeline, ApiCalled)] for run in unharmed]
        words = [set(_WORDS.findall(" ".join(each))) for each in names]
        self._steady = set.intersection(*words) if words else set()
        self._known = {self.steady(name) for each in names for name in each}

    def steady(self, name: str) -> str:
        """Returns the name with `*` for each generated part, and for what a point cannot hold."""
        name = _WORDS.sub(lambda word: word[0] if word[0] in self._steady else "*", name)
        return re.sub(r"\*([*.-]*\*)?", "*", re.sub(r"[^\w.*-]", "*", name))

    def is_meant(self, pattern: Write, write: Write) -> bool:
        """A point from a plan, such as `demo-*`, does not mean `demo-config`, which has its own."""
        from_plan = pattern.name in self._known
        return pattern.matches(write) and not (
            from_plan and self.steady(write.name) != pattern.name
        )
