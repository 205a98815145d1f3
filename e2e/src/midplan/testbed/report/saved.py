"""Saves and loads runs. Loading trusts only the recording, and judges it again."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from midplan.base.documents import KeyPath, dotted
from midplan.base.errors import UsageError
from midplan.testbed.report.common import printable
from midplan.testbed.verdict.entries import LONGEST_RUN, Entry, Kind, Lane, class_of
from midplan.testbed.verdict.judge import judge
from midplan.testbed.verdict.outcome import Outcome
from midplan.testbed.verdict.timeline import Recording

VERSION = 1
MAX_BYTES = 64 << 20
_FIX = "Give a file written by `midplan run --json` or `midplan matrix --json`"

M = TypeVar("M", bound=BaseModel)


class _BadFile(Exception):
    def __init__(self, where: KeyPath, problem: str, fix: str = _FIX) -> None:
        super().__init__(f"{dotted(where)}{': ' if where else ''}{problem}. {fix}")


class _SavedEntry(BaseModel):
    t: float = Field(allow_inf_nan=False)
    lane: Lane
    kind: Kind
    text: str
    data: dict[str, Any] = Field(default_factory=dict)


class _SavedTimeline(BaseModel):
    timeline: list[_SavedEntry]


def to_json(outcomes: Sequence[Outcome]) -> str:
    cells = [outcome.to_json() for outcome in outcomes]
    return json.dumps({"version": VERSION, "cells": cells}, indent=1) + "\n"


def load(path: Path) -> list[Outcome]:
    """Reads one run or a matrix from a file of up to 64 MiB, or raises UsageError."""
    try:
        return [judge(_recording(cell, where)) for where, cell in _cells(_read(path))]
    except _BadFile as error:
        raise UsageError(printable(f"{str(path)[:300]}: {error}")) from None


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise _BadFile((), f"cannot be read: {reason}", "Check the path") from None
    if len(data) > MAX_BYTES:
        raise _BadFile((), f"over the limit of {MAX_BYTES >> 20} MiB", "Save fewer runs in a file")
    try:
        return json.loads(data)  # Given bytes, `json.loads` detects the encoding and skips a BOM.
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise _BadFile((), f"not JSON, or cut short, at {place}") from None
    except UnicodeDecodeError:
        raise _BadFile((), "not text") from None
    except (RecursionError, ValueError):
        raise _BadFile((), "nested too deeply, or a number is too long") from None


def _cells(document: Any) -> list[tuple[KeyPath, Any]]:
    _check_version(document, ())
    if "timeline" in document:
        return [((), document)]
    if not isinstance(cells := document.get("cells"), list):
        raise _BadFile((), "not a midplan recording: it has no timeline and no list of cells")
    if not cells:
        raise _BadFile(("cells",), "it holds no runs")
    return [(("cells", index), cell) for index, cell in enumerate(cells)]


def _check_version(document: Any, where: KeyPath) -> None:
    if not isinstance(document, dict) or not document.keys() & {"timeline", "cells"}:
        raise _BadFile(where, "not a midplan recording")
    if (version := document.get("version", VERSION)) != VERSION:
        problem = f"its format is version {version!r:.40}, and this midplan reads version {VERSION}"
        raise _BadFile(where, problem, "Open it with the midplan that wrote it, or a later one")


def _recording(cell: Any, where: KeyPath) -> Recording:
    _check_version(cell, where)
    in_memory_only: dict[str, Any] = {"timeline": (), "logs": {}, "resource": None, "pods": ()}
    run = _validate(Recording, cell | in_memory_only, where)
    if not 0 <= run.bound <= LONGEST_RUN:
        raise _BadFile((*where, "bound"), f"{run.bound:g} is not a plausible number of seconds")
    entries: list[Entry] = []
    for index, saved in enumerate(_validate(_SavedTimeline, cell, where).timeline):
        here = (*where, "timeline", index)
        if not (entries[-1].t if entries else 0) <= saved.t <= LONGEST_RUN:
            raise _BadFile((*here, "t"), f"{saved.t:g} is out of order or out of range")
        fields = saved.data | saved.model_dump(exclude={"data"})
        entries.append(_validate(class_of(saved.kind), fields, (*here, "data")))
    return run.model_copy(update={"timeline": tuple(entries)})


def _validate(model: type[M], value: Any, where: KeyPath) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "is missing" if first["type"] == "missing" else first["msg"]
        raise _BadFile((*where, *first["loc"]), problem.replace("Input should", "must")) from None
