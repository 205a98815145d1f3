"""Reads the Kubernetes objects of a target, and moves them to another namespace."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from midplan.base.documents import read_text
from midplan.base.errors import UsageError
from midplan.kube import Json

CRD = "CustomResourceDefinition"
NAMESPACE = "$(NAMESPACE)"
WORKLOADS = ("Deployment", "StatefulSet", "ReplicaSet", "DaemonSet")
_MAX_MIB = 16


class _Loader(yaml.SafeLoader):
    """Loads manifests.

    `documents.parse` cannot, because it takes one document only, and less nesting than real CRDs
    have.
    """


for _tag in ("timestamp", "value"):  # Kubernetes reads a date and a bare `=` as strings.
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_objects(path: Path) -> list[Json]:
    """Reads the objects in a YAML file, or raises UsageError."""
    return parse_objects(read_text(path, _MAX_MIB), str(path))


def parse_objects(text: str, path: str) -> list[Json]:
    found = []
    try:
        for node in yaml.compose_all(text, _Loader):
            if (value := _Loader("").construct_document(node)) is None:
                continue
            listed = isinstance(value, dict) and value.get("kind") == "List"
            items = (value.get("items") or []) if listed else [value]
            for each in items:
                if problem := manifest_problem(each):
                    raise UsageError(f"{path}, line {node.start_mark.line + 1}: {problem}")
                found.append(each)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UsageError(f"{where}: not valid YAML: {getattr(error, 'problem', error)}") from None
    return found


def manifest_problem(value: Any) -> str | None:
    """Returns why a value cannot be sent to the API server, or None if it can."""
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


def runs_pods(manifest: Json) -> bool:
    return manifest["kind"] in (*WORKLOADS, "Pod")


def is_rolled_out(workload: Json | None) -> bool:
    """Whether a workload, as the API server has it, has as many ready pods as it wants."""
    if not workload:
        return False
    status = workload.get("status", {})
    wanted = status.get("desiredNumberScheduled", workload["spec"].get("replicas", 1))
    return bool(status.get("numberReady", status.get("readyReplicas", 0)) >= wanted)


def title(manifest: Json) -> str:
    return f"{manifest['kind']} {manifest['metadata']['name']}"


def filled_in(value: Json, namespace: str) -> Json:
    """Returns a copy in which $(NAMESPACE) is replaced by the experiment's namespace."""
    copy: Json = json.loads(json.dumps(value).replace(NAMESPACE, namespace))
    return copy


def patched(value: Any, patch: Any) -> Any:
    """Returns the result of applying a JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    old = value if isinstance(value, dict) else {}
    new = old | {key: patched(old.get(key), part) for key, part in patch.items()}
    return {key: part for key, part in new.items() if key not in patch or patch[key] is not None}


def reverse_patch(value: Any, patch: Any) -> Any:
    """Returns the merge patch that takes `patched(value, patch)` back to `value`."""
    if isinstance(patch, dict) and isinstance(value, dict):
        return {key: reverse_patch(value.get(key), part) for key, part in patch.items()}
    return value


def moved(manifest: Json, namespace: str, accounts: Collection[str] = ()) -> Json:
    """Returns a copy of the manifest in `namespace`.

    In a binding, the subjects that are among `accounts` move there too.
    """
    copy = filled_in(manifest, namespace)
    copy["metadata"]["namespace"] = namespace
    if copy["kind"] in ("RoleBinding", "ClusterRoleBinding"):
        for subject in copy.get("subjects") or ():
            match subject:
                case {"kind": "ServiceAccount", "name": str(name)} if name in accounts:
                    subject["namespace"] = namespace
    return copy
