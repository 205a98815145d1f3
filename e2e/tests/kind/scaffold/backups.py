"""The reconciler of Backups. FLAWED gives it two bugs, each of which is marked."""

import os
import time
from datetime import UTC, datetime, timedelta
from http.client import HTTPException
from urllib.request import urlopen

from client import api, ready_status

VERSION = "scaffold.zoo.midplan.dev/v1"
FLAWED = os.environ.get("FLAWED") == "true"
TIME_TO_START = timedelta(seconds=30)
POLL_SECONDS = 0.5
believed_done = set()


def reconcile(namespace, name):
    """Returns the seconds after which to look again, if there is more to do."""
    path = f"/apis/{VERSION}/namespaces/{namespace}/backups/{name}"
    pods = f"/api/v1/namespaces/{namespace}/pods"
    pod_path = f"{pods}/{name}-worker"
    backup = api("GET", path)
    if not backup or "deletionTimestamp" in backup["metadata"]:
        return None
    pod = api("GET", pod_path)
    if not is_done(backup):
        if not pod:
            api("POST", pods, worker_pod(backup["metadata"]))
            return POLL_SECONDS
        try:
            if not has_started(pod, backup):
                return POLL_SECONDS
            call(pod["status"]["podIP"], backup["spec"]["seconds"])
        except (OSError, HTTPException):
            api("DELETE", pod_path, {"gracePeriodSeconds": 0})
            raise
        mark_ready(path, backup)
    if pod and "deletionTimestamp" not in pod["metadata"]:
        api("DELETE", pod_path)
    return None


def revision(backup):
    return backup["metadata"]["uid"], backup["metadata"]["generation"]


def is_done(backup):
    observed = backup.get("status", {}).get("observedGeneration")
    return observed == backup["metadata"]["generation"] or revision(backup) in believed_done


def has_started(pod, backup):
    """Raises ConnectionError if this worker will be of no use."""
    metadata, status = pod["metadata"], pod["status"]
    owners = [owner["uid"] for owner in metadata.get("ownerReferences", [])]
    if "deletionTimestamp" in metadata or backup["metadata"]["uid"] not in owners:
        raise ConnectionError("the worker is left over from earlier work")
    # The sidecar keeps the pod Running after the worker has died.
    worker = next((c for c in status.get("containerStatuses", []) if c["name"] == "worker"), {})
    if status["phase"] == "Failed" or "terminated" in worker.get("state", {}):
        raise ConnectionError("the worker is dead")
    if worker.get("ready") and "podIP" in status:
        return True
    if datetime.now(UTC) - datetime.fromisoformat(metadata["creationTimestamp"]) > TIME_TO_START:
        raise ConnectionError("the worker is not ready")
    return False


def call(address, seconds):
    # The first bug: the call has no deadline, and is tried again for ever.
    deadline = None if FLAWED else seconds + 3
    while True:
        try:
            with urlopen(f"http://{address}:8080/{seconds}", b"", deadline) as response:
                return response.read()
        except (OSError, HTTPException):
            if not FLAWED:
                raise
            time.sleep(1)


def mark_ready(path, backup):
    # The call took a while, so the object is read again to spare a conflict.
    latest = api("GET", path)
    if not latest or revision(latest) != revision(backup):
        return
    status = ready_status(backup["metadata"]["generation"], "BackedUp")
    try:
        api("PUT", f"{path}/status", latest | {"status": status})
    except (OSError, HTTPException):
        if not FLAWED:
            raise
        # The second bug: the error is dropped, and the Backup is remembered as done.
        believed_done.add(revision(backup))


def worker_pod(backup):
    def container(name, program):
        command = ["python3", "-S", f"/scaffold/{program}.py"]
        return {"name": name, "image": os.environ["WORKER_IMAGE"], "command": command}

    owner = {"apiVersion": VERSION, "kind": "Backup", "name": backup["name"], "uid": backup["uid"]}
    serving = {
        "ports": [{"name": "http", "containerPort": 8080}],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{backup['name']}-worker",
            "labels": {"app.kubernetes.io/component": "worker"},
            "annotations": {"kubectl.kubernetes.io/default-container": "worker"},
            "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
        },
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": [
                container("worker", "worker") | serving,
                container("istio-proxy", "sidecar"),
            ],
        },
    }
