"""Reads a target file, and all the manifests that it names."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from midplan.base.documents import Document, parse, read_text
from midplan.kube import Json
from midplan.testbed.external.file.keys import Keys
from midplan.testbed.external.file.steps import objects_at, workload_of
from midplan.testbed.workload.objects import CRD, runs_pods

_TYPED = {"version", "resource", "concurrent", "setup", "nudge", "sibling", "install.values"}
_TYPED |= {"trigger.patch", "trigger.create", "steps.patch", "steps.create", "hang.patch"}


class TargetFile:
    """A target file that has been checked. A mistake in its text raises UsageError."""

    def __init__(self, parsed: Document) -> None:
        path = Path(parsed.source)
        self.document = replace(parsed, value=_as_written(parsed.root, parsed.value))
        """It gives the line of a mistake that shows only once there is a cluster."""
        keys = self.document.validate(Keys)
        self.path, self.folder = path, path.absolute().parent
        self.name = self.folder.name if path.stem == "target" else path.stem
        self.default_fault = "vanish" if keys.workers else "controller-kill"
        if keys.version == 1:
            # This is the whole conversion. Version 1 had other defaults, and made no sibling.
            keys = keys.model_copy(update={"version": 2, "sibling": False})
            self.name, self.default_fault = path.stem, "kill"
        self.keys = keys
        self.manifests = self._objects("manifests", keys.manifests)
        self.crds = [each for each in self.manifests if each["kind"] == CRD]
        self.setup = self._objects("setup", keys.setup)
        self.workload = workload_of(keys, self.document)
        has_pods = any(map(runs_pods, self.manifests))
        self.starts_operator = bool(keys.command or keys.install) or has_pods
        """Whether midplan starts the operator. If it does not, it is already installed."""
        self.shares_operator = keys.concurrent and (bool(keys.install) or not self.starts_operator)
        """Whether concurrent experiments use one operator, whose metrics and stacks mix them up."""
        _check_combinations(self)

    @property
    def resource(self) -> Json:
        subject = self.workload.steps[0].subject
        assert isinstance(subject, dict)
        return subject

    def _objects(self, key: str, sources: list[Any]) -> list[Json]:
        found = (objects_at(self.document, (key, i), given) for i, given in enumerate(sources))
        return [each for objects in found for each in objects]


def read_target_file(path: Path) -> TargetFile:
    """Reads and checks a target file, or raises UsageError."""
    return TargetFile(parse(read_text(path), str(path)))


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


def _as_written(node: yaml.Node | None, typed: Any, path: str = "") -> object:
    """Keeps scalars as the text that the user wrote.

    YAML would read `equals: 1.10` as 1.1, `[sleep, 010]` as 8, and `log: no` as false. Only
    Kubernetes objects, patches and Helm values keep the types that YAML gives them.
    """
    if node is None or path.removeprefix(".").casefold() in _TYPED:
        return typed
    if isinstance(node, yaml.MappingNode):
        typed = typed if isinstance(typed, dict) else {}
        return {
            key.value: _as_written(child, typed.get(key.value), f"{path}.{key.value}")
            for key, child in node.value
        }
    if isinstance(node, yaml.SequenceNode):
        items = typed if isinstance(typed, list) else [None] * len(node.value)
        return [_as_written(*pair, path) for pair in zip(node.value, items, strict=True)]
    return None if node.tag.endswith(":null") and not node.value else node.value
