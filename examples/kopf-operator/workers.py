"""A worker pod for the length of one call, and a channel to it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc
import kopf
from kubernetes import client

PORT = 50051
START_SECONDS = 60
RETRY = {
    "maxAttempts": 4,
    "initialBackoff": "0.01s",
    "maxBackoff": "0.01s",
    "backoffMultiplier": 1,
    "retryableStatusCodes": ["UNAVAILABLE"],
}
SERVICE_CONFIG = {"methodConfig": [{"name": [{"service": "Worker"}], "retryPolicy": RETRY}]}


@kopf.on.startup()
def keep_to_one_namespace(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.scanning.disabled = True  # or kopf asks for cluster-wide rights, for a minute


@contextmanager
def worker(namespace: str) -> Iterator[Callable[..., bytes]]:
    """Yields the new worker's Render call."""
    api: Any = client.CoreV1Api()
    pod = _pod()
    # If the operator was killed in the middle of a call, that call's worker is still there.
    earlier = f"report={pod['metadata']['labels']['report']}"
    api.delete_collection_namespaced_pod(namespace, label_selector=earlier, _request_timeout=10)
    name = api.create_namespaced_pod(namespace, pod, _request_timeout=10).metadata.name
    try:
        address = f"{_await_ip(api, name, namespace)}:{PORT}"
        options = [("grpc.service_config", json.dumps(SERVICE_CONFIG))]
        with grpc.insecure_channel(address, options) as channel:
            yield channel.unary_unary("/Worker/Render")
    finally:
        with suppress(client.ApiException):  # it may be gone already
            api.delete_namespaced_pod(name, namespace, _request_timeout=10)


def _pod() -> dict[str, Any]:
    container = {
        "name": "worker",
        "image": "report-worker",
        "imagePullPolicy": "IfNotPresent",
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "readinessProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 1},
    }
    pod: dict[str, Any] = {
        "metadata": {"generateName": "worker-", "labels": {"app": "report-worker"}},
        "spec": {"containers": [container], "restartPolicy": "Never"},
    }
    kopf.append_owner_reference(pod)
    pod["metadata"]["labels"]["report"] = pod["metadata"]["ownerReferences"][0]["uid"]
    return pod


def _await_ip(api: Any, name: str, namespace: str) -> str:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        status = api.read_namespaced_pod(name, namespace, _request_timeout=10).status
        if any(container.ready for container in status.container_statuses or ()):
            return str(status.pod_ip)
        time.sleep(0.2)
    raise TimeoutError(f"{name} was not ready in {START_SECONDS}s")
