"""A point is the moment in a workload at which a fault is injected."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    name: str
    summary: str
    step: str = "create"
    before: bool = False
    """True if the fault lands before the step's action, and False if it lands in its work."""
    call: str = ""
    """The call to midplan's own runner that is then in flight."""


POINTS = {
    point.name: point
    for point in [
        Point("upload", "after the dial, before the first byte of the source", call="Upload"),
        Point("init", "while tofu init fetches a module", call="Init"),
        Point("plan", "while tofu plan holds the state lock", call="Plan"),
        Point("drift", "in the drift check of an object that was Ready", "drift", call="Plan"),
        Point("apply", "while tofu apply makes its side effect", call="Apply"),
        Point("after-apply", "after the Apply's effect, before its reply", call="Apply"),
    ]
}
"""These are the reference's points. Those of a target file follow from its steps."""
