"""Reads a user's YAML or JSON file, and reports each mistake with its line and a fix."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Any, TypeVar, get_args, get_origin

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
)
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from midplan.base.durations import format_duration, parse_duration
from midplan.base.errors import UsageError, suggest

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000
_MAX_SECONDS = 290 * 365 * 86400
OPENS_AS_JSON = re.compile(r'\s*(//|/\*|(\[\s*)?\{\s*["/])')

KeyPath = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)


class ParseError(UsageError):
    def __init__(self, source: str, text: str, offset: int, problem: str) -> None:
        line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
        super().__init__(f"{source}, line {line}, column {column}: {problem}")
        self.offset = offset
        self.problem = problem


def _seconds(value: object, info: ValidationInfo) -> float:
    if isinstance(value, str):
        value = parse_duration(value)
    elif isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("must be a duration, such as 500ms, 30s or 10m")
    elif "source" in (info.context or ()):
        raise ValueError(f"{value} has no unit. Write it like {value}s or {value}m")
    if not 0.001 <= value <= _MAX_SECONDS:
        raise ValueError("must be at least 1ms, and under 290 years")
    # Durations are written to the millisecond, and must load back equal.
    return round(value, 3)


Seconds = Annotated[float, BeforeValidator(_seconds), PlainSerializer(format_duration)]


class FileModel(BaseModel):
    """A frozen model with camelCase keys in files, and snake_case names in Python."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=to_camel, validate_by_name=True
    )


@dataclass(frozen=True)
class Document:
    """A parsed file that remembers the position of each value."""

    source: str
    value: Any
    root: yaml.Node | None = None

    def mark(self, path: Sequence[str | int]) -> yaml.Mark | None:
        """Where `path` starts, or else its nearest ancestor that the file has."""
        node, mark = self.root, None
        for step in path:
            children = [child for child in _children(node) if child[0] == step] or [
                child for child in _children(node) if _same(child[0], step)
            ]
            if not children:
                break
            _, start, node = children[0]
            mark = start.start_mark
        return mark

    def line(self, path: Sequence[str | int]) -> int:
        return mark.line + 1 if (mark := self.mark(path)) else 1

    def error(self, path: Sequence[str | int], message: str) -> UsageError:
        where = f"{dotted(path)}: " if path else ""
        return UsageError(f"{self.source}, line {self.line(path)}: {where}{message}")

    def validate(self, model: type[M]) -> M:
        """Validators find this document's source under "source" in their context."""
        try:
            value = self._respell(self.value, model, ())
            return model.model_validate(value, context={"source": self.source})
        except ValidationError as error:
            first = error.errors()[0]
            raise self.error(first["loc"], _explain(first)) from None

    def _respell(self, value: Any, annotation: Any, path: KeyPath) -> Any:
        """`value`, with each key of each model in it spelt as that model spells it."""
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin in (list, tuple, Sequence) and isinstance(value, list):
            return [self._respell(v, arguments[0], (*path, i)) for i, v in enumerate(value)]
        if not isinstance(value, dict) and not arguments:
            return value
        if origin is dict and isinstance(value, dict):
            return {k: self._respell(v, arguments[1], (*path, k)) for k, v in value.items()}
        if origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return self._respell_keys(value, annotation, path)
        options = [argument for argument in arguments if argument is not type(None)]
        if origin is Annotated or len(options) == 1:
            return self._respell(value, options[0], path)
        return value

    def _respell_keys(
        self, value: dict[Any, Any], model: type[BaseModel], path: KeyPath
    ) -> dict[str, Any]:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        spelt: dict[str, Any] = {}
        for written, item in value.items():
            key = next((key for key in fields if _same(key, written)), None)
            if key is None:
                hint = suggest(str(written), fields)
                raise self.error((*path, str(written)), f"unknown key. {hint}")
            if key in spelt:
                raise self.error((*path, written), f"{key} is given twice. Keep one")
            spelt[key] = self._respell(item, fields[key].annotation, (*path, key))
        return spelt


def dotted(path: Sequence[str | int]) -> str:
    """Such as `methodConfig[0].timeout`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path)
    return "".join(steps).removeprefix(".")


def read_text(path: str | Path, most_mib: int = 1) -> str:
    try:
        with Path(path).open("rb") as file:
            return read_stream(file, str(path), most_mib)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"cannot read {str(path)[:300]}: {reason}. Check the path") from None


def read_stream(stream: IO[bytes], source: str, most_mib: int = 1) -> str:
    data = stream.read(most_mib * MAX_BYTES + 1)
    if len(data) > most_mib * MAX_BYTES:
        raise UsageError(f"{source} is over the limit of {most_mib} MiB. Is it the right file?")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode("latin-1")
        raise ParseError(source, before, len(before), "not UTF-8. Save it as UTF-8") from None


def parse(text: str, source: str) -> Document:
    """Reads one YAML or JSON document. Raises ParseError."""
    text = text.removeprefix("\ufeff")
    try:
        root, value = _Loader(text).load()
    except yaml.reader.ReaderError as error:
        problem = f"unprintable character U+{error.character:04X}. Save it as UTF-8 text"
        raise ParseError(source, text, error.position, problem) from None
    except yaml.MarkedYAMLError as error:
        raise ParseError(source, text, *_diagnose(text, error)) from None
    if value is None:
        raise ParseError(source, text, 0, "it is empty. Expected JSON or YAML")
    return Document(source, value, root)


def _diagnose(text: str, error: yaml.MarkedYAMLError) -> tuple[int, str]:
    """The offset of a syntax error and its cause, in plainer words for the common ones."""
    mark = error.problem_mark or error.context_mark
    offset = mark.index if mark else 0
    if text.startswith("\t", offset):
        return offset, "YAML does not allow a tab here. Use spaces"
    if text.startswith("```", offset):
        return offset, "this is a Markdown fence. Remove the ``` lines"
    if "\xa0" in text[:offset]:
        return text.index("\xa0"), "this is a no-break space. Use a plain one"
    if OPENS_AS_JSON.match(text) and (comment := re.search(r"(^|\s)(/[/*])", text)):
        return comment.start(2), "JSON has no comments. Remove this one"
    if offset == len(text):
        return offset, "it ends too soon. Close each bracket and quote"
    return offset, ", ".join(filter(None, (error.context, error.problem)))


class _Loader(yaml.SafeLoader):
    """A safe loader that bounds its work, and refuses duplicate keys.

    JSON has YAML's structure. PyYAML only refuses its tabs, and misreads scalars such as `1e3`.
    """

    def __init__(self, text: str) -> None:
        self._json = text if OPENS_AS_JSON.match(text) else None
        self._depth = 0
        self._values = 0
        super().__init__(text.replace("\t", " ") if self._json else text)

    def load(self) -> tuple[yaml.Node | None, Any]:
        try:
            root = self.get_single_node()
        except (ValueError, OverflowError):
            raise _refusal("this escape is no Unicode character", self.get_mark()) from None
        if root is None:
            return None, None
        self._values = 0
        self._check(root, 0)
        return root, self.construct_document(root)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._depth += 1
        self._count_value(self._depth, self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if self._json and isinstance(node, yaml.ScalarNode):
                return json.loads(self._json[node.start_mark.index : node.end_mark.index])
            if node.tag.endswith(":timestamp"):
                return node.value
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise _refusal(
                "cannot read this value. Put it in double quotes", node.start_mark
            ) from None

    def _check(self, node: yaml.Node, depth: int) -> None:
        """Follows aliases, so that what they would expand to is counted before it is built."""
        self._count_value(depth, node.start_mark)
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _refusal("a key must be a plain word", key.start_mark)
                if key.value in seen:
                    raise _refusal(f"{key.value[:80]} is given twice. Keep one", key.start_mark)
                seen.add(key.value)
        for _, _, child in _children(node):
            self._check(child, depth + 1)

    def _count_value(self, depth: int, mark: Any) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise _refusal(f"nested more than {MAX_DEPTH} levels deep. Flatten it", mark)
        if self._values > MAX_VALUES:
            raise _refusal(f"over {MAX_VALUES:,} values, with aliases expanded. Shorten it", mark)


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _children(node: yaml.Node | None) -> Iterator[tuple[str | int, yaml.Node, yaml.Node]]:
    """Each child's key or index, the node at which it starts, and the child."""
    if isinstance(node, yaml.MappingNode):
        yield from ((key.value, key, child) for key, child in node.value)
    elif isinstance(node, yaml.SequenceNode):
        yield from ((index, child, child) for index, child in enumerate(node.value))


def _same(one: object, other: object) -> bool:
    return str(one).casefold() == str(other).casefold()


def _explain(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "is missing. Add it"
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    found = "empty" if error["input"] is None else repr(error["input"])[:60]
    if error["type"] in ("model_type", "dict_type"):
        return f"must be a mapping of keys to values, not {found}"
    if error["type"].startswith("bool"):
        return f"must be true or false, not {found}"
    return f"{error['msg'].replace('Input should', 'must')}, not {found}"
