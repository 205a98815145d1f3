"""Runs many experiments on one cluster, and lists the verdicts that the presets should get."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from midplan.base.errors import UsageError, choose
from midplan.chaos.faults import CHOICES, NO_FAULT, Harm
from midplan.testbed.check.finding import GOOD, Verdict
from midplan.testbed.experiment.run import Experiment
from midplan.testbed.experiment.target import Target
from midplan.testbed.history.entries import Entry
from midplan.testbed.stage import Stage, together
from midplan.testbed.verdict.outcome import Outcome

_WEDGED_BY = {
    "incident": (Harm.DEATH, Harm.SHUTDOWN, Harm.SILENCE, Harm.HANG),
    "fail-fast": (Harm.SILENCE, Harm.HANG),
    "keepalive": (Harm.HANG,),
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
    names = [target.label for target in targets]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two rows are named {twice}. Give each file a name of its own")
    faults = list(dict.fromkeys(choose("fault", fault, CHOICES) for fault in faults))
    known = {point.name: point for target in targets for point in target.points}
    points = list(dict.fromkeys(choose("point", point, known) for point in points))
    pairs = [(fault, at) for at in points for fault in faults]
    # If no fault applies, all are kept, so that creating the first experiment raises the reason.
    pairs = [(fault, at) for fault, at in pairs if CHOICES[fault].applies_at(known[at])] or pairs
    found = [
        Experiment(one, fault, at, seed, notice_budget)
        for fault, at in pairs
        for one in targets
        if any(point.name == at for point in one.points)
    ]
    for experiment in found:
        experiment.expected = documented(experiment) or experiment.expected
    return found


def documented(experiment: Experiment) -> tuple[Verdict, ...]:
    """Returns the verdicts that the docs promise of a preset, or none for another operator."""
    if not experiment.target.preset:
        return ()
    wedges = experiment.fault.harm in _WEDGED_BY[experiment.target.label]
    if experiment.point.name != "plan":
        return (*GOOD, "wedged") if wedges else GOOD
    if experiment.fault.harm is Harm.NONE:
        return ("survived",)
    return ("wedged",) if wedges else ("recovered",)


async def run_unharmed(
    stage: Stage,
    experiments: Sequence[Experiment],
    jobs: int,
    on_entry: Callable[[Experiment, Entry], None] = lambda experiment, entry: None,
) -> None:
    """Gives each experiment that can run here the unharmed runs of its workload."""
    groups: dict[object, list[Experiment]] = {}
    for one in experiments:
        if not one.unharmed and not one.why_unavailable(stage):
            groups.setdefault(one.target.workload_key(one.point), []).append(one)

    async def run(first: Experiment) -> None:
        histories = await first.run_unharmed(stage, partial(on_entry, first), overlap=jobs > 1)
        for one in groups[first.target.workload_key(first.point)]:
            one.unharmed = histories

    needed = [row[0] for row in groups.values() if any(one.fault is not NO_FAULT for one in row)]
    await _run_in_parallel(stage, run, needed, max(jobs // 2, 1))


def worth_running(experiments: Sequence[Experiment]) -> list[Experiment]:
    """Keeps each target's default point, and any other at which there is something to hit."""
    hit = {(one.target, one.point) for one in experiments if one.unharmed and one.has_a_victim()}
    return [
        one
        for one in experiments
        if one.point.name == one.target.default_point
        or (one.fault is not NO_FAULT and (one.target, one.point) in hit)
    ]


async def run_all(
    stage: Stage,
    experiments: Sequence[Experiment],
    jobs: int,
    on_entry: Callable[[Experiment, Entry], None] = lambda experiment, entry: None,
    on_outcome: Callable[[Experiment, Outcome], None] = lambda experiment, outcome: None,
) -> list[Outcome]:
    """Runs at most `jobs` experiments at once, and returns their outcomes in the order given."""
    outcomes: dict[Experiment, Outcome] = {}

    async def run_cell(one: Experiment) -> None:
        outcomes[one] = await one.run(stage, partial(on_entry, one))
        on_outcome(one, outcomes[one])

    await run_unharmed(stage, experiments, jobs, on_entry)
    # The slowest are sorted to the end of the list, so they start first and the matrix does not
    # finish with one of them running alone.
    waiting = sorted(
        experiments, key=lambda e: (_needs_node(e), e.fault.harm is Harm.HANG, e.fault.harm.silent)
    )
    await _run_in_parallel(stage, run_cell, waiting, jobs)
    return [outcomes[experiment] for experiment in experiments]


def _needs_node(experiment: Experiment) -> bool:
    return "node" in experiment.fault.needs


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
        nodes_in_use = sum(map(_needs_node, in_progress))
        return not (_needs_node(one) and nodes_in_use and nodes_in_use >= stage.cluster.spare_nodes)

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
