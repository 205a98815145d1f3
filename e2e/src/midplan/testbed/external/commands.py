"""A target's commands, as pods of the local cluster."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from midplan.kube import Json
from midplan.testbed.external.file.objects import NAMESPACE

IMAGE = "midplan.dev/command"
"""It has no entry point: the pod brings its command."""
NAME = "midplan-operator"
_RBAC = "rbac.authorization.k8s.io"
_POD_IP = "$(POD_IP)"


def in_folder(command: Sequence[str], folder: Path) -> list[str]:
    """Starting there makes paths relative to it, with no guess at which words are paths."""
    return ["/bin/sh", "-c", 'cd "$0" && exec "$@"', str(folder), *with_program_found(command)]


def with_program_found(command: Sequence[str]) -> list[str]:
    program, *arguments = command
    if program == "python":
        program = sys.executable
    elif "/" not in program:  # a pod does not inherit our PATH
        program = shutil.which(program) or program
    return [program, *arguments]


def operator_objects(command: Sequence[str], folder: Path, *, confined: bool) -> list[Json]:
    """A pod that runs the command, and its rights: over its namespace, or over the cluster."""
    container = {
        "name": "operator",
        "image": IMAGE,
        "command": [_escaped(word) for word in in_folder(command, folder)],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
    }
    spec = {"serviceAccountName": NAME, "containers": [container]}
    objects = [_object("v1", "ServiceAccount", NAME)]
    everywhere = f"{NAME}-{NAMESPACE}"
    if confined:
        # Frameworks watch these two to learn what there is to serve.
        rule = {
            "apiGroups": ["", "apiextensions.k8s.io"],
            "resources": ["namespaces", "customresourcedefinitions"],
            "verbs": ["get", "list", "watch"],
        }
        objects += [
            _object(f"{_RBAC}/v1", "ClusterRole", everywhere, rules=[rule]),
            _binding("ClusterRoleBinding", everywhere, everywhere),
            _binding("RoleBinding", NAME, "cluster-admin"),
        ]
    else:
        objects.append(_binding("ClusterRoleBinding", everywhere, "cluster-admin"))
    return [*objects, _object("v1", "Pod", NAME, spec=spec)]


def _escaped(word: str) -> str:
    """Kubernetes reads `$$` and `$(NAME)` in a command. Only our two names may be replaced."""
    word = word.replace("$", "$$")
    return word.replace(f"${NAMESPACE}", NAMESPACE).replace(f"${_POD_IP}", _POD_IP)


def _binding(kind: str, name: str, role: str) -> Json:
    subject = {"kind": "ServiceAccount", "name": NAME, "namespace": NAMESPACE}
    role_ref = {"apiGroup": _RBAC, "kind": "ClusterRole", "name": role}
    return _object(f"{_RBAC}/v1", kind, name, subjects=[subject], roleRef=role_ref)


def _object(version: str, kind: str, name: str, **body: object) -> Json:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}
