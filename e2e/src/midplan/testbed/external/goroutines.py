"""Picks the parked goroutine out of what /debug/pprof/goroutine?debug=2 gives."""

import re

_MOST_FRAMES = 40
_RECONCILES = re.compile(r"\.(reconcileHandler|Reconcile|ReconcileKind)\(")
_CALLS = re.compile(r"grpc\.\(\*ClientConn\)\.Invoke\(")


def parked_goroutine(dump: str) -> str:
    """One that is in a reconcile, or else one that is in a unary gRPC call. Empty if none is."""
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
    return "\n  ".join([heading, *frames[:_MOST_FRAMES]])
