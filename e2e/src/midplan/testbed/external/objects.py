"""The Kubernetes objects that a target file names, and moving them to an experiment's namespace."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from midplan.base.documents import read_text
from midplan.base.errors import UsageError
from midplan.kube import Json

CRD = "CustomResourceDefinition"
NAMESPACE = "$(NAMESPACE)"


class _Loader(yaml.SafeLoader):
    """Not `documents.parse`, which takes one document, and less depth than real CRDs have."""


for _tag in ("timestamp", "value"):  # to Kubernetes, a date and a bare = are strings
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_objects(path: Path) -> list[Json]:
    """Raises UsageError."""
    found = []
    try:
        for line, value in _documents(read_text(path)):
            listed = isinstance(value, dict) and value.get("kind") == "List"
            for each in value.get("items") or [] if listed else [value]:
                if problem := flaw(each):
                    raise UsageError(f"{path}, line {line}: {problem}")
                found.append(each)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UsageError(f"{where}: not valid YAML: {getattr(error, 'problem', error)}") from None
    return found


def flaw(value: Any) -> str | None:
    """Why this cannot be sent to the API server, if it cannot."""
    if not isinstance(value, dict) or not isinstance(value.get("metadata"), dict):
        return "must be a Kubernetes object, with apiVersion, kind and metadata.name"
    names = {key: value.get(key) for key in ("apiVersion", "kind")}
    for key, name in (names | {"metadata.name": value["metadata"].get("name")}).items():
        if not name or not isinstance(name, str):
            return f"{key} is missing, or is not text. Add it, in quotes if need be"
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return "has a value that JSON cannot hold. Put it in quotes"
    return None


def moved(manifest: Json, namespace: str, accounts: Collection[str] = ()) -> Json:
    """A copy in `namespace`. Bindings follow the ServiceAccounts named, which move there too."""
    copy: Json = json.loads(json.dumps(manifest).replace(NAMESPACE, namespace))
    copy["metadata"]["namespace"] = namespace
    if copy["kind"] in ("RoleBinding", "ClusterRoleBinding"):
        for subject in copy.get("subjects") or ():
            match subject:
                case {"kind": "ServiceAccount", "name": str(name)} if name in accounts:
                    subject["namespace"] = namespace
    return copy


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    loader = _Loader(text)
    while loader.check_node():
        node = loader.get_node()
        if node and (value := loader.construct_document(node)) is not None:
            yield node.start_mark.line + 1, value
