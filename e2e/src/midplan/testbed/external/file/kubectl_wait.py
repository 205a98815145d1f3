"""Parses the arguments of `kubectl wait`, such as `deploy/web --for=condition=Available`."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from midplan.kube import Json
from midplan.testbed.external.file.jsonpath import JsonPath, as_text

_BRACES = re.compile(r"\{[^{}]*\}")
_FLAGS = {"--for": "for", "-n": "namespace", "--namespace": "namespace"}
_FLAGS |= {"-l": "labels", "--selector": "labels"}
_CONDITION = re.compile(r"(condition|jsonpath)=.*|create|delete", re.IGNORECASE | re.DOTALL)
_FORMS = "condition=Ready, jsonpath={.status.phase}=Done, create or delete"


@dataclass(frozen=True)
class Objects:
    """Selects the objects to look at. With no kind, it selects the target's resource."""

    kind: str = ""
    name: str = ""
    labels: str = ""
    namespace: str = ""


@dataclass(frozen=True)
class Wait:
    objects: Objects
    event: str = ""
    """This is "create" or "delete", or empty if the wait is for a condition or a path."""
    condition: str = ""
    path: JsonPath | None = None
    value: str | None = None

    def holds(self, found: Sequence[Json]) -> bool:
        if self.event == "delete":
            return not found
        return bool(found) and all(map(self._holds_for, found))

    def _holds_for(self, one: Json) -> bool:
        if self.path:
            values = self.path.find(one)
            return bool(values) if self.value is None else [*map(as_text, values)] == [self.value]
        return not self.condition or has_condition(one, self.condition, self.value or "True")


def has_condition(one: Json, kind: str, status: str) -> bool:
    """As in kubectl, a condition that is older than the object's generation does not count."""
    for condition in JsonPath.parse(".status.conditions[*]").find(one):
        if isinstance(condition, dict) and str(condition.get("type")).lower() == kind.lower():
            seen = condition.get("observedGeneration", one["status"].get("observedGeneration"))
            stale = isinstance(seen, int) and seen < one.get("metadata", {}).get("generation", 0)
            return not stale and str(condition.get("status")).lower() == status.lower()
    return False


@cache
def parse_wait(text: str) -> Wait:
    """Parses the text, or raises ValueError. `kubectl wait` and `--for=` may be left out."""
    given, names = _arguments(text)
    kind, _, name = (names[0] if len(names) == 1 else "/".join(names)).partition("/")
    if "for" not in given:
        raise ValueError(f"must say what to wait for, as kubectl wait does: {_FORMS}")
    if "/" in name:
        raise ValueError("names more than one object. Give one, or a kind and -l LABELS")
    if not kind and given.keys() != {"for"}:
        raise ValueError("must name a kind for -n or -l, as in: pod -l app=web --for=delete")
    if kind and not (name or given.keys() & {"labels", "all"}):
        raise ValueError(f"must say which {kind}: {kind}/NAME, or add -l LABELS or --all")
    objects = Objects(kind, name, given.get("labels", ""), given.get("namespace", ""))
    form, _, rest = given["for"].partition("=")
    if not rest and form.lower() in ("create", "delete"):
        return Wait(objects, event=form.lower())
    if form.lower() == "condition" and (found := re.fullmatch(r"([^=]+)(?:=(.+))?", rest)):
        return Wait(objects, condition=found[1], value=found[2])
    found = re.fullmatch(r"(?:\{([^{}]+)\}|([^{}=]+))(?:=(.+))?", rest)
    if form.lower() == "jsonpath" and found:
        return Wait(objects, path=JsonPath.parse(found[1] or found[2]), value=found[3])
    raise ValueError(f"cannot wait for {given['for'][:80]!r}. Use {_FORMS}")


def _arguments(text: str) -> tuple[dict[str, str], list[str]]:
    """Splits the text into its flags and its other words.

    Quotes inside a JSONPath are kept, because they belong to the path.
    """
    paths = _BRACES.findall(text)
    words = [
        _BRACES.sub(lambda _: paths.pop(0), word) for word in shlex.split(_BRACES.sub("{}", text))
    ]
    rest = iter(words[2:] if words[:2] == ["kubectl", "wait"] else words)
    given, names = {}, []
    for word in rest:
        flag, has_value, value = word.partition("=")
        if flag in _FLAGS:
            given[_FLAGS[flag]] = value if has_value else next(rest, "")
        elif word == "--all":
            given["all"] = ""
        elif word.startswith("-"):
            raise ValueError(f"takes only --for, -n, -l and --all. Remove {flag[:40]}")
        elif _CONDITION.fullmatch(word):
            given["for"] = word
        else:
            names.append(word)
    return given, names
