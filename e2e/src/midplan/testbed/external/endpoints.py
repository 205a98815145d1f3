"""Looks for what another operator serves over plain HTTP, such as its goroutines."""

import re
from contextlib import suppress

from midplan.base.errors import MidplanError
from midplan.kube import Pod
from midplan.kube.resources import PODS
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.stage import together

_MAX_PORTS = 8

_MAX_FRAMES = 40
_RECONCILES = re.compile(r"\.(reconcileHandler|Reconcile|ReconcileKind)\(")
_CALLS = re.compile(r"grpc\.\(\*ClientConn\)\.Invoke\(")


async def fetch_from_ports(
    sandbox: ExternalSandbox, pod: Pod | None, path: str, port: int | None = None
) -> list[str]:
    """Fetches the path from `port`, or if that is None from each port that the pod declares."""
    if not pod or sandbox.file.shares_operator:
        return []
    spec = (await sandbox.kube.find(PODS, pod.key) or {}).get("spec", {})
    declared = [
        each["containerPort"]
        for container in spec.get("containers", ())
        for each in container.get("ports", ())
    ]

    async def one(port: int) -> str:
        with suppress(MidplanError):  # The port may serve something else.
            return await sandbox.cluster.fetch(pod, port, path)
        return ""

    return await together(*map(one, [port] if port else declared[:_MAX_PORTS]))


def parked_goroutine(dump: str) -> str:
    """Picks the blocked goroutine out of the text of /debug/pprof/goroutine?debug=2.

    It prefers one that is in a reconcile, and then one that is in a unary gRPC call. It returns ""
    if there is neither.
    """
    goroutines = [each for each in dump.split("\n\n") if each.startswith("goroutine ")]
    waiting = [each for each in goroutines if not re.match(r"goroutine \d+ \[runn", each)]
    found = (each for sought in (_RECONCILES, _CALLS) for each in waiting if sought.search(each))
    heading, *lines = next(found, "").splitlines() or [""]
    # A frame is two lines: a function with its arguments, and a file with a line and an offset.
    frames = [
        f"{re.sub(r'[(][^()]*[)]$', '', function)} ({place.split()[0].rpartition('/')[2]})"
        for function, place in zip(lines[::2], lines[1::2], strict=False)
        if place.strip()
    ]
    return "\n  ".join([heading, *frames[:_MAX_FRAMES]])
