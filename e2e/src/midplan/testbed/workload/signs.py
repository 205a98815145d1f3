"""A sign is the arguments of `kubectl wait`, such as `deploy/web --for=condition=Available`."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from midplan.kube import Json, Selection
from midplan.testbed.workload.jsonpath import JsonPath, as_text
from midplan.testbed.workload.objects import NAMESPACE

_BRACES = re.compile(r"\{[^{}]*\}")
_FLAGS = {"-n": "namespace", "--namespace": "namespace", "-l": "labels", "--selector": "labels"}
_CONDITION = re.compile(r"(condition|jsonpath)=.*|create|delete", re.IGNORECASE | re.DOTALL)
_FORMS = "condition=Ready, jsonpath={.status.phase}=Done, create or delete"


@dataclass(frozen=True)
class Objects:
    """Selects the objects to look at. With no kind, it selects the one that the step acts on."""

    kind: str = ""
    name: str = ""
    labels: str = ""
    namespace: str = ""

    def selection(self, home: str, *, namespaced: bool = True) -> Selection:
        """`home` is the trial's namespace."""
        namespace, labels, name = (
            text.replace(NAMESPACE, home)
            for text in (self.namespace or NAMESPACE, self.labels, self.name)
        )
        fields = f"metadata.name={name}" if name else ""
        return Selection(namespace if namespaced else "", labels, fields)


@dataclass(frozen=True)
class Clause:
    """One `--for`. With no condition, path or deletion, the objects only have to exist."""

    deleted: bool = False
    condition: str = ""
    path: JsonPath | None = None
    value: str | None = None
    unless: tuple[object, ...] = ()
    """The values at the path that count as no value."""
    any_case: bool = False

    def holds(self, found: Sequence[Json]) -> bool:
        if self.deleted:
            return not found
        return bool(found) and all(map(self._holds_for, found))

    def _holds_for(self, one: Json) -> bool:
        if not self.path:
            return not self.condition or has_condition(one, self.condition, self.value or "True")
        values = [value for value in self.path.find(one) if value not in self.unless]
        if len(values) > 1:
            raise ValueError(f"its path has {len(values)} values. Pick one, by [0] or a filter")
        if not values or self.value is None:
            return bool(values)
        if isinstance(values[0], dict | list):
            raise ValueError("its path leads to an object or a list. Name a field inside that")
        seen, wanted = as_text(values[0]).strip(), self.value.strip()
        return seen.lower() == wanted.lower() if self.any_case else seen == wanted


@dataclass(frozen=True)
class Sign:
    text: str
    clauses: tuple[Clause, ...]
    objects: Objects = Objects()

    def holds(self, found: Sequence[Json]) -> bool:
        """`found` must be every object that the sign selects.

        It raises ValueError where kubectl would report an error.
        """
        return all(clause.holds(found) for clause in self.clauses)


GONE = Sign("the object is gone", (Clause(deleted=True),))


def has_condition(one: Json, kind: str, status: str) -> bool:
    """As in kubectl, a condition that is older than the object's generation does not count."""
    for condition in JsonPath.parse(".status.conditions[*]").find(one):
        if isinstance(condition, dict) and str(condition.get("type")).lower() == kind.lower():
            seen = condition.get("observedGeneration", one["status"].get("observedGeneration"))
            stale = isinstance(seen, int) and seen < one.get("metadata", {}).get("generation", 0)
            return not stale and str(condition.get("status")).lower() == status.lower()
    return False


def parse_sign(text: str) -> Sign:
    """Parses the text, or raises ValueError. `kubectl wait` and `--for=` may be left out."""
    given, clauses, names = _arguments(text)
    kind, _, name = (names[0] if len(names) == 1 else "/".join(names)).partition("/")
    if not clauses:
        raise ValueError(f"must say what to wait for, as kubectl wait does: {_FORMS}")
    if "/" in name:
        raise ValueError("names more than one object. Give one, or a kind and -l LABELS")
    if not kind and given:
        raise ValueError("must name a kind for -n or -l, as in: pod -l app=web --for=delete")
    if kind and not (name or given.keys() & {"labels", "all"}):
        raise ValueError(f"must say which {kind}: {kind}/NAME, or add -l LABELS or --all")
    objects = Objects(kind, name, given.get("labels", ""), given.get("namespace", ""))
    return Sign(text, tuple(map(_clause, clauses)), objects)


def _clause(text: str) -> Clause:
    form, _, rest = text.partition("=")
    if not rest and form.lower() in ("create", "delete"):
        return Clause(deleted=form.lower() == "delete")
    if form.lower() == "condition" and (found := re.fullmatch(r"([^=]+)(?:=(.+))?", rest)):
        return Clause(condition=found[1], value=found[2])
    found = re.fullmatch(r"(?:\{([^{}]+)\}|([^{}=]+))(?:=(.+))?", rest)
    if form.lower() == "jsonpath" and found:
        return Clause(path=JsonPath.parse(found[1] or found[2]), value=found[3])
    raise ValueError(f"cannot wait for {text[:80]!r}. Use {_FORMS}")


def _arguments(text: str) -> tuple[dict[str, str], list[str], list[str]]:
    """Splits the text into its flags, each `--for`, and its other words.

    Quotes inside a JSONPath are kept, because they belong to the path.
    """
    paths = _BRACES.findall(text)
    words = [
        _BRACES.sub(lambda _: paths.pop(0), word) for word in shlex.split(_BRACES.sub("{}", text))
    ]
    rest = iter(words[2:] if words[:2] == ["kubectl", "wait"] else words)
    given, clauses, names = {}, [], []
    for word in rest:
        flag, has_value, value = word.partition("=")
        if flag == "--for":
            clauses.append(value if has_value else next(rest, ""))
        elif flag in _FLAGS:
            given[_FLAGS[flag]] = value if has_value else next(rest, "")
        elif word == "--all":
            given["all"] = ""
        elif word.startswith("-"):
            raise ValueError(f"takes only --for, -n, -l and --all. Remove {flag[:40]}")
        elif _CONDITION.fullmatch(word):
            clauses.append(word)
        else:
            names.append(word)
    return given, clauses, names
