"""A point is the moment in a workload at which a fault is injected."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

WRITE_VERBS = ("create", "update", "patch", "delete", "deletecollection")
ANNOTATIONS = "annotations"
"""A change to any of an object's annotations has this name. Frameworks keep their notes there."""
_WRITE_POINT = re.compile(
    rf"({'|'.join(WRITE_VERBS)}):([\w.-]+)(?:/([\w.*-]+)(?:/([\w-]+))?)?"
    r"(?::([\w.=+-]+))?(?:@([\w-]+))?"
)


@dataclass(frozen=True)
class Write:
    """A write to the API server. As a pattern, its name may have `*` for a generated part."""

    verb: str
    resource: str
    name: str = ""
    subresource: str = ""
    changes: tuple[str, ...] = ()
    """What it changes, such as `phase=Done` or `-finalizer`."""
    guarded: bool = False
    """True if it names the version that it expects, so that it can meet a conflict."""
    left_out: str = ""
    """The kind of write that it is, if a sweep leaves that kind out."""

    def matches(self, write: "Write") -> bool:
        kinds = [(each.verb, each.resource, each.subresource) for each in (self, write)]
        alike = kinds[0] == kinds[1] and set(self.changes) <= set(write.changes)
        return alike and not write.left_out and fnmatchcase(write.name, self.name)

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.resource, self.name, self.subresource)))

    def __str__(self) -> str:
        return f"{self.verb} {self.path}" + (f" ({self.changes[0]})" if self.changes else "")


@dataclass(frozen=True)
class Point:
    name: str
    summary: str
    step: str = "create"
    before: bool = False
    """True if the fault lands before the step's action, and False if it lands in its work."""
    call: str = ""
    """The call to midplan's own runner that is then in flight."""
    write: Write | None = None
    """The write of the operator's at which the fault lands."""


def write_point(write: Write, step: str, first_step: str) -> Point:
    """Names a point VERB:RESOURCE/NAME/SUBRESOURCE:CHANGE@STEP. The first step needs no name."""
    name = ":".join([write.verb, write.path, *write.changes])
    name += "" if step == first_step else f"@{step}"
    return Point(name, f"at the write {write}, in the step {step}", step, write=write)


def parse_write_point(text: str, first_step: str) -> Point | None:
    if not (found := _WRITE_POINT.fullmatch(text.strip())):
        return None
    verb, resource, name, subresource, change, step = found.groups("")
    write = Write(verb, resource, name, subresource, (change,) if change else ())
    return write_point(write, step or first_step, first_step)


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
