"""Turns a target file's `steps`, and their short form, into a workload and its points."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from midplan.base.documents import Document, KeyPath
from midplan.base.errors import UsageError
from midplan.chaos.points import Point
from midplan.kube import Json, Key
from midplan.testbed.external.commands import in_folder
from midplan.testbed.external.file.keys import Check, Keys
from midplan.testbed.external.file.signs import SignKeys
from midplan.testbed.workload import Action, Step, Workload, with_deletion
from midplan.testbed.workload.objects import manifest_problem, read_objects
from midplan.testbed.workload.signs import GONE, Objects, Sign

MAX_STEPS = 50
TRIGGER = "trigger"


def workload_of(keys: Keys, document: Document) -> Workload:
    """Returns the file's workload, or raises UsageError."""
    if len(keys.steps) > MAX_STEPS:
        raise document.error(("steps",), f"has over {MAX_STEPS} steps. Split it between files")
    steps = list(_short_form(keys, document))
    for index in range(len(keys.steps)):
        steps.append(_step(index, steps, keys, document))
    if keys.check:
        last = [step for step in steps if step.action != "delete"][-1]
        if last.check:
            raise document.error(("check",), f"the step {last.name} has its own. Keep one")
        steps[steps.index(last)] = replace(last, check=_check(keys.check, document))
    whole = with_deletion(*steps)
    names = [step.name for step in whole]
    for step in steps:
        if names.count(step.name) > 1:
            raise document.error(step.key, f"another step is named {step.name}. Rename this one")
    busy, hang = keys.busy.busy() if keys.busy else None, keys.hang.patch if keys.hang else None
    return Workload(whole, busy, bool(keys.workers), hang, keys.nudge, keys.sibling)


def points_of(keys: Keys, workload: Workload) -> Iterator[Point]:
    """Yields a point in each step's work, and a point before each step but the first."""
    for index, name in enumerate(step.name for step in workload.steps):
        if name == TRIGGER and keys.trigger:
            yield Point("idle", "while the worker is idle, before the trigger", name, before=True)
        elif index:
            summary = f"while the operator is at rest, before the step {name}"
            yield Point(f"before-{name}", summary, name, before=True)
        if keys.busy or not (keys.workers or index):
            summary = f"while a worker is busy in the step {name}"
            yield Point(f"during-{name}" if index else "busy", summary, name)


def objects_at(document: Document, key: KeyPath, given: Any) -> list[Json]:
    """Returns the object that is written at the key, or those in the file that is named there."""
    if not isinstance(given, str):
        if problem := manifest_problem(given):
            raise document.error(key, problem)
        return [given]
    try:
        return read_objects(Path(document.source).parent / given)
    except UsageError as error:
        raise document.error(key, str(error)) from None


def _one(document: Document, key: KeyPath, given: object) -> Json:
    if len(found := objects_at(document, key, given)) != 1:
        raise document.error(key, f"{given} has {len(found)} objects. Keep one")
    return found[0]


def _short_form(keys: Keys, document: Document) -> Iterator[Step]:
    """Yields the steps that `resource`, `done` and `trigger` stand for."""
    if keys.steps and keys.trigger:
        raise document.error(("trigger",), "is the short form of a step. Move it under steps")
    if keys.resource is None and keys.steps and keys.done is None:
        return
    if keys.resource is None or keys.done is None:
        raise document.error(("done" if keys.resource else "resource",), "is missing. Add it")
    resource, failed = _one(document, ("resource",), keys.resource), _sign(keys.failed)
    create = Step("create", "create", resource, done=keys.done.sign(), key=("resource",))
    if not (trigger := keys.trigger):
        yield replace(create, failed=failed)
        return
    create = replace(create, at_rest=trigger.after.sign())
    # With no `busy`, the file's `done` and `failed` are about the triggered work alone.
    yield replace(create, failed=failed) if keys.busy else replace(create, done=None)
    done = (trigger.done or keys.done).sign()
    step = Step(TRIGGER, "patch", resource, trigger.patch, done, failed=failed, key=("trigger",))
    if trigger.create:
        subject = _one(document, ("trigger", "create"), trigger.create)
        step = replace(step, action="create", subject=subject)
    yield step


def _step(index: int, earlier: list[Step], keys: Keys, document: Document) -> Step:
    given, key = keys.steps[index], ("steps", index)
    if not (given.done or given.delete):
        raise document.error(key, "needs done, the sign that the step has ended. Add it")
    if given.name and not re.fullmatch(r"[a-z0-9-]{1,40}", given.name):
        raise document.error((*key, "name"), "must be up to 40 of a-z, 0-9 and -, as in scale-up")
    made = [step.subject for step in earlier if isinstance(step.subject, dict)]
    action: Action = "delete" if given.delete else "create" if given.create else "patch"
    subject: Json | Objects
    if action == "create":
        subject = _one(document, (*key, "create"), given.create)
    elif not made:
        raise document.error(key, "nothing has been created yet. Begin with create, or a resource")
    elif named := given.delete or given.object:
        kind, _, name = named.partition("/")
        if not kind or not name or "/" in name:
            raise document.error(key, f"{named[:80]!r} must be KIND/NAME, such as deployment/web")
        same = (o for o in made if (o["kind"].lower(), Key.of(o).name) == (kind.lower(), name))
        subject = next(same, Objects(kind, name))
    else:
        subject = made[0]
    usual: str = action
    if any(step.action == action for step in earlier) or (given.delete and subject is not made[0]):
        usual = f"{action}-{len(earlier) + 1}"
    failed = given.failed or (None if given.delete else keys.failed)
    return Step(
        given.name or usual,
        action,
        subject,
        given.patch,
        done=_sign(given.done) or GONE,
        failed=_sign(failed),
        check=_check(given.check, document) if given.check else None,
        key=key,
    )


def _sign(keys: SignKeys | None) -> Sign | None:
    return keys.sign() if keys else None


def _check(keys: Check, document: Document) -> Sign | tuple[str, ...]:
    if not keys.command:
        return keys.sign()
    return tuple(in_folder(keys.command, Path(document.source).absolute().parent))
