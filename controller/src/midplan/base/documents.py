"""The one place that reads a user's YAML or JSON, so that every mistake gets a line and a fix."""

import codecs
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

KeyPath = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)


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
    """A parsed file that remembers where each value stood."""

    source: str
    value: Any
    root: yaml.Node | None = None

    def line(self, path: Sequence[str | int]) -> int:
        """The line of `path`, or of its nearest ancestor that the file has."""
        node, line = self.root, 0
        for step in path:
            children = [child for child in _children(node) if child[0] == step] or [
                child for child in _children(node) if _same(child[0], step)
            ]
            if not children:
                break
            _, line, node = children[0]
        return line + 1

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
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode("latin-1")
        raise _at_offset(source, before, len(before), "not UTF-8. Save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def parse(text: str, source: str) -> Document:
    """Text that opens like JSON must be JSON: other readers of it will be as strict."""
    text = text.removeprefix("\ufeff")
    if unprintable := yaml.reader.Reader.NON_PRINTABLE.search(text):
        problem = f"unprintable character U+{ord(unprintable[0]):04X}. Save it as UTF-8 text"
        raise _at_offset(source, text, unprintable.start(), problem)
    try:
        if re.match(r'\s*(//|/\*|(\[\s*)?\{\s*["/])', text):
            return _parse_json(text, source)
        return _parse_yaml(text, source)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        offset = mark.index if mark else 0
        if text.startswith("\t", offset):
            problem = "YAML does not allow a tab here. Use spaces"
        elif text.startswith("```", offset):
            problem = "this is a Markdown fence. Remove the ``` lines"
        elif "\xa0" in text[:offset]:
            offset, problem = text.index("\xa0"), "this is a no-break space. Use a plain one"
        raise _at_offset(source, text, offset, problem) from None


def _parse_json(text: str, source: str) -> Document:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg.removesuffix(' at')}"
        if text.startswith(("/", "#"), error.pos):
            problem = "JSON has no comments. Remove this one"
        elif text[: error.pos].rstrip().endswith(",") and text.startswith(("}", "]"), error.pos):
            problem = "JSON allows no comma before a closing bracket. Remove the comma"
        raise _at_offset(source, text, error.pos, problem) from None
    except (RecursionError, ValueError):
        raise _at_offset(source, text, 0, "nested too deeply, or a number is too long") from None
    # json keeps no positions and allows duplicate keys. Without its tabs, JSON is YAML.
    return Document(source, value, _Loader(text.replace("\t", " ")).checked_root())


def _parse_yaml(text: str, source: str) -> Document:
    loader = _Loader(text)
    root = loader.checked_root()
    value = loader.construct_document(root) if root else None
    if value is None:
        raise _at_offset(source, text, 0, "it is empty. Expected JSON or YAML")
    return Document(source, value, root)


class _Loader(yaml.SafeLoader):
    """A safe loader that also bounds its work, and refuses duplicate keys."""

    _depth = 0
    _values = 0

    def checked_root(self) -> yaml.Node | None:
        root = self.get_single_node()
        self._values = 0
        if root:
            self._check(root, 0)
        return root

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._depth += 1
        self._spend(self._depth, self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith(":timestamp"):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise _refusal("cannot read this value. Put it in quotes", node.start_mark) from None

    def _check(self, node: yaml.Node, depth: int) -> None:
        """Follows aliases, so that what they would expand to is counted before it is built."""
        self._spend(depth, node.start_mark)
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

    def _spend(self, depth: int, mark: Any) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise _refusal(f"nested more than {MAX_DEPTH} levels deep. Flatten it", mark)
        if self._values > MAX_VALUES:
            raise _refusal(f"over {MAX_VALUES:,} values, with aliases expanded. Shorten it", mark)


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _children(node: yaml.Node | None) -> Iterator[tuple[str | int, int, yaml.Node]]:
    """Each child's key or index, its line counted from 0, and the child."""
    if isinstance(node, yaml.MappingNode):
        yield from ((key.value, key.start_mark.line, child) for key, child in node.value)
    elif isinstance(node, yaml.SequenceNode):
        yield from ((i, child.start_mark.line, child) for i, child in enumerate(node.value))


def _same(one: object, other: object) -> bool:
    return str(one).casefold() == str(other).casefold()


def _at_offset(source: str, text: str, offset: int, problem: str) -> UsageError:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    return UsageError(f"{source}, line {line}, column {column}: {problem}")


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
