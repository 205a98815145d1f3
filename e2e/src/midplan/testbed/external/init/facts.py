"""Keeps what the objects of one run show, and picks the fact that shows that the work is done."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from midplan.kube import Json
from midplan.testbed.workload.jsonpath import as_text

_SUCCESS = re.compile(r"ready|available|complete|succe|done|finished", re.IGNORECASE)
_FAILURE = re.compile(r"fail|error", re.IGNORECASE)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT")
_CONDITION = "condition"
_STATES = ("status", "state"), ("status", "phase")
_SAME_MOMENT = 2.0

Path = tuple[str, ...]


@dataclass(frozen=True)
class Fact:
    objects: str
    """Names the object as `kubectl wait` would. It is empty for the resource itself."""
    path: Path
    """The field. It is empty for the fact that the object exists."""
    value: str
    since: float
    replaced: bool = False
    """True if the field had another value before."""

    @property
    def sign(self) -> str:
        wait = "create"
        if self.path[:1] == (_CONDITION,):
            wait = f"condition={self.value}"
        elif self.path:
            # A word is probably one of a few states. Anything else may differ in the next run.
            is_state = self.value.isalpha() and self.path[0] == "status"
            wait = _jsonpath(self.path, self.value if is_state or self.replaced else "")
        return f"{self.objects} --for={wait}" if self.objects else wait

    @property
    def is_own_status(self) -> bool:
        return not self.objects and self.path[:1] in (("status",), (_CONDITION,))

    @property
    def names_success(self) -> bool:
        return bool(_SUCCESS.match(self.value) or self.path == ("status", "readyReplicas"))


class Facts:
    """Times are seconds since the resource was created. What held by then has the time 0."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, Path], Fact] = {}
        self.changed_at = 0.0
        """The last time that a new field appeared, or that a word took the place of another."""

    def record(self, now: float, objects: Mapping[str, Json]) -> None:
        before, self._held = self._held, {}
        for name, one in objects.items():
            for path, value in _shown(one):
                old = before.get((name, path))
                same = old if old and old.value == value else None
                self._held[name, path] = same or Fact(name, path, value, now, bool(old))
                if not old or (not same and value.isalpha()):
                    self.changed_at = now

    def success(self, after: float) -> Fact | None:
        """Returns the latest fact in the resource's status that names success.

        Of conditions that came together it is the plainest: `Complete`, not `SuccessCriteriaMet`.
        A nested field is about one part, so the state that the whole then takes is preferred.
        """
        good = (f for f in self._new() if f.is_own_status and f.names_success and f.since > after)
        best = max(good, key=_recency, default=None)
        if not best or len(best.path) <= 2:
            return best
        states = (f for f in self._new() if f.is_own_status and f.path in _STATES and f.replaced)
        later = (f for f in states if f.since >= best.since and not _FAILURE.search(f.value))
        return next(later, best)

    def failure(self) -> Fact | None:
        return next((f for f in self._new() if f.is_own_status and _FAILURE.search(f.value)), None)

    def last(self) -> Fact | None:
        """Returns the most telling of the facts that came last."""
        end = max((fact.since for fact in self._new()), default=0)
        recent = (fact for fact in self._new() if fact.since >= end - _SAME_MOMENT)
        return max(recent, key=_worth, default=None)

    def _new(self) -> list[Fact]:
        return [fact for fact in self._held.values() if fact.since]


def failed_sign(done: Fact, schema: Json) -> str | None:
    """Guesses the `failed` sign, if `done` is a field with a word for success.

    It takes the word for failure from the CRD's enum, or else uses "Failed".
    """
    if done.sign == "condition=Complete":  # This is how a Job says it.
        return "condition=Failed"
    if done.objects or done.path[:1] != ("status",) or not _SUCCESS.match(done.value):
        return None
    for step in done.path:
        schema = schema.get("properties", {}).get(step, {})
    values = map(str, schema.get("enum", ["Failed"]))
    return next((_jsonpath(done.path, value) for value in values if _FAILURE.search(value)), None)


def _recency(fact: Fact) -> tuple[object, ...]:
    return fact.since, fact.path[0] == _CONDITION, -len(fact.value)


def _worth(fact: Fact) -> tuple[object, ...]:
    """A field that came with its object says no more than that the object exists."""
    note = fact.path[:1] == ("metadata",)
    return fact.is_own_status, fact.names_success, not note, fact.since, not fact.path


def _shown(one: Json) -> Iterator[tuple[Path, str]]:
    """Yields each field with its value. Free text, such as a Secret's data, has the value ""."""
    yield (), ""
    conditions = (one.get("status") or {}).get("conditions")
    for each in conditions if isinstance(conditions, list) else ():
        if isinstance(each, dict) and each.get("status") == "True" and each.get("type"):
            yield (_CONDITION, each["type"]), each["type"]
    notes = {key: one["metadata"].get(key) for key in ("labels", "annotations")}
    for path, value in _leaves(one | {"metadata": notes}, ()):
        free_text = path[0] in ("metadata", "data", "binaryData")
        if path[0] not in ("apiVersion", "kind") and not _TIMESTAMP.match(value):
            yield path, "" if free_text or not re.fullmatch(r"[\w.-]{1,40}", value) else value


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(value, str | int) and value != "":
        yield path, as_text(value)


def _jsonpath(path: Path, value: str) -> str:
    steps = "".join("." + step.replace(".", "\\.") for step in path)
    sign = f"jsonpath={{{steps}}}"
    return f"{sign}={shlex.quote(value)}" if value else sign
