"""The operator in the shape of kubebuilder's scaffold. Only the leader runs its controllers."""

import argparse
import json
import os
import signal
import threading
import time
from collections import Counter

import backups
from client import api, send
from election import Elector
from web import serve, spawn, webhook

BACK_OFF_SECONDS = 1
lock = threading.Lock()
due, running, results = {}, {}, Counter()
leading_since = None


def watch():
    path = f"/apis/{backups.VERSION}/backups?watch=true&timeoutSeconds=300"
    while True:
        try:
            with send("GET", path, timeout=310) as events:
                for line in events:
                    metadata = json.loads(line)["object"]["metadata"]
                    enqueue((metadata["namespace"], metadata["name"]), 0)
        except Exception as error:
            print(f"ERROR watching Backups: {error!r}")
        time.sleep(0.5)


def enqueue(key, delay):
    with lock:
        due[key] = min(due.get(key, float("inf")), time.monotonic() + delay)


def dispatch():
    """Each key has a thread to itself, so a wedged reconcile holds up no other."""
    while True:
        with lock:
            now = time.monotonic()
            for key in [key for key, at in due.items() if at <= now and key not in running]:
                del due[key]
                running[key] = now
                spawn(process, key)
        time.sleep(0.1)


def process(key):
    try:
        delay = backups.reconcile(*key)
        result = "requeue_after" if delay else "success"
    except Exception as error:
        print(f"ERROR Reconciler error controller=backup object={'/'.join(key)}: {error!r}")
        delay, result = BACK_OFF_SECONDS, "error"
    if delay:
        enqueue(key, delay)
    with lock:
        results[result] += 1
        del running[key]


def series(name, counts, longest):
    label = f'controller="{name}"'
    yield f"controller_runtime_reconcile_errors_total{{{label}}} {counts['error']}"
    for result in ("error", "requeue", "requeue_after", "success"):
        yield f'controller_runtime_reconcile_total{{{label},result="{result}"}} {counts[result]}'
    yield f'workqueue_longest_running_processor_seconds{{{label},name="{name}"}} {longest:.3f}'


def exposition():
    lines = [f'leader_election_master_status{{name="scaffold"}} {int(bool(leading_since))}']
    if leading_since:
        with lock:
            now = time.monotonic()
            lines += series("backup", results, now - min(running.values(), default=now))
        # The decoy misleads a reader who does not keep the controllers apart.
        age = now - leading_since
        lines += series("housekeeping", Counter(error=int(age // 7)), age)
    return "\n".join(sorted(lines)) + "\n"


def metrics(request):
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token:
        return 401, "Unauthorized\n"
    review = api("POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token}})
    if not review["status"].get("authenticated"):
        return 401, "Unauthorized\n"
    user = review["status"]["user"]
    spec = {"user": user["username"], "groups": user["groups"]}
    spec["nonResourceAttributes"] = {"path": "/metrics", "verb": "get"}
    review = api("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
    if not review["status"]["allowed"]:
        return 403, f"Authorization denied for user {user['username']}\n"
    return (200, exposition()) if request.path.startswith("/metrics") else (404, "Not found\n")


def port(address):
    return int(address.rpartition(":")[2])


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
parser = argparse.ArgumentParser()
parser.add_argument("--metrics-bind-address", type=port, required=True)
parser.add_argument("--health-probe-bind-address", type=port, required=True)
parser.add_argument("--webhook-cert-path", required=True)
parser.add_argument("--leader-elect", action="store_true", required=True)
flags = parser.parse_args()

validate = webhook(lambda spec: spec["seconds"] >= 0, "spec.seconds must not be negative")
serve(9443, validate, flags.webhook_cert_path)
serve(flags.metrics_bind_address, metrics, flags.webhook_cert_path)
serve(flags.health_probe_bind_address, lambda request: (200, "ok"))

elector = Elector()
elector.acquire()
print("successfully acquired lease")
leading_since = time.monotonic()
spawn(watch)
spawn(dispatch)
elector.hold()
print("ERROR leader election lost")
os._exit(1)
