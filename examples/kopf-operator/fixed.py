"""For each Report, starts a worker and has it render. kopf runs a handler again if it raises."""

from typing import Any

import kopf
from workers import worker


@kopf.on.create("reports.example.midplan.dev", backoff=1)
def render(spec: kopf.Spec, namespace: str | None, **_: Any) -> str:
    seconds = spec["seconds"]
    with worker(str(namespace)) as call:
        reply = call(b"%d" % seconds, wait_for_ready=False, timeout=seconds + 5)
    return reply.decode()  # kopf stores it as status.render
