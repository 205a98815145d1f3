"""Builds the manifests and the target files of the small operators that tests write."""

import json

from midplan.controller.manifests import CONTROLLER_IMAGE
from midplan.controller.terraform.run.pod_template import (
    CONTAINER_SECURITY,
    POD_SECURITY,
    field_variable,
)

RBAC = "rbac.authorization.k8s.io"


def named(version, kind, name, **body):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body}


def pod(command, app, *, env=(), **spec):
    """Returns a pod template. It uses the controller's image only for its shell and its Python."""
    own = {"NAMESPACE": "metadata.namespace", "POD_IP": "status.podIP"}
    container = {
        "name": "main",
        "image": CONTROLLER_IMAGE,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", command] if isinstance(command, str) else command,
        "env": [*(field_variable(name, path) for name, path in own.items()), *env],
        "securityContext": CONTAINER_SECURITY,
    }
    spec = {"terminationGracePeriodSeconds": 5} | spec
    spec |= {"containers": [container], "securityContext": POD_SECURITY}
    return {"metadata": {"labels": {"app": app}}, "spec": spec}


def operator_rbac(**subject):
    """Returns the ServiceAccount `op`, with rights over the pods and ConfigMaps beside it."""
    rule = {"apiGroups": [""], "resources": ["pods", "configmaps"], "verbs": ["*"]}
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": "op"},
        "subjects": [{"kind": "ServiceAccount", "name": "op", **subject}],
    }
    return [
        named("v1", "ServiceAccount", "op"),
        named(f"{RBAC}/v1", "Role", "op", rules=[rule]),
        named(f"{RBAC}/v1", "RoleBinding", "op", **binding),
    ]


def write_target(path, **keys):
    """Writes a target file whose workers have the label app=worker and log `working`."""
    usual = {
        "version": 2,
        "sibling": False,
        "workers": "app=worker",
        "busy": {"log": "working"},
        "bound": "60s",
        "concurrent": True,
    }
    path.write_text(json.dumps(usual | keys))
    return path
