"""Runs many experiments on one cluster, and lists the verdicts that the presets should get."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from midplan.base.errors import UsageError, choose
from midplan.chaos.faults import CHOICES, NoFault
from midplan.testbed.experiment.run import Experiment
from midplan.testbed.experiment.target import Target
from midplan.testbed.stage import Stage, together
from midplan.testbed.verdict.entries import Entry
from midplan.testbed.verdict.judge import as_baseline
from midplan.testbed.verdict.outcome import GOOD, Outcome, Verdict
from midplan.testbed.verdict.timeline import Unharmed

_CLOSES_SOCKETS = ("kill", "vanish", "delete", "force-delete", "evict")
_SILENT = ("node-loss", "freeze", "partition")
_WEDGES = {
    "incident": (*_CLOSES_SOCKETS, *_SILENT, "hang"),
    "fail-fast": (*_SILENT, "hang"),
    "keepalive": ("hang",),
    "hardened": (),
}


def cells(
    targets: Sequence[Target],
    faults: Sequence[str],
    points: Sequence[str],
    seed: int = 0,
    notice_budget: float | None = None,
) -> list[Experiment]:
    """Returns an experiment for each combination of target, fault and point that applies.

    Each expects the verdict that the docs promise. A wrong name raises UsageError.
    """
    names = [target.policy for target in targets]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two rows are named {twice}. Give each file a name of its own")
    faults = list(dict.fromkeys(choose("fault", fault, CHOICES) for fault in faults))
    known = {point.name: point for target in targets for point in target.points}
    points = list(dict.fromkeys(choose("point", point, known) for point in points))
    pairs = [(fault, at) for at in points for fault in faults]
    # If no fault applies, all are kept, so that creating the first experiment raises the reason.
    pairs = [(fault, at) for fault, at in pairs if CHOICES[fault].applies_at(at)] or pairs
    found = [
        Experiment(one, fault, at, seed, notice_budget)
        for fault, at in pairs
        for one in targets
        if known[at] in one.points
    ]
    for experiment in found:
        experiment.expected = documented(experiment) or experiment.expected
    return found


def documented(experiment: Experiment) -> tuple[Verdict, ...]:
    """Returns the verdicts that the docs promise of a preset, or none for another operator."""
    if not experiment.target.preset:
        return ()
    wedges = experiment.fault.name in _WEDGES[experiment.target.policy]
    if experiment.point.name != "plan":
        return (*GOOD, "wedged") if wedges else GOOD
    if experiment.fault.harmless:
        return ("survived",)
    return ("wedged",) if wedges else ("recovered",)


async def run_all(
    stage: Stage,
    experiments: Sequence[Experiment],
    jobs: int,
    on_entry: Callable[[Experiment, Entry], None] = lambda experiment, entry: None,
    on_outcome: Callable[[Experiment, Outcome], None] = lambda experiment, outcome: None,
) -> list[Outcome]:
    """Runs at most `jobs` experiments at once, and returns their outcomes in the order given.

    An operator with several cells first runs once with no fault. If that run fails, its cells are
    not run.
    """
    outcomes: dict[Experiment, Outcome] = {}
    baselines: dict[tuple[Target, str], Unharmed] = {}

    def baseline_of(one: Experiment) -> tuple[Target, str]:
        return one.target, one.target.unharmed_point(one.point)

    async def run_cell(one: Experiment) -> Outcome:
        unharmed = baselines.get(baseline_of(one))
        outcomes[one] = await one.run(stage, partial(on_entry, one), unharmed)
        on_outcome(one, outcomes[one])
        return outcomes[one]

    async def run_unharmed(one: Experiment) -> None:
        outcome = await (run_cell(one) if one in experiments else one.run(stage))
        baselines[baseline_of(one)] = as_baseline(outcome)

    sizes = Counter(map(baseline_of, experiments))
    unharmed = {baseline_of(one): one.unharmed() for one in experiments}
    unharmed |= {baseline_of(e): e for e in reversed(experiments) if isinstance(e.fault, NoFault)}
    await _run_in_parallel(
        stage, run_unharmed, [unharmed[key] for key in sizes if sizes[key] > 1], jobs
    )
    # The slowest are sorted to the end of the list, so they start first and the matrix does not
    # finish with one of them running alone.
    waiting = [experiment for experiment in experiments if experiment not in outcomes]
    waiting.sort(key=lambda e: (e.fault.needs_node, e.fault.name == "hang", e.fault.silent))
    await _run_in_parallel(stage, run_cell, waiting, jobs)
    return [outcomes[experiment] for experiment in experiments]


async def _run_in_parallel(
    stage: Stage,
    run: Callable[[Experiment], Awaitable[object]],
    waiting: list[Experiment],
    jobs: int,
) -> None:
    """Runs the experiments in `waiting` from the last to the first, `jobs` at a time.

    It passes over any that would only block on its operator or on a spare node. Its own waits need
    no deadline, because they last only while an experiment runs, and that has deadlines.
    """
    in_progress: list[Experiment] = []
    changed = asyncio.Condition()

    def can_start(one: Experiment) -> bool:
        if one.target.one_at_a_time and any(each.target is one.target for each in in_progress):
            return False
        nodes_in_use = sum(each.fault.needs_node for each in in_progress)
        return not (
            one.fault.needs_node and nodes_in_use and nodes_in_use >= stage.cluster.spare_nodes
        )

    async def work() -> None:
        while True:
            async with changed:
                await changed.wait_for(lambda: not waiting or any(map(can_start, waiting)))
                if not (one := next(filter(can_start, reversed(waiting)), None)):
                    return
                waiting.remove(one)
                in_progress.append(one)
            await run(one)
            async with changed:
                in_progress.remove(one)
                changed.notify_all()

    await together(*(work() for _ in range(jobs)))
