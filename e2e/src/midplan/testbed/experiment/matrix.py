"""Runs many experiments on one cluster, and lists the verdicts that the presets should get."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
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

OnEntry = Callable[[Experiment, Entry], None]


def _ignore(experiment: Experiment, news: object) -> None:
    pass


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
    stage: Stage, experiments: Sequence[Experiment], jobs: int, on_entry: OnEntry = _ignore
) -> None:
    """Makes the unharmed runs of each workload in which a fault can be injected here."""
    harmed = (one for one in experiments if one.fault is not NO_FAULT)
    workloads = {one.workload_key: one for one in harmed if not one.why_unavailable(stage)}
    slots = asyncio.Semaphore(max(jobs // 2, 1))

    async def run(one: Experiment) -> None:
        async with slots:
            await one.run_unharmed(stage, partial(on_entry, one), overlap=jobs > 1)

    await together(*map(run, workloads.values()))


def worth_running(stage: Stage, experiments: Sequence[Experiment]) -> list[Experiment]:
    """Keeps each target's default point, and any other at which there is something to hit."""
    return [
        one
        for one in experiments
        if one.point.name == one.target.default_point
        or (one.fault is not NO_FAULT and one.has_a_victim(stage))
    ]


async def run_all(
    stage: Stage,
    experiments: Sequence[Experiment],
    jobs: int,
    on_entry: OnEntry = _ignore,
    on_outcome: Callable[[Experiment, Outcome], None] = _ignore,
) -> list[Outcome]:
    """Runs at most `jobs` experiments at once, and returns their outcomes in the order given.

    A cell takes its place only once its operator and a spare node are free. These waits need no
    deadline, because they last only while another experiment runs, and that has deadlines.
    """
    outcomes: dict[Experiment, Outcome] = {}
    slots, nodes = asyncio.Semaphore(jobs), asyncio.Semaphore(max(stage.cluster.spare_nodes, 1))
    turns = {one.target: asyncio.Lock() for one in experiments if one.target.one_at_a_time}

    async def run(one: Experiment) -> None:
        node = nodes if "node" in one.fault.needs else nullcontext()
        async with turns.get(one.target) or nullcontext(), node, slots:
            outcomes[one] = await one.run(stage, partial(on_entry, one))
        on_outcome(one, outcomes[one])

    await run_unharmed(stage, experiments, jobs, on_entry)
    # The slowest start first, so that the matrix does not finish with one of them running alone.
    await together(*map(run, sorted(experiments, key=_slowness)[::-1]))
    return [outcomes[experiment] for experiment in experiments]


def _slowness(one: Experiment) -> tuple[bool, ...]:
    return "node" in one.fault.needs, one.fault.harm is Harm.HANG, one.fault.harm.silent
