"""A small operator for sweeps. Its one argument is `correct`, or the bugs to have, with commas.

For each Task it adds a finalizer, takes a claim that only the finalizer gives back, makes a part
that the Task owns, and reports Done. It needs only Python, so it starts at once on either cluster.
"""

import json
import os
import ssl
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

BUGS = sys.argv[1].split(",")
NAMESPACE, ACCOUNT = os.environ["NAMESPACE"], Path(os.environ["ACCOUNT"])
TASKS = f"/apis/sweep.midplan.dev/v1/namespaces/{NAMESPACE}/tasks"
MAPS = f"/api/v1/namespaces/{NAMESPACE}/configmaps"
TLS = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
SERVER = f"https://{os.environ.get('KUBERNETES_SERVICE_HOST')}"
if "KUBECONFIG" in os.environ:
    kubeconfig = json.loads(Path(os.environ["KUBECONFIG"]).read_text())
    SERVER = kubeconfig["clusters"][0]["cluster"]["server"]
BACK_OFF = float(os.environ.get("BACK_OFF", "0.1"))
TIMEOUT = None if "no-deadline" in BUGS else 5

due, cached_maps, started_here = threading.Event(), {}, set()


def send(method, path, body=None, timeout=None):
    token = (ACCOUNT / "token").read_text()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    request = Request(SERVER + path, body and json.dumps(body).encode(), headers, method=method)
    return urlopen(request, context=TLS, timeout=timeout)


def api(method, path, body=None):
    with send(method, path, body, TIMEOUT) as response:
        return json.load(response)


@contextmanager
def ignoring(*codes):
    try:
        yield
    except HTTPError as error:
        if error.code not in codes:
            raise


def update(task, subresource=""):
    task.update(api("PUT", f"{TASKS}/{task['metadata']['name']}{subresource}", task))


def set_phase(task, phase):
    task["status"] = {"phase": phase}
    update(task, "/status")


def make_part(task):
    metadata = task["metadata"]
    owner = {key: task[key] for key in ("apiVersion", "kind")}
    owner |= {key: metadata[key] for key in ("name", "uid")}
    generated = {"metadata": {"generateName": "part-", "ownerReferences": [owner]}}
    if "retries-blindly" in BUGS:
        if not any(each["metadata"].get("generateName") for each in api("GET", MAPS)["items"]):
            try:
                api("POST", MAPS, generated)
            except HTTPError:  # It takes a failed call to mean that nothing was made.
                api("POST", MAPS, generated)
    elif "trusts-its-cache" in BUGS:
        while not any(name.startswith("part-") for name in list(cached_maps)):
            api("POST", MAPS, generated)
            time.sleep(2.5)
    else:
        with ignoring(409, *([500] if "drops-errors" in BUGS else [])):
            api("POST", MAPS, {"metadata": {"name": "part", "ownerReferences": [owner]}})


def reconcile(task):
    metadata, phase = task["metadata"], task.get("status", {}).get("phase")
    claim = {"metadata": {"name": f"{metadata['name']}-claim"}}
    if metadata.get("deletionTimestamp"):
        with ignoring(*([] if "half-done" in BUGS else [404])):
            api("DELETE", f"{MAPS}/{claim['metadata']['name']}")
        metadata["finalizers"] = []
        update(task)
        return
    if phase == "Done":
        return
    if "finalizer-last" in BUGS:
        with ignoring(409):
            api("POST", MAPS, claim)
    if not metadata.get("finalizers"):
        metadata["finalizers"] = ["sweep.midplan.dev/claim"]
        update(task)
    with ignoring(409):
        api("POST", MAPS, claim)
    if not phase:
        started_here.add(metadata["uid"])
        set_phase(task, "Making")
    # With this bug, it takes Making to mean that an earlier life of the operator made the part.
    if "records-first" not in BUGS or metadata["uid"] in started_here:
        make_part(task)
    with ignoring(*([409] if "drops-conflicts" in BUGS else [])):
        set_phase(task, "Done")


def watch(path, on_event):
    while True:
        try:
            for line in send("GET", f"{path}?watch=1"):
                on_event(json.loads(line)["object"]["metadata"])
        except OSError:  # A new CRD is answered with 404, and then with 429.
            time.sleep(0.2)


def task_changed(metadata, known={}):  # noqa: B006
    """As with controller-runtime's GenerationChangedPredicate, an annotation queues nothing."""
    now = metadata["generation"], metadata.get("deletionTimestamp")
    if known.get(metadata["uid"]) != now:
        known[metadata["uid"]] = now
        due.set()


def map_changed(metadata):
    cached_maps[metadata["name"]] = metadata


for job in (TASKS, task_changed), (MAPS, map_changed):
    threading.Thread(target=watch, args=job, daemon=True).start()
while due.wait():
    due.clear()
    try:
        for each in api("GET", TASKS)["items"]:
            reconcile(each)
    except OSError:
        print(f"ERROR the reconcile failed\n{traceback.format_exc()}", flush=True)
        time.sleep(BACK_OFF)
        due.set()
