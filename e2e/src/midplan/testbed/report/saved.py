"""Saves and loads runs. Loading trusts only the histories, and judges them again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, StrictInt, TypeAdapter, ValidationError

from midplan.base.documents import KeyPath, dotted, parse, read_text
from midplan.base.errors import UsageError
from midplan.testbed.history import History
from midplan.testbed.history.entries import LONGEST_RUN, Entry, Kind, Lane, class_of
from midplan.testbed.report.common import printable
from midplan.testbed.verdict.advice import could_hide
from midplan.testbed.verdict.baseline import Baseline, BaselineFile
from midplan.testbed.verdict.judge import judge
from midplan.testbed.verdict.outcome import Outcome

VERSION = 2
MAX_BYTES = 64 << 20
_FIX = "Give a file written by `midplan run --json` or `midplan matrix --json`"
_NOT_READ = ("version", "logs", "resource", "pods")

T = TypeVar("T")


class _BadFile(Exception):
    def __init__(self, where: KeyPath, problem: str, fix: str = _FIX) -> None:
        super().__init__(f"{dotted(where)}{': ' if where else ''}{problem}. {fix}")


class _SavedEntry(BaseModel):
    t: float = Field(allow_inf_nan=False)
    lane: Lane
    kind: Kind
    text: str
    data: dict[str, Any] = Field(default_factory=dict)


class _Comparison(BaseModel):
    compared_with: list[StrictInt] = Field(default_factory=list, max_length=10)
    known: str = ""


def to_json(outcomes: Sequence[Outcome], *, alone: bool = False) -> str:
    """Saves each unharmed history once. With `alone`, the one run's keys are the file's own."""
    runs = {id(run): run for outcome in outcomes for run in outcome.compared_with}
    places = {key: place for place, key in enumerate(runs)}
    cells = [
        outcome.to_json() | {"compared_with": [places[id(run)] for run in outcome.compared_with]}
        for outcome in outcomes
    ]
    document = cells[0] if alone else {"version": VERSION, "cells": cells}
    unharmed = [run.model_dump(mode="json") for run in runs.values()]
    return json.dumps(document | {"unharmed_runs": unharmed}, indent=1) + "\n"


def load(path: Path) -> list[Outcome]:
    """Reads one run or a matrix from a file of up to 64 MiB, or raises UsageError."""
    try:
        document = _read(path)
        _check_version(document, ())
        saved = _validate(list[Any], document.get("unharmed_runs", []), ("unharmed_runs",))
        unharmed = [_history(run, ("unharmed_runs", i)) for i, run in enumerate(saved)]
        if "timeline" in document:
            return [_outcome(document, (), unharmed)]
        if not (cells := _validate(list[Any], document["cells"], ("cells",))):
            raise _BadFile(("cells",), "it holds no runs")
        return [_outcome(cell, ("cells", i), unharmed) for i, cell in enumerate(cells)]
    except _BadFile as error:
        raise UsageError(printable(f"{str(path)[:300]}: {error}")) from None


def load_baseline(path: Path) -> Baseline:
    """Reads a saved run, or else a file of known failures."""
    with suppress(_BadFile):
        if isinstance(document := _read(path), dict) and document.keys() & {"timeline", "cells"}:
            return Baseline.of(load(path))
    return Baseline(parse(read_text(path), str(path)).validate(BaselineFile).known or ())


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


def _check_version(document: Any, where: KeyPath) -> None:
    if not isinstance(document, dict) or not document.keys() & {"timeline", "cells"}:
        raise _BadFile(where, "not a midplan recording")
    if (version := document.get("version", 1)) not in (1, VERSION):
        problem = f"its format is version {version!r:.40}, and this midplan reads 1 and {VERSION}"
        raise _BadFile(where, problem, "Open it with the midplan that wrote it, or a later one")


def _outcome(cell: Any, where: KeyPath, unharmed: list[History]) -> Outcome:
    history = _history(cell, where)
    # Version 1 saved conclusions in place of the facts behind them, so its verdict has to stand.
    if cell.get("version", 1) == 1 or cell.get("judged_earlier") is True:
        facts = {"history": history, "compared_with": (), "judged_earlier": True}
        outcome = _validate(Outcome, cell | facts, where)
        hint = could_hide(history)
        lacks_hint = outcome.verdict == "skipped" and hint not in outcome.why
        return replace(outcome, why=(*outcome.why, hint)) if lacks_hint else outcome
    comparison = _validate(_Comparison, cell, where)
    places = comparison.compared_with
    if not all(0 <= place < len(unharmed) for place in places):
        raise _BadFile((*where, "compared_with"), "names a run that unharmed_runs lacks")
    return replace(judge(history, [unharmed[place] for place in places]), known=comparison.known)


def _history(cell: Any, where: KeyPath) -> History:
    _check_version(cell, where)
    fields = {key: value for key, value in cell.items() if key not in _NOT_READ}
    fields["timeline"] = _entries(cell.get("timeline"), (*where, "timeline"))
    fields["repeat"] = _entries(cell.get("repeat", []), (*where, "repeat"))
    run = _validate(History, fields, where)
    if not 0 <= run.bound <= LONGEST_RUN:
        raise _BadFile((*where, "bound"), f"{run.bound:g} is not a plausible number of seconds")
    return run


def _entries(timeline: Any, where: KeyPath) -> list[Entry]:
    entries: list[Entry] = []
    for index, saved in enumerate(_validate(list[_SavedEntry], timeline, where)):
        if not (entries[-1].t if entries else 0) <= saved.t <= LONGEST_RUN:
            raise _BadFile((*where, index, "t"), f"{saved.t:g} is out of order or out of range")
        fields = saved.data | saved.model_dump(exclude={"data"})
        entries.append(_validate(class_of(saved.kind), fields, (*where, index, "data")))
    return entries


def _validate(model: type[T], value: Any, where: KeyPath) -> T:
    try:
        return TypeAdapter(model).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "is missing" if first["type"] == "missing" else first["msg"]
        raise _BadFile((*where, *first["loc"]), problem.replace("Input should", "must")) from None
