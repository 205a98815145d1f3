"""A workload is what an operator is given to do: steps, each with the sign that it is done."""

from dataclasses import dataclass
from typing import Literal

from midplan.base.documents import KeyPath
from midplan.kube import Json
from midplan.testbed.workload.signs import GONE, Objects, Sign

Action = Literal["create", "patch", "delete"]


@dataclass(frozen=True)
class Step:
    name: str
    action: Action
    subject: Json | Objects
    """The manifest of an object that the workload creates, or the name of any other object."""
    patch: Json | None = None
    done: Sign | None = None
    """If this holds before the action, it counts only once it has lapsed."""
    at_rest: Sign | None = None
    """This must hold too, and may have held all along."""
    failed: Sign | None = None
    check: Sign | tuple[str, ...] | None = None
    """A sign or a command, which must pass once the step has settled."""
    key: KeyPath = ()
    """The step's place in its target file."""

    @property
    def sign(self) -> str:
        """Says what shows that the step is done."""
        return " and ".join({each.text: None for each in (self.done, self.at_rest) if each})


@dataclass(frozen=True)
class Busy:
    """How to tell that a worker is at work: by a sign, or by a text in its log."""

    sign: Sign | None = None
    log: str = ""
    until: str = ""
    """The text that the worker logs when it has finished that work."""


@dataclass(frozen=True)
class Workload:
    steps: tuple[Step, ...]
    """The first step creates the resource, and the last one deletes it."""
    busy: Busy | None = None
    has_workers: bool = True
    hang: Json | None = None
    """A merge patch with which the work never ends."""
    nudge: Json | None = None
    sibling: bool = False
    """Whether a copy of the resource may be created, to see if the operator takes it up."""


def with_deletion(*steps: Step) -> tuple[Step, ...]:
    """Adds the steps that delete what these have made and left, the resource last."""
    deletions = []
    for index, step in enumerate(steps):
        deleted = any(s.action == "delete" and s.subject == step.subject for s in steps[index:])
        if step.action == "create" and not deleted:
            name = f"delete-{step.name}" if index else "delete"
            deletions.append(Step(name, "delete", step.subject, done=GONE, key=step.key))
    return (*steps, *reversed(deletions))
