"""Measures how a matrix and its report grow with the number of cells."""

import io
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

from figure import Figure
from rich.console import Console
from usage import Cost, cost_of, cpu_by_part

from midplan.testbed import report
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import run_all
from midplan.testbed.reference import Reference
from midplan.testbed.stage import Stage
from midplan.testbed.verdict.outcome import Outcome

USUAL, JOBS = 52, 8


async def growth(stage: Stage, rounds: int) -> list[Figure]:
    """The large matrix has one sample, since it takes over twenty minutes."""
    seconds = Figure("a matrix of 520 cells", "52 cells", "s", 11)
    memory = Figure("a matrix of 520 cells: the testbed's peak RSS", "52 cells", "MiB", 10)
    with cpu_by_part() as small_parts:
        small, _ = await _matrix(stage, USUAL)
    with cpu_by_part() as large_parts:
        large, outcomes = await _matrix(stage, 10 * USUAL)
    seconds.add_parts("cell", {USUAL: small_parts, 10 * USUAL: large_parts})
    seconds.add(large.time, small.time)
    memory.add(large.memory, small.memory)
    cpu = Figure("a report of 520 cells: CPU", "52 cells", "s", 11)
    heap = Figure("a report of 520 cells: peak heap", "52 cells", "MiB", 11)
    for _ in range(rounds):
        cpu.add(_report_seconds(outcomes), _report_seconds(outcomes[:USUAL]))
    heap.add(_report_heap(outcomes), _report_heap(outcomes[:USUAL]))
    return [seconds, memory, cpu, heap]


async def _matrix(stage: Stage, size: int) -> tuple[Cost, list[Outcome]]:
    """Every cell kills a runner under `hardened`."""
    target = Reference("hardened")
    experiments = [Experiment(target, "kill", "plan", seed) for seed in range(size)]
    began = time.monotonic()
    outcomes = await run_all(stage, experiments, JOBS)
    cost = cost_of(os.getpid(), time.monotonic() - began)
    assert not [str(outcome) for outcome in outcomes if not outcome.passed]
    return cost, outcomes


def _report_seconds(outcomes: list[Outcome]) -> float:
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "saved.json").write_text(report.to_json(outcomes))
        loaded = report.load(Path(folder, "saved.json"))
    report.to_html(loaded)
    report.to_junit(loaded)
    Console(file=io.StringIO()).print(report.overview(loaded))
    return time.process_time() - began


def _report_heap(outcomes: list[Outcome]) -> float:
    tracemalloc.start()
    try:
        _report_seconds(outcomes)
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()
