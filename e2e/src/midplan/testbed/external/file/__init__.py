"""Reads a target file, and all the manifests that it names."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from midplan.base.documents import Document, KeyPath, parse, read_text
from midplan.base.errors import UsageError
from midplan.kube import Json
from midplan.testbed.external.file.keys import Keys
from midplan.testbed.external.file.steps import workload_of
from midplan.testbed.workload import Workload
from midplan.testbed.workload.objects import CRD, manifest_problem, read_objects, runs_pods

_TYPED = ("version", "resource", "concurrent", "setup", "nudge", "sibling")
_TYPED_WITHIN = {
    "install": ("values",),
    "trigger": ("patch", "create"),
    "steps": ("patch", "create"),
    "hang": ("patch",),
}


@dataclass(frozen=True)
class TargetFile:
    path: Path
    folder: Path
    keys: Keys
    manifests: list[Json]
    setup: list[Json]
    workload: Workload
    name: str
    default_fault: str
    document: Document
    """The parsed file. It gives the line of a mistake that shows only once there is a cluster."""

    @property
    def resource(self) -> Json:
        subject = self.workload.steps[0].subject
        assert isinstance(subject, dict)
        return subject

    @property
    def starts_operator(self) -> bool:
        """Whether midplan starts the operator.

        If it does not, the operator is already installed.
        """
        return bool(self.keys.command or self.keys.install) or any(map(runs_pods, self.manifests))

    @property
    def shares_operator(self) -> bool:
        """Whether concurrent experiments use the same operator.

        Its metrics and stacks then cannot be told apart by experiment.
        """
        return self.keys.concurrent and (bool(self.keys.install) or not self.starts_operator)

    @property
    def crds(self) -> list[Json]:
        return [each for each in self.manifests if each["kind"] == CRD]


def read_target_file(path: Path) -> TargetFile:
    """Reads and checks a target file, or raises UsageError."""
    return target_file_from(read_text(path), path)


def target_file_from(text: str, path: Path) -> TargetFile:
    document = _with_text_as_written(parse(text, str(path)))
    keys = document.validate(Keys)

    def objects(key: KeyPath, given: object) -> list[Json]:
        return _objects(document, key, given, path.parent)

    def one(key: KeyPath, given: object) -> Json:
        if len(found := objects(key, given)) != 1:
            raise document.error(key, f"{given} has {len(found)} objects. Keep one")
        return found[0]

    folder = path.absolute().parent
    name = folder.name if path.stem == "target" else path.stem
    fault = "vanish" if keys.workers else "controller-kill"
    if keys.version == 1:
        # This is the whole conversion. Version 1 had other defaults, and made no sibling.
        keys = keys.model_copy(update={"version": 2, "sibling": False})
        name, fault = path.stem, "kill"
    file = TargetFile(
        path,
        folder,
        keys,
        [each for i, name in enumerate(keys.manifests) for each in objects(("manifests", i), name)],
        [each for i, given in enumerate(keys.setup) for each in objects(("setup", i), given)],
        workload_of(keys, document, one),
        name,
        fault,
        document,
    )
    _check_combinations(file)
    return file


def _check_combinations(file: TargetFile) -> None:
    keys, error = file.keys, file.document.error
    if keys.workers and not (keys.busy or keys.trigger or keys.steps):
        raise error(("busy",), "is missing. Add it, or a trigger")
    if not keys.workers and (keys.hang or (keys.busy and keys.busy.log)):
        raise error(("workers",), f"is missing, and {'hang' if keys.hang else 'busy'} needs it")
    if keys.install and keys.command:
        raise error(("command",), "install starts the operator already. Keep one of the two")
    if keys.namespace and keys.concurrent:
        raise error(("concurrent",), "experiments that share a namespace cannot overlap. Remove it")
    if keys.metrics and not file.starts_operator:
        raise error(
            ("metrics",),
            "an installed operator also counts other objects' errors, so they would prove "
            "nothing. Remove this, or start the operator with install, command or manifests",
        )
    if file.shares_operator and (keys.metrics or keys.pprof):
        key = "metrics" if keys.metrics else "pprof"
        raise error((key,), "would also show the other experiments. Remove it, or concurrent")
    if keys.concurrent and keys.workers and not keys.workers.are_told_apart:
        raise error(
            ("concurrent",),
            "experiments would see each other's workers. Remove it, or put $(NAMESPACE) in the "
            "workers' selector",
        )


def _objects(document: Document, key: KeyPath, given: Any, folder: Path) -> list[Json]:
    if not isinstance(given, str):
        if problem := manifest_problem(given):
            raise document.error(key, problem)
        return [given]
    try:
        return read_objects(folder / given)
    except UsageError as error:
        raise document.error(key, str(error)) from None


def _with_text_as_written(document: Document) -> Document:
    """Keeps scalars as the text that the user wrote.

    YAML would read `equals: 1.10` as 1.1, `[sleep, 010]` as 8, and `log: no` as false. Only
    Kubernetes objects, patches and Helm values keep the types that YAML gives them.
    """
    if not isinstance(document.root, yaml.MappingNode):
        return document
    written = {
        key.value: _as_written(
            node, document.value.get(key.value), _TYPED_WITHIN.get(key.value.casefold(), ())
        )
        for key, node in document.root.value
        if key.value.casefold() not in _TYPED
    }
    value = {key: written.get(key, typed) for key, typed in document.value.items()}
    return replace(document, value=value)


def _as_written(node: yaml.Node, typed: Any, keep: tuple[str, ...]) -> object:
    if isinstance(node, yaml.MappingNode):
        typed = typed if isinstance(typed, dict) else {}
        return {
            key.value: typed.get(key.value)
            if key.value.casefold() in keep
            else _as_written(child, typed.get(key.value), keep)
            for key, child in node.value
        }
    if isinstance(node, yaml.SequenceNode):
        items = typed if isinstance(typed, list) else [None] * len(node.value)
        return [_as_written(*pair, keep) for pair in zip(node.value, items, strict=True)]
    return None if node.tag.endswith(":null") and not node.value else node.value
