"""A client of the Kubernetes API, with no cache."""

import json
import os
import ssl
from datetime import UTC, datetime
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
NAMESPACE = (ACCOUNT / "namespace").read_text()
SERVER = f"{os.environ['KUBERNETES_SERVICE_HOST']}:{os.environ['KUBERNETES_SERVICE_PORT']}"
TLS = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")


def send(method, path, body=None, timeout=5):
    token = (ACCOUNT / "token").read_text()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    data = body and json.dumps(body).encode()
    request = Request(f"https://{SERVER}{path}", data, headers, method=method)
    return urlopen(request, context=TLS, timeout=timeout)


def api(method, path, body=None, timeout=5):
    """None if there is no such object to get or delete."""
    try:
        with send(method, path, body, timeout) as response:
            return json.load(response)
    except HTTPError as error:
        if error.code != 404 or method not in ("GET", "DELETE"):
            raise


def timestamp():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"


def ready_status(generation, reason):
    condition = {"type": "Ready", "status": "True", "reason": reason, "message": ""}
    condition |= {"observedGeneration": generation, "lastTransitionTime": timestamp()[:19] + "Z"}
    return {"observedGeneration": generation, "conditions": [condition]}
