"""The objects that install the controller, with no more rights than it uses."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from midplan.controller.terraform.resource.crd import crd
from midplan.controller.terraform.run.pod_template import (
    CONTAINER_SECURITY,
    POD_SECURITY,
    field_variable,
)
from midplan.kube import Json
from midplan.link import Policy

NAME = "midplan-controller"
SYSTEM_NAMESPACE = "midplan-system"
CONTROLLER_IMAGE = "midplan-controller:dev"
RUNNER_ACCOUNT = "tf-runner"
HTTP_PORT = 8080
LABELS = {"app.kubernetes.io/name": NAME}

_RBAC = "rbac.authorization.k8s.io"
_READ = "get list watch"


def _rule(group: str, resources: str, verbs: str) -> Json:
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


# Where Terraform objects live.
_WORKLOAD_RULES = [
    _rule("midplan.dev", "terraforms", f"{_READ} patch"),
    _rule("midplan.dev", "terraforms/status", "patch"),
    _rule("source.toolkit.fluxcd.io", "gitrepositories ocirepositories buckets", _READ),
    _rule("", "pods", f"{_READ} create delete"),
    _rule("", "pods/log", "get"),  # A dead runner's log names what its Apply had created.
    _rule("", "configmaps", f"{_READ} create update delete"),  # It deletes its copies of inputs.
    _rule("", "secrets", f"{_READ} create update delete"),  # It deletes state after a destroy.
    _rule("", "events", "get create patch"),
    _rule("coordination.k8s.io", "leases", "get update delete"),  # These are locks and runners'.
]
_CLUSTER_RULES = [
    _rule("", "nodes", _READ),
    _rule("", "namespaces", "get"),  # One that is being deleted can start no runner.
    _rule("coordination.k8s.io", "leases", "get"),  # Nodes send heartbeats through these.
    _rule("apiextensions.k8s.io", "customresourcedefinitions", "list watch"),
]
_HOME_RULES = [
    _rule("coordination.k8s.io", "leases", "get create update"),
    _rule("", "secrets", "get create update"),
]
# What tofu's kubernetes back end needs. The runner's own Lease needs the second rule too.
_RUNNER_RULES = [
    _rule("", "secrets", "get list create update"),
    _rule("coordination.k8s.io", "leases", "get create update"),
]


@dataclass(frozen=True)
class Install:
    policy: Policy
    namespace: str = SYSTEM_NAMESPACE
    runner_namespaces: Sequence[str] = ("default",)
    """Each gets the `tf-runner` account."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """With MIDPLAN_NAMESPACE among them, the controller gets rights in that namespace alone."""
    image: str = CONTROLLER_IMAGE
    command: Sequence[str] = ()
    replicas: int = 1


def manifests(install: Install) -> list[Json]:
    home = _object("v1", "Namespace", install.namespace)
    home["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
    return [crd(), home, *controller_objects(install)]


def controller_objects(install: Install) -> list[Json]:
    home, account = install.namespace, (install.namespace, NAME)
    suffix = "" if home == SYSTEM_NAMESPACE else f"-{home}"
    objects = [
        _object("v1", "ServiceAccount", NAME, home),
        *_grant(
            f"{NAME}{suffix}", install.variables.get("MIDPLAN_NAMESPACE"), _WORKLOAD_RULES, account
        ),
        *_grant(f"{NAME}-cluster{suffix}", None, _CLUSTER_RULES, account),
        *_grant(f"{NAME}-home", home, _HOME_RULES, account),
    ]
    for namespace in install.runner_namespaces:
        objects.append(_object("v1", "ServiceAccount", RUNNER_ACCOUNT, namespace))
        objects += _grant(RUNNER_ACCOUNT, namespace, _RUNNER_RULES, (namespace, RUNNER_ACCOUNT))
    policy = {"policy.yaml": install.policy.to_yaml()}
    objects.append(_object("v1", "ConfigMap", "midplan-policy", home) | {"data": policy})
    return [*objects, _deployment(install)]


def _object(api_version: str, kind: str, name: str, namespace: str | None = None) -> Json:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _grant(name: str, namespace: str | None, rules: list[Json], to: tuple[str, str]) -> list[Json]:
    kind = "Role" if namespace else "ClusterRole"
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": to[0], "name": to[1]}],
    }
    return [
        _object(f"{_RBAC}/v1", kind, name, namespace) | {"rules": rules},
        _object(f"{_RBAC}/v1", f"{kind}Binding", name, namespace) | binding,
    ]


def _deployment(install: Install) -> Json:
    variables = {"MIDPLAN_POLICY": "/midplan/policy/policy.yaml", **install.variables}
    container: Json = {
        "name": "controller",
        "image": install.image,
        "env": [
            field_variable("POD_IP", "status.podIP"),
            field_variable("POD_NAME", "metadata.name"),
            field_variable("POD_NAMESPACE", "metadata.namespace"),
            *({"name": name, "value": value} for name, value in variables.items()),
        ],
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "readinessProbe": _probe("/readyz") | {"periodSeconds": 1},
        "livenessProbe": _probe("/healthz") | {"periodSeconds": 20, "failureThreshold": 9},
        "volumeMounts": [{"name": "policy", "mountPath": "/midplan/policy"}],
        "securityContext": CONTAINER_SECURITY,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if install.command:
        container["command"] = list(install.command)
    pod = {
        "serviceAccountName": NAME,
        "containers": [container],
        "volumes": [{"name": "policy", "configMap": {"name": "midplan-policy"}}],
        "securityContext": POD_SECURITY,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 35,
    }
    # The policy is read at start, so a changed one must roll the pods.
    digest = hashlib.sha256(install.policy.to_yaml().encode()).hexdigest()[:16]
    metadata = {"labels": LABELS, "annotations": {"midplan.dev/policy": digest}}
    spec = {
        "replicas": install.replicas,
        "selector": {"matchLabels": LABELS},
        "template": {"metadata": metadata, "spec": pod},
    }
    return _object("apps/v1", "Deployment", NAME, install.namespace) | {"spec": spec}


def _probe(path: str) -> Json:
    return {"httpGet": {"path": path, "port": HTTP_PORT}, "timeoutSeconds": 5}
