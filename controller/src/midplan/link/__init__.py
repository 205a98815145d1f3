"""Call a worker pod in such a way that its death ends the call.

async with dial(endpoint, policy) as link:
    await link.ready(timeout=60, gone=pod_gone)
    stub = WorkerStub(link.channel)
    reply = await link.call("Plan", lambda t: stub.Plan(request, timeout=t), gone=pod_gone)
"""

from midplan.link.channel import Endpoint, Link, dial
from midplan.link.loss import WorkerLost
from midplan.link.policy import Keepalive, Policy

__all__ = ["Endpoint", "Keepalive", "Link", "Policy", "WorkerLost", "dial"]
