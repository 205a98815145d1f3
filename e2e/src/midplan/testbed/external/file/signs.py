"""How to tell, from outside, which pods are workers, and when the work is under way or done."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from midplan.base.documents import FileModel
from midplan.kube import Json, Pod
from midplan.testbed.external.file.kubectl_wait import Objects, parse_wait
from midplan.testbed.external.file.objects import NAMESPACE

_TERM = re.compile(r"\s*(\w[\w./-]*)\s*(?:==?\s*([\w.-]*))?\s*", re.ASCII)

Text = Annotated[str, Field(min_length=1)]


def _selector(value: object) -> object:
    # Negative terms are refused, because they would also match pods that do not do the work.
    terms = value.replace(NAMESPACE, "name").split(",") if isinstance(value, str) else [""]
    if not all(map(_TERM.fullmatch, terms)):
        raise ValueError("must be labels that a worker pod has, such as app=worker,tier")
    return value


Selector = Annotated[str, BeforeValidator(_selector)]


def selects(selector: str, pod: Pod) -> bool:
    labels = pod.metadata.labels
    terms = (term.groups() for term in map(_TERM.fullmatch, selector.split(",")) if term)
    return all(name in labels and value in (None, labels[name]) for name, value in terms)


class Pods(FileModel):
    selector: Selector = Field(description="Their labels, such as app=worker,tier.")
    namespace: Text | None = None
    container: Text | None = Field(None, description="Unset: the first by name.")

    @property
    def have_own_namespace(self) -> bool:
        return NAMESPACE in (self.namespace or NAMESPACE)

    @property
    def are_told_apart(self) -> bool:
        """Whether one experiment's pods can be told from all other pods."""
        return self.have_own_namespace or NAMESPACE in self.selector


def _labels(value: object) -> object:
    return value if isinstance(value, dict) else {"selector": _selector(value)}


PodsOrLabels = Annotated[Pods, BeforeValidator(_labels, json_schema_input_type=Pods | str)]


class Sign(FileModel):
    """Something that an object shows. By default the object is the resource."""

    wait: Text | None = Field(None, description="The arguments of `kubectl wait`.")
    field: Text | None = None
    condition: Text | None = None
    equals: str | None = None

    @field_validator("wait")
    @classmethod
    def _readable(cls, text: str | None) -> str | None:
        if text:
            parse_wait(text)
        return text

    @field_validator("field")
    @classmethod
    def _dotted(cls, path: str | None) -> str | None:
        if path and re.search(r"[\[{$\s=]", path):
            raise ValueError("must be keys with dots between them, such as status.phase")
        return path and path.removeprefix(".")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [name for name in type(self).model_fields if name != "equals"]
        if sum(getattr(self, kind) is not None for kind in kinds) != 1:
            raise ValueError(f"give exactly one of: {', '.join(kinds)}")
        if self.equals is not None and not (self.field or self.condition):
            raise ValueError("equals goes with field or condition. Remove it")
        return self

    @property
    def objects(self) -> Objects:
        return parse_wait(self.wait).objects if self.wait else Objects()

    def holds(self, found: Sequence[Json]) -> bool:
        """Returns whether the sign holds. `found` must be every object that the sign selects."""
        if self.wait:
            return parse_wait(self.wait).holds(found)
        resource = found[0] if found else {}
        if self.condition:
            conditions = _lookup(resource, "status.conditions")
            return isinstance(conditions, list) and any(
                _lookup(each, "type") == self.condition
                and str(_lookup(each, "status")).casefold() == (self.equals or "True").casefold()
                for each in conditions
            )
        value = _lookup(resource, self.field or "")
        if self.equals is None or value is None:
            return bool(value)
        if isinstance(value, str):
            return value == self.equals
        return json.dumps(value) == self.equals.lower()

    def __str__(self) -> str:
        if self.wait:
            return self.wait
        if self.condition:
            return f"the condition {self.condition} is {self.equals or 'True'}"
        return f"{self.field} is {'set' if self.equals is None else self.equals}"


class Busy(Sign):
    """Something that an object shows, or a line that the worker logs."""

    log: Text | None = None

    def __str__(self) -> str:
        return f"its log has {self.log!r}" if self.log else super().__str__()


def _wait(value: object) -> object:
    if isinstance(value, str):
        parse_wait(value)  # Parsing here reports a mistake under the key that the user wrote.
        return {"wait": value}
    return value


SignOrText = Annotated[Sign, BeforeValidator(_wait, json_schema_input_type=Sign | str)]
BusySign = Annotated[Busy, BeforeValidator(_wait, json_schema_input_type=Busy | str)]


def _lookup(value: Any, path: str) -> Any:
    """Follows a dotted path. A key may have dots of its own, as an annotation's does."""
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    found = (
        _lookup(value[key], path[len(key) + 1 :]) for key in value if path.startswith(f"{key}.")
    )
    return next((each for each in found if each is not None), None)
