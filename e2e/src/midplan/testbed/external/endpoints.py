"""Reads the metrics and the goroutines that another operator serves over HTTP."""

import re
from collections.abc import Callable
from contextlib import suppress
from operator import add

from midplan.base.errors import MidplanError
from midplan.kube import Pod
from midplan.kube.resources import PODS
from midplan.testbed.external.file.keys import Metrics
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.history.entries import MetricsSampled
from midplan.testbed.stage import together
from midplan.testbed.stage.pods import parse_metrics

_LONGEST = "workqueue_longest_running_processor_seconds"
_MAX_PORTS = 8

_MAX_FRAMES = 40
_RECONCILES = re.compile(r"\.(reconcileHandler|Reconcile|ReconcileKind)\(")
_CALLS = re.compile(r"grpc\.\(\*ClientConn\)\.Invoke\(")


async def fetch_from_ports(
    sandbox: ExternalSandbox, pods: list[Pod], path: str, port: int | None = None
) -> list[str]:
    """Fetches the path from `port`, or if that is None from each port that the one pod declares."""
    if len(pods) != 1 or sandbox.file.shares_operator:
        return []
    spec = (await sandbox.kube.find(PODS, pods[0].key) or {}).get("spec", {})
    declared = [
        each["containerPort"]
        for container in spec.get("containers", ())
        for each in container.get("ports", ())
    ]

    async def one(port: int) -> str:
        with suppress(MidplanError):  # The port may serve something else.
            return await sandbox.cluster.fetch(pods[0], port, path)
        return ""

    return await together(*map(one, [port] if port else declared[:_MAX_PORTS]))


def sample_of(texts: list[str], metrics: Metrics | None) -> MetricsSampled | None:
    """Reads the error counter and the age of the oldest reconcile, if either is served."""
    # A labelled counter is absent until it is first used.
    errors = _parsed(texts[0], add).get(metrics.errors, 0.0) if metrics else 0.0
    ages = []
    for text in texts:
        with suppress(MidplanError):
            ages += [v for name, v in _parsed(text, max).items() if name.endswith(_LONGEST)]
    if not (metrics or ages):
        return None
    longest = round(max(ages)) if ages else None
    text = f"{errors:g} errors counted" if metrics else f"longest running {longest}s"
    return MetricsSampled(text=text, longest=longest, errors=errors)


def _parsed(text: str, combine: Callable[[float, float], float]) -> dict[str, float]:
    try:
        return parse_metrics(text, combine=combine)
    except (ValueError, IndexError):
        raise MidplanError("the answer is not in Prometheus's text format") from None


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
