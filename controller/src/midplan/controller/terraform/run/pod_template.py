"""A runner pod's manifest. Unless its template loosens it, it meets the `restricted` standard."""

from dataclasses import dataclass, field

from midplan.kube import Json, Pod
from midplan.link import Policy

from ..resource.status import RUNNER_LABEL, TERRAFORMS, Terraform

CONTAINER = "runner"
PORT = 30000
POD_SECURITY: Json = {
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "runAsGroup": 65532,
    "fsGroup": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}
CONTAINER_SECURITY: Json = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
"""Runners inherit these from the controller, unless their template sets them.

A proxy's URL may hold a password, so the values are in the pod's Secret and not in the pod.
"""
_CONTAINER_FIELDS = ("image", "imagePullPolicy", "envFrom", "resources")
_MOUNTS = {"midplan-tls": "/midplan/tls", "midplan-work": "/midplan/work", "midplan-tmp": "/tmp"}


@dataclass(frozen=True)
class RunnerOptions:
    image: str
    policy: Policy
    start_timeout: float
    allow_chaos: bool = False
    lease_duration: float = 300.0
    proxy_variables: dict[str, str] = field(default_factory=dict)


def server_name(pod: Pod) -> str:
    """Returns the name in the pod's certificate. Pod IPs are reused, so they prove nothing."""
    return f"{pod.uid}.runner.midplan.dev"


def field_variable(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def runner_pod(tf: Terraform, token: str, options: RunnerOptions) -> Json:
    """`token` is fresh for each pod, so a dead pod that lingers never blocks its successor."""
    template = tf.spec.runner_pod_template
    name = f"{tf.metadata.name[:44].rstrip('.-')}-runner-{token}"
    spec = template.spec.wire()
    for_container = {f: spec.pop(f) for f in _CONTAINER_FIELDS if f in spec}
    own_paths = [mount.get("mountPath") for mount in template.spec.volume_mounts]
    mounts = [{"name": n, "mountPath": p} for n, p in _MOUNTS.items() if p not in own_paths]
    container = {
        "name": CONTAINER,
        "image": options.image,
        "args": _arguments(options.policy),
        "ports": [{"name": "grpc", "containerPort": PORT}],
        "env": _environment(spec.pop("env"), options, name),
        "volumeMounts": mounts + spec.pop("volumeMounts"),
        "securityContext": CONTAINER_SECURITY | spec.pop("securityContext", {}),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec["volumes"] += [
        {"name": "midplan-tls", "secret": {"secretName": name}},
        {"name": "midplan-work", "emptyDir": {}},
        {"name": "midplan-tmp", "emptyDir": {}},
    ]
    spec |= {
        "containers": [container | for_container],
        "initContainers": [
            {"securityContext": CONTAINER_SECURITY} | c for c in spec["initContainers"]
        ],
        "restartPolicy": "Never",  # A restarted runner would have lost its workspace.
        "hostname": f"runner-{token}",  # tofu writes this in the lock, so it names one pod.
        "serviceAccountName": tf.spec.service_account_name,
        "terminationGracePeriodSeconds": tf.spec.runner_termination_grace_period_seconds,
        "enableServiceLinks": False,
        "securityContext": POD_SECURITY,
    }
    metadata = {
        "name": name,
        "namespace": tf.metadata.namespace,
        "labels": template.metadata.labels | {RUNNER_LABEL: tf.metadata.name},
        "annotations": dict(template.metadata.annotations),
        "ownerReferences": [tf.as_owner(TERRAFORMS)],
    }
    return {"metadata": metadata, "spec": spec}


def _arguments(policy: Policy) -> list[str]:
    arguments = ["--host", "$(POD_IP)", "--port", str(PORT)]
    arguments += ["--tls-dir", _MOUNTS["midplan-tls"], "--work-dir", _MOUNTS["midplan-work"]]
    if keepalive := policy.keepalive:  # Pings end a Plan whose caller has vanished.
        arguments += ["--keepalive-time", str(keepalive.time)]
        arguments += ["--keepalive-timeout", str(keepalive.timeout)]
    return arguments


def _environment(users: list[Json], options: RunnerOptions, secret: str) -> list[Json]:
    """Our variables replace the template's, so that only the installation can allow chaos."""
    ours = [
        field_variable("POD_IP", "status.podIP"),
        {"name": "MIDPLAN_ALLOW_CHAOS", "value": str(options.allow_chaos).lower()},
    ]
    taken = [variable["name"] for variable in ours]
    named = [str(variable.get("name")).lower() for variable in users]
    proxies = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
        for name in options.proxy_variables
        if name.lower() not in named
    ]
    return ours + proxies + [variable for variable in users if variable.get("name") not in taken]
