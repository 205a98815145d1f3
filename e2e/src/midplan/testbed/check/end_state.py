"""Once a step has settled, are the objects those of an unharmed run?

Whatever differs between the unharmed runs is masked. A difference in status is only shown, since
correct operators count their retries there.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations

from midplan.chaos.faults import Harm
from midplan.testbed.check.finding import Finding, broke
from midplan.testbed.history import History, usual_steps
from midplan.testbed.history.entries import SeenObject

Group = tuple[str, str, tuple[str, ...]]
"""Objects with generated names are matched by their kind, owner and label keys."""
Path = tuple[str, ...]


@dataclass(frozen=True)
class Difference:
    group: Group
    path: Path
    """The field that differs. It is empty if a whole object is missing or left over."""
    extra: bool
    """True if the object or the field is one that the unharmed run lacks."""
    title: str = field(compare=False)
    text: str = field(compare=False)


def check(history: History, unharmed: Sequence[History]) -> Iterator[Finding]:
    # An object that the testbed has edited differs in its fields, and so may what is made from it.
    edited = any(entry.kind in ("edited", "approved") for entry in history.timeline)
    for step in history.steps:
        usual = [each.settled.objects for each in usual_steps(step.name, unharmed) if each.settled]
        if not (step.settled and usual):
            continue
        statuses = []
        for each in _differences(step.settled.objects, usual):
            if _is_masked(each, history):
                continue
            text = f"after the step {step.name}, {each.title} {each.text}"
            text += _way_out(each)
            kind, is_leak = each.group[0], each.extra and not each.path
            if is_leak:
                cause = f"It leaves a {kind} too many after the step {step.name}"
                yield broke("nothing_leaks", text, transient=True, cause=cause)
            elif history.harm is Harm.DELETION:
                continue  # What was never made, or never finished, is not expected then.
            elif each.path[:1] == ("status",):
                statuses.append(f"{each.title} {each.text}")
            elif not (each.path and edited):
                how = "differs" if each.path else "is missing"
                cause = f"A {kind} {how} after the step {step.name}"
                yield broke("same_end_state", text, transient=True, cause=cause)
        if statuses:
            yield Finding(
                None, f"Its status differs, which fails nothing: {'; '.join(statuses[:5])}."
            )


def _differences(found: list[SeenObject], usual: list[list[SeenObject]]) -> list[Difference]:
    """Returns what differs from every unharmed run, and is the same in all of those."""
    varying = {
        (each.group, each.path)
        for one, other in combinations(usual, 2)
        for each in _compare(one, other, widen=True)
    }
    first, *others = (list(_compare(found, objects)) for objects in usual)
    everywhere = set(first).intersection(*others)

    def varies(each: Difference) -> bool:
        within = [each.path[:n] for n in range(1, len(each.path) + 1)] or [()]
        return any((each.group, path) in varying for path in within)

    return [each for each in first if each in everywhere and not varies(each)]


def _compare(
    found: list[SeenObject], usual: list[SeenObject], *, widen: bool = False
) -> Iterator[Difference]:
    """With `widen`, a key that only one side has makes the whole map around it differ."""
    for ours, theirs in _pairs(found, usual):
        one = ours or theirs
        assert one
        title, group = f"{one.kind}/{one.name}", _group(one)
        if not (ours and theirs):
            # A pod that nothing owns may be the victim itself, and a finished one may be tidied.
            optional = not one.owner or (one.fields or {}).get("status.phase") != "Running"
            if ours or one.kind != "Pod" or not optional:
                text = "is left, which an unharmed run does not leave" if ours else "is missing"
                yield Difference(group, (), bool(ours), title, text)
        elif ours.fields is not None and theirs.fields is not None:
            for name in sorted(ours.fields | theirs.fields):
                now, before = (each.get(name) for each in (ours.fields, theirs.fields))
                if now != before:
                    other = ours.fields if now is None else theirs.fields
                    path = _shared_part(name, other) if widen else _path(name)
                    text = f"has {name} {now or 'unset'}, and unharmed {before or 'unset'}"
                    yield Difference(group, path, before is None, title, text)


def _pairs(
    found: list[SeenObject], usual: list[SeenObject]
) -> Iterator[tuple[SeenObject | None, SeenObject | None]]:
    """Pairs objects by name, and the rest with the most similar one of their group."""
    unpaired = {(each.kind, each.name): each for each in usual}
    rest = []
    for ours in found:
        if theirs := unpaired.pop((ours.kind, ours.name), None):
            yield ours, theirs
        elif ours.fields is not None:
            rest.append(ours)
    left = {key: each for key, each in unpaired.items() if each.fields is not None}
    for ours in rest:
        fields = (ours.fields or {}).items()
        alike = (key for key, each in left.items() if _group(each) == _group(ours))
        best = max(alike, key=lambda k: len(fields & (left[k].fields or {}).items()), default=None)
        yield ours, left.pop(best) if best else None
    yield from ((None, theirs) for theirs in left.values())


def _group(seen: SeenObject) -> Group:
    return seen.kind, seen.owner, tuple(seen.labels)


def _path(name: str) -> Path:
    return tuple(re.split(r"(?<!\\)\.", name))


def _shared_part(name: str, fields: dict[str, str]) -> Path:
    """Returns the longest start of a field's path that `fields` has too."""
    path, known = _path(name), list(map(_path, fields))
    starts = (path[:n] for n in range(len(path), 1, -1))
    return next((s for s in starts if any(each[: len(s)] == s for each in known)), path[:1])


def _is_masked(each: Difference, history: History) -> bool:
    if "leftover-pods" in history.allow and each.group[0] in ("Pod", "Job") and not each.path:
        return True
    for mask in history.mask:
        objects, _, wanted = mask.strip().partition(" ")
        pattern = objects if "/" in objects else f"{objects}/*"
        path = f"{'.'.join(each.path)}.".replace("\\", "")
        within = not wanted or fnmatchcase(path, f"{wanted.strip().strip('.')}.*")
        if within and fnmatchcase(each.title.lower(), pattern.lower()):
            return True
    return False


def _way_out(each: Difference) -> str:
    if each.group[0] in ("Pod", "Job") and each.extra and not each.path:
        return ". If the operator means it, allow leftover-pods in its file"
    return ". If the operator means it, list it under mask in its file"
