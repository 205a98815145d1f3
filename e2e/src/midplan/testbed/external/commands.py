"""Runs the commands of a target file as pods of the local cluster."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from midplan.kube import Json
from midplan.testbed.workload.objects import NAMESPACE

IMAGE = "midplan.dev/command"
"""This image has no entry point, because each pod gives its own command."""
NAME = "midplan-operator"
_RBAC = "rbac.authorization.k8s.io"
_POD_IP = "$(POD_IP)"


def in_folder(command: Sequence[str], folder: Path) -> list[str]:
    """Wraps a command so that it starts in `folder`.

    Its paths are then relative to that folder, and midplan need not guess which words are paths.
    """
    return ["/bin/sh", "-c", 'cd "$0" && exec "$@"', str(folder), *with_program_found(command)]


def with_program_found(command: Sequence[str]) -> list[str]:
    program, *arguments = command
    if program == "python":
        program = sys.executable
    elif "/" not in program:  # A pod does not inherit our PATH, so the program is looked up here.
        program = shutil.which(program) or program
    return [program, *arguments]


def operator_objects(command: Sequence[str], folder: Path, *, confined: bool) -> list[Json]:
    """Returns a pod that runs the command, with its ServiceAccount and RBAC.

    The pod is admin of its namespace if `confined`, and otherwise of the cluster.
    """
    container = {
        "name": "operator",
        "image": IMAGE,
        "command": [_escaped(word) for word in in_folder(command, folder)],
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
    }
    spec = {"serviceAccountName": NAME, "containers": [container]}
    objects = [named_object("v1", "ServiceAccount", NAME)]
    everywhere = f"{NAME}-{NAMESPACE}"
    if confined:
        # Operator frameworks watch these two resources to learn what they should serve.
        rule = {
            "apiGroups": ["", "apiextensions.k8s.io"],
            "resources": ["namespaces", "customresourcedefinitions"],
            "verbs": ["get", "list", "watch"],
        }
        objects += [
            named_object(f"{_RBAC}/v1", "ClusterRole", everywhere, rules=[rule]),
            binding("ClusterRoleBinding", everywhere, everywhere),
            binding("RoleBinding", NAME, "cluster-admin"),
        ]
    else:
        objects.append(binding("ClusterRoleBinding", everywhere, "cluster-admin"))
    return [*objects, named_object("v1", "Pod", NAME, spec=spec)]


def _escaped(word: str) -> str:
    """Escapes `$`, so that Kubernetes expands only $(NAMESPACE) and $(POD_IP) in a command."""
    word = word.replace("$", "$$")
    return word.replace(f"${NAMESPACE}", NAMESPACE).replace(f"${_POD_IP}", _POD_IP)


def binding(kind: str, name: str, role: str, account: str = NAME) -> Json:
    subject = {"kind": "ServiceAccount", "name": account, "namespace": NAMESPACE}
    role_ref = {"apiGroup": _RBAC, "kind": "ClusterRole", "name": role}
    return named_object(f"{_RBAC}/v1", kind, name, subjects=[subject], roleRef=role_ref)


def named_object(version: str, kind: str, name: str, **body: object) -> Json:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}
