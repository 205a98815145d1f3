"""The target file: its keys, and reading it with all that it names."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field

from midplan.base.documents import Document, FileModel, Seconds, parse, read_text
from midplan.base.errors import UsageError, choose
from midplan.kube import Json
from midplan.testbed.external.objects import CRD, flaw, read_objects
from midplan.testbed.external.signs import Busy, Selector, Sign, Text

ALLOWANCES = {
    "skipped-work": "that killed work is done again",
    "leftover-pods": "worker pods that are left behind",
}
"""What a file may allow, and what is then not checked."""
_TYPED = ("version", "resource", "concurrent")


def _words(value: object) -> object:
    if not isinstance(value, list) or not value or not value[0]:
        raise ValueError("must be a list of words, such as [python, main.py]. No shell reads it")
    return value


def _allowance(word: str) -> str:
    try:
        return choose("allowance", word, ALLOWANCES)
    except UsageError as error:
        raise ValueError(str(error)) from None


def _listed(one: object) -> object:
    return [one] if isinstance(one, str) else one


Command = Annotated[list[str], BeforeValidator(_words)]
Paths = Annotated[list[Text], BeforeValidator(_listed)]
Allowances = Annotated[list[Annotated[str, AfterValidator(_allowance)]], BeforeValidator(_listed)]


class Metrics(FileModel):
    port: int = Field(ge=1, le=65535)
    path: Text = "/metrics"
    errors: Text = "controller_runtime_reconcile_errors_total"


class Keys(FileModel):
    version: Literal[1]
    command: Command | None = None
    manifests: Paths = Field(default_factory=list)
    images: dict[str, Command] = Field(default_factory=dict)
    resource: Any
    workers: Selector
    busy: Busy
    done: Sign
    metrics: Metrics | None = None
    bound: Seconds = 30.0
    wait: Seconds = 120.0
    concurrent: bool = False
    allow: Allowances = Field(default_factory=list)


@dataclass(frozen=True)
class TargetFile:
    path: Path
    folder: Path
    keys: Keys
    manifests: list[Json]
    resource: Json
    document: Document
    """For a mistake that shows only once there is a cluster."""

    @property
    def starts_operator(self) -> bool:
        """If not, the operator is already installed."""
        return bool(self.keys.command) or any(map(_runs_pods, self.manifests))

    @property
    def crds(self) -> list[Json]:
        return [each for each in self.manifests if each["kind"] == CRD]


def read_target_file(path: Path) -> TargetFile:
    """Raises UsageError."""
    document = _with_text_as_written(parse(read_text(path), str(path)))
    keys, folder = document.validate(Keys), path.absolute().parent
    manifests = [
        each
        for index, name in enumerate(keys.manifests)
        for each in _read_named(document, ("manifests", index), path.parent / name)
    ]
    resource = _resource(document, keys.resource, path.parent)
    file = TargetFile(path, folder, keys, manifests, resource, document)
    if keys.metrics and not file.starts_operator:
        raise document.error(
            ("metrics",),
            "an installed operator also counts other objects' errors, so they would prove "
            "nothing. Remove this, or start the operator with command or manifests",
        )
    return file


def _resource(document: Document, given: object, folder: Path) -> Json:
    if isinstance(given, str):
        found = _read_named(document, ("resource",), folder / given)
        if len(found) != 1:
            raise document.error(("resource",), f"{given} has {len(found)} objects. Keep one")
        return found[0]
    if problem := flaw(given):
        raise document.error(("resource",), problem)
    assert isinstance(given, dict)
    return given


def _read_named(document: Document, key: tuple[str | int, ...], path: Path) -> list[Json]:
    try:
        return read_objects(path)
    except UsageError as error:
        raise document.error(key, str(error)) from None


def _runs_pods(manifest: Json) -> bool:
    return manifest["kind"] in ("Deployment", "StatefulSet", "ReplicaSet", "DaemonSet", "Pod")


def _with_text_as_written(document: Document) -> Document:
    """YAML would read `equals: 1.10` as 1.1, `[sleep, 010]` as 8, and `log: no` as false."""
    if not isinstance(document.root, yaml.MappingNode):
        return document
    written = {
        key.value: _as_written(node)
        for key, node in document.root.value
        if key.value.casefold() not in _TYPED
    }
    value = {key: written.get(key, typed) for key, typed in document.value.items()}
    return replace(document, value=value)


def _as_written(node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _as_written(child) for key, child in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(child) for child in node.value]
    return None if node.tag.endswith(":null") and not node.value else node.value
