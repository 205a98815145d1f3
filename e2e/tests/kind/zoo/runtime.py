"""Just enough of controller-runtime for the zoo: a client, a watch, a queue and two metrics."""

import json
import os
import ssl
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
SERVER = os.environ["KUBERNETES_SERVICE_HOST"]
TLS = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")


def send(method, path, body=None, timeout=30):
    kind = "merge-patch+json" if method == "PATCH" else "json"
    token = (ACCOUNT / "token").read_text()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": f"application/{kind}"}
    data = body and json.dumps(body).encode()
    request = Request(f"https://{SERVER}{path}", data, headers, method=method)
    return urlopen(request, context=TLS, timeout=timeout)


def api(method, path, body=None):
    """None if there is no such object."""
    try:
        with send(method, path, body) as response:
            return json.load(response)
    except HTTPError as error:
        if error.code != 404:
            raise


class Controller:
    """A key is reconciled by one thread at a time. A change to its object cuts a back-off short."""

    def __init__(self, reconcile, threads, back_off):
        self.reconcile, self.threads, self.back_off = reconcile, threads, back_off
        self.due, self.running, self.errors = {}, {}, 0
        self.lock = threading.Lock()

    def run(self, path):
        for _ in range(self.threads):
            threading.Thread(target=self.work, daemon=True).start()
        known = {}
        while True:
            try:
                events = send("GET", f"{path}?watch=1", timeout=None)
            except HTTPError:  # a new CRD is answered with 404, and then with 429
                time.sleep(0.5)
                continue
            for line in events:
                metadata = json.loads(line)["object"]["metadata"]
                key = metadata["namespace"], metadata["name"]
                now = metadata["uid"], metadata["generation"], metadata.get("annotations")
                if known.get(key) != now:  # its own writes to the status queue nothing
                    known[key] = now
                    self.add(key, 0)

    def add(self, key, delay):
        with self.lock:
            self.due[key] = min(self.due.get(key, float("inf")), time.monotonic() + delay)

    def work(self):
        while True:
            with self.lock:
                now = time.monotonic()
                free = (key for key, t in self.due.items() if t <= now and key not in self.running)
                if key := next(free, None):
                    del self.due[key]
                    self.running[key] = now
            if not key:
                time.sleep(0.2)
                continue
            try:
                if delay := self.reconcile(*key):
                    self.add(key, delay)
            except Exception:
                print(f"ERROR reconciling {key}\n{traceback.format_exc()}")
                self.errors += 1
                self.add(key, self.back_off)
            with self.lock:
                del self.running[key]

    def serve_metrics(self):
        controller = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                now = time.monotonic()
                longest = now - min([*controller.running.values(), now])
                self.send_response(200 if self.path.startswith("/metrics") else 404)
                self.end_headers()
                self.wfile.write(
                    f"workqueue_longest_running_processor_seconds {longest}\n"
                    f"controller_runtime_reconcile_errors_total {controller.errors}\n".encode()
                )

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("", 8080), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
