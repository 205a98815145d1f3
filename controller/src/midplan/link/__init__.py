"""Call a worker pod in such a way that its death ends the call.

    gone = pod_gone(pods, pod)
    async with dial(endpoint) as link:
        await link.ready(timeout=60, gone=gone)
        stub = link.stub(WorkerStub, gone=gone)
        reply = await stub.Work(request)  # Raises WorkerLost if the worker dies.

This folder can be copied into another project. It needs grpcio, grpcio-health-checking and
pydantic. Start reading at `calls.py`.
"""

from .channel import Endpoint, Link, dial, server_options
from .loss import WorkerLost
from .pods import pod_gone
from .policy import Keepalive, Policy

__all__ = [
    "Endpoint",
    "Keepalive",
    "Link",
    "Policy",
    "WorkerLost",
    "dial",
    "pod_gone",
    "server_options",
]
