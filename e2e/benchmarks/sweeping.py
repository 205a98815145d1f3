"""Measures what the proxy adds to an unharmed run, and how a sweep grows with its cells."""

import os
import sys
import tempfile
import time
from pathlib import Path

from figure import Figure
from usage import Cost, cost_of

from midplan.chaos.faults import NO_FAULT
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.reference import Reference
from midplan.testbed.stage import Stage
from midplan.testbed.stage.routing import routed
from midplan.testbed.sweep.plan import plan_of
from midplan.testbed.sweep.run import Sweep

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from sweeps import sweep_file

USUAL, JOBS = 14, 8


async def overhead(stage: Stage, rounds: int) -> list[Figure]:
    whole = Figure("an unharmed run behind the proxy", "no proxy", "s", 1.1)
    work = Figure("behind the proxy, a new object to Ready", "no proxy", "s", None)
    for _ in range(3 * rounds):
        direct = await _unharmed(stage)
        async with routed(stage) as with_proxy:
            proxied = await _unharmed(with_proxy)
        for figure, ours, baseline in zip((whole, work), proxied, direct, strict=True):
            figure.add(ours, baseline)
    return [whole, work]


async def _unharmed(stage: Stage) -> tuple[float, float]:
    """Returns the seconds of all the reference's steps until they had settled, and of its work."""
    history = await Experiment(Reference("hardened"), NO_FAULT).trial(stage)
    first, *_, last = history.steps
    assert first.done
    assert last.settled
    assert any(entry.kind == "api" for entry in history.timeline) == bool(stage.proxy)
    return last.settled.t - first.began.t, first.done.t - first.began.t


async def growth(stage: Stage, rounds: int) -> list[Figure]:
    seconds = Figure(f"a sweep of {10 * USUAL} cells", f"{USUAL} cells", "s", 11)
    memory = Figure(f"{seconds.name}: the testbed's peak RSS", f"{USUAL} cells", "MiB", 11)
    async with routed(stage) as with_proxy:
        small, large = await _sweep(with_proxy, 1), await _sweep(with_proxy, 10)
    seconds.add(large.time, small.time)
    memory.add(large.memory, small.memory)
    return [seconds, memory]


async def _sweep(stage: Stage, repeats: int) -> Cost:
    """Tries two faults at each of the seven writes of the zoo's correct operator."""
    with tempfile.TemporaryDirectory() as folder:
        target = load_target(sweep_file(Path(folder), "correct"))
        unharmed = await Experiment(target, NO_FAULT).run_unharmed(stage)
        chosen = plan_of(unharmed).cells(["api-error", "api-lost-reply"])
        assert len(chosen) == USUAL
        cells = [Experiment(target, fault, point.name) for fault, point in chosen * repeats]
        sweep, began = Sweep(stage, cells, unharmed, JOBS), time.monotonic()
        await sweep.run(lambda cell, outcome: None)
        assert not [str(outcome) for outcome in sweep.outcomes() if not outcome.passed]
        return cost_of(os.getpid(), time.monotonic() - began)
