"""The points in a reconcile at which a fault can be injected."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    name: str
    call: str
    summary: str


POINTS = {
    point.name: point
    for point in [
        Point("upload", "Upload", "after the dial, before the first byte of the source"),
        Point("init", "Init", "while tofu init fetches a module"),
        Point("plan", "Plan", "while tofu plan holds the state lock"),
        Point("drift", "Plan", "in the drift check of an object that was Ready"),
        Point("apply", "Apply", "while tofu apply makes its side effect"),
        Point("after-apply", "Apply", "after the Apply's effect, before its reply"),
    ]
}

# Only these two points can be observed in another operator.
BUSY = Point("busy", "", "while the worker is busy, by the target file's sign")
IDLE = Point("idle", "", "while the worker is idle, before the target file's trigger")
