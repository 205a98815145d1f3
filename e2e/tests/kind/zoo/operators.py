"""The zoo: `operators.py NAME HABITS` runs one. Each differs from `correct` as its habits say."""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.request import urlopen

import grpc
from runtime import Controller, api


@dataclass
class Habits:
    worker: str = "pod"
    deadline: bool = True
    wait_for_ready: bool = False
    back_off: float = 1
    on_error: str = "retry"
    deletes_failed_workers: bool = True
    threads: int = 16
    parts: int = 1
    """The work has this many parts, each for a worker of its own."""
    parts_at_once: int = 1
    on_sigterm: str = "dies"
    stores_for: float = 0
    finalizer: str = ""
    counts_other_errors: bool = False


ZOO = {
    "correct": Habits(),
    "no-deadline": Habits(deadline=False),
    "wait-for-ready": Habits(deadline=False, wait_for_ready=True),
    "long-back-off": Habits(back_off=600),
    "gives-up": Habits(on_error="Failed"),
    "swallows": Habits(on_error="Done"),
    "leaks": Habits(deletes_failed_workers=False),
    "job": Habits(worker="job"),
    "service": Habits(worker="service"),
    "service-no-deadline": Habits(worker="service", deadline=False),
    "one-thread": Habits(deadline=False, threads=1),
    "shards": Habits(parts=3, parts_at_once=3),
    "drops-a-shard": Habits(parts=3, parts_at_once=3, on_error="skip"),
    "in-turn": Habits(parts=2),
    "skips-a-turn": Habits(parts=2, on_error="skip"),
    "service-finalizer": Habits(worker="service", finalizer="calls"),
    "service-dead-client": Habits(worker="service", finalizer="calls a remembered address"),
    "endless-finalizer": Habits(finalizer="never ends"),
    "service-calls-again": Habits(worker="service"),
    "drains": Habits(on_sigterm="drains"),
    "quits": Habits(on_sigterm="quits", on_error="Done"),
    "stores-slowly": Habits(stores_for=6),
    "noisy": Habits(counts_other_errors=True),
    "noisy-no-deadline": Habits(counts_other_errors=True, deadline=False),
}
NAME = sys.argv[1]
HABITS, GROUP = ZOO[sys.argv[2]], f"/apis/{NAME}.zoo.midplan.dev/v1"
RETRY = {
    "maxAttempts": 4,
    "initialBackoff": "0.01s",
    "maxBackoff": "0.01s",
    "backoffMultiplier": 1,
    "retryableStatusCodes": ["UNAVAILABLE"],
}
CONFIG = json.dumps({"methodConfig": [{"name": [{"service": "Worker"}], "retryPolicy": RETRY}]})

REMEMBERED = {}


def reconcile(namespace, name):
    path = f"{GROUP}/namespaces/{namespace}/tasks/{name}"
    if not (task := api("GET", path)):
        return None
    metadata, status = task["metadata"], task.get("status", {})
    if "deletionTimestamp" in metadata:
        return finalize(path, task)
    if HABITS.finalizer and "finalizers" not in metadata:
        api("PATCH", path, {"metadata": {"finalizers": ["zoo.midplan.dev/finalizer"]}})
    current = status.get("observedGeneration") == metadata["generation"]
    phase = status["phase"] if current else "Working"
    seen = {"observedGeneration": metadata["generation"], "nudges": metadata.get("annotations")}
    api("PATCH", f"{path}/status", {"status": seen | {"phase": phase}})
    if phase != "Working":
        return None
    try:
        if not {"pod": in_pods, "job": in_a_job, "service": at_the_service}[HABITS.worker](task):
            return 1
        outcome = {"phase": "Done"}
    except grpc.RpcError as error:
        if HABITS.on_error == "retry":
            raise
        outcome = {"phase": HABITS.on_error, "message": error.code().name}
    api("PATCH", f"{path}/status", {"status": outcome})
    return None


def finalize(path, task):
    api("PATCH", f"{path}/status", {"status": {"nudges": task["metadata"].get("annotations")}})
    if HABITS.finalizer == "never ends":
        return 1
    if HABITS.finalizer == "calls":
        at_the_service(task)
    elif HABITS.finalizer:
        call(REMEMBERED[task["metadata"]["uid"]], task)
    api("PATCH", path, {"metadata": {"finalizers": None}})
    return None


def call(address, task):
    options = [("grpc.service_config", CONFIG), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"{address}:50051", options) as channel:
        # Starting the worker is not part of the call, and has a deadline of its own.
        if HABITS.worker == "pod":
            grpc.channel_ready_future(channel).result(30)
        return channel.unary_unary("/Worker/Work")(
            json.dumps(task["spec"]).encode(),
            timeout=task["spec"]["deadline"] if HABITS.deadline else None,
            wait_for_ready=HABITS.wait_for_ready,
        )


def call_and_store(address, task):
    """The gate holds the storing and not the worker, so the answer always beats the fault."""
    with urlopen(task["spec"]["gate"]) as held:
        reply = call(address, {"spec": {"deadline": task["spec"]["deadline"]}})
        held.read()
    time.sleep(HABITS.stores_for)
    return reply


def at_the_service(task):
    reply = call(f"worker.zoo-{NAME}-workers.svc", task)
    if HABITS.finalizer:
        (pod,) = api("GET", f"/api/v1/namespaces/zoo-{NAME}-workers/pods")["items"]
        REMEMBERED[task["metadata"]["uid"]] = pod["status"]["podIP"]
    return reply


def in_pods(task):
    pods = f"/api/v1/namespaces/{task['metadata']['namespace']}/pods"
    if HABITS.deletes_failed_workers:
        api(
            "DELETE", f"{pods}?labelSelector=task%3D{task['metadata']['name']}&gracePeriodSeconds=1"
        )

    def part(_):
        try:
            return in_a_pod(pods, task)
        except grpc.RpcError:
            if HABITS.on_error != "skip":
                raise
        return b"skipped"

    with ThreadPoolExecutor(HABITS.parts_at_once) as pool:
        return all(pool.map(part, range(HABITS.parts)))


def in_a_pod(pods, task):
    restarts = "Always" if HABITS.wait_for_ready else "Never"
    pod = template(task, ["serve"], restarts)
    pod["metadata"]["generateName"] = "worker-"
    path = f"{pods}/{api('POST', pods, pod)['metadata']['name']}"
    for _ in range(120):
        if address := api("GET", path)["status"].get("podIP"):
            break
        time.sleep(0.5)
    try:
        reply = (call_and_store if HABITS.stores_for else call)(address, task)
    except grpc.RpcError:
        if HABITS.deletes_failed_workers:
            api("DELETE", f"{path}?gracePeriodSeconds=1")
        raise
    api("DELETE", path)
    return reply


def in_a_job(task):
    name = task["metadata"]["name"]
    jobs = f"/apis/batch/v1/namespaces/{task['metadata']['namespace']}/jobs"
    if job := api("GET", f"{jobs}/{name}"):
        return job["status"].get("succeeded")
    pod = template(task, ["batch", json.dumps(task["spec"])], "Never")
    api("POST", jobs, {"metadata": {"name": name}, "spec": {"template": pod}})
    return False


def template(task, arguments, restarts):
    container = {
        "name": "worker",
        "image": "midplan-zoo:dev",
        "command": ["python3", "/zoo/worker.py", *arguments],
        "env": [{"name": "ON_SIGTERM", "value": HABITS.on_sigterm}],
    }
    return {
        "metadata": {"labels": {"app": "worker", "task": task["metadata"]["name"]}},
        "spec": {
            "containers": [container],
            "restartPolicy": restarts,
            "automountServiceAccountToken": False,
        },
    }


def count_other_errors():
    while True:
        time.sleep(1)
        controller.errors += 1


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
controller = Controller(reconcile, HABITS.threads, HABITS.back_off)
if HABITS.counts_other_errors:
    threading.Thread(target=count_other_errors, daemon=True).start()
controller.serve_metrics()
controller.run(f"{GROUP}/tasks")
