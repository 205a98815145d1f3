"""Reads from a dead runner's log what its Apply had created, so that a person can import it."""

import asyncio
import json
from contextlib import suppress

from midplan.base.created import CREATED_EVENT, describe_created
from midplan.kube import ApiError, Client, Pod
from midplan.kube.resources import PODS

from ..run.pod_template import CONTAINER

_DEADLINE = 5.0
_LIMIT_BYTES = 16 << 20


async def read_created(kube: Client, pod: Pod) -> str:
    """Returns a sentence, or "" if the log has gone with the pod or its node."""
    log, created = "", dict[str, str | None]()
    with suppress(ApiError, TimeoutError):
        async with asyncio.timeout(_DEADLINE):
            path = PODS.path(*pod.key, "log")
            log = await kube.read_text(path, container=CONTAINER, limitBytes=str(_LIMIT_BYTES))
    for line in log.split("\n"):
        with suppress(KeyError, TypeError, ValueError):
            entry = json.loads(line)
            if entry["event"] == "tofu.started" and entry["command"] == "apply":
                created = {}  # A kept runner's log has its earlier Applies too.
            elif entry["event"] == CREATED_EVENT:
                created[entry["address"]] = entry["id"]
    return describe_created(created)
