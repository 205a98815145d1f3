"""How a target file spells its signs, and how it names pods."""

import re
from collections.abc import Callable
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from midplan.base.documents import FileModel
from midplan.kube import Pod
from midplan.testbed.workload import Busy
from midplan.testbed.workload.jsonpath import JsonPath
from midplan.testbed.workload.objects import NAMESPACE
from midplan.testbed.workload.signs import Clause, Sign, parse_sign

_TERM = re.compile(r"\s*(\w[\w./-]*)\s*(?:==?\s*([\w.-]*))?\s*", re.ASCII)
_BOOLEANS = ("true", "false")

Text = Annotated[str, Field(min_length=1)]


def written_as(spellings: object, convert: Callable[[object], object]) -> BeforeValidator:
    """Lets a key have several spellings, which the schema lists and `convert` makes into one."""
    return BeforeValidator(convert, json_schema_input_type=spellings)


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
    container: Text | None = Field(None, description="Unset: the pod's default or only one.")

    @property
    def have_own_namespace(self) -> bool:
        return NAMESPACE in (self.namespace or NAMESPACE)

    @property
    def are_told_apart(self) -> bool:
        """Whether one experiment's pods can be told from all other pods."""
        return self.have_own_namespace or NAMESPACE in self.selector


def _labels(value: object) -> object:
    return value if isinstance(value, dict) else {"selector": _selector(value)}


PodsOrLabels = Annotated[Pods, written_as(Pods | str, _labels)]


class OneOf(FileModel):
    """A mapping that takes exactly one of some keys. Other keys may each depend on one of those."""

    one_of: ClassVar[tuple[str, ...]]
    goes_with: ClassVar[dict[str, tuple[str, ...]]] = {}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = [key for key in self.one_of if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError(f"give exactly one of: {', '.join(self.one_of)}")
        for key, kinds in self.goes_with.items():
            if getattr(self, key) not in (None, []) and given[0] not in kinds:
                raise ValueError(f"{key} goes with {' or '.join(kinds)}. Remove it")
        return self


class SignKeys(OneOf):
    """Something that an object shows. By default it is the object that the step acts on."""

    one_of: ClassVar[tuple[str, ...]] = ("wait", "field", "condition")
    goes_with: ClassVar = {"equals": ("field", "condition")}
    wait: Text | None = Field(None, description="The arguments of `kubectl wait`.")
    field: Text | None = None
    condition: Text | None = None
    equals: str | None = None

    @field_validator("wait")
    @classmethod
    def _readable(cls, text: str | None) -> str | None:
        if text:
            parse_sign(text)
        return text

    @field_validator("field")
    @classmethod
    def _dotted(cls, path: str | None) -> str | None:
        if path and re.search(r"[\[{$\s=]", path):
            raise ValueError("must be keys with dots between them, such as status.phase")
        return path and path.removeprefix(".")

    def sign(self) -> Sign:
        if self.wait:
            return parse_sign(self.wait)
        if self.condition:
            text = f"the condition {self.condition} is {self.equals or 'True'}"
            return Sign(text, (Clause(condition=self.condition, value=self.equals),))
        path = JsonPath(dotted=self.field or "")
        if self.equals is None:
            empty: tuple[object, ...] = (None, "", 0, [], {})
            return Sign(f"{self.field} is set", (Clause(path=path, unless=empty),))
        # A file may write a Boolean with a capital, as the status of a condition is written.
        clause = Clause(path=path, value=self.equals, any_case=self.equals.lower() in _BOOLEANS)
        return Sign(f"{self.field} is {self.equals}", (clause,))


class BusyKeys(SignKeys):
    """Something that an object shows, or a text that the worker logs."""

    one_of = (*SignKeys.one_of, "log")
    goes_with: ClassVar = SignKeys.goes_with | {"until": ("log",)}
    log: Text | None = None
    until: Text | None = Field(None, description="What the worker logs once it has finished.")

    def busy(self) -> Busy:
        return Busy(log=self.log, until=self.until or "") if self.log else Busy(self.sign())


def sign_keys(value: object) -> object:
    if isinstance(value, str):
        parse_sign(value)  # Parsing here reports a mistake under the key that the user wrote.
        return {"wait": value}
    return value


SignOrText = Annotated[SignKeys, written_as(SignKeys | str, sign_keys)]
BusyOrText = Annotated[BusyKeys, written_as(BusyKeys | str, sign_keys)]
