"""Many experiments on one cluster, and the outcomes that the presets are documented to have."""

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
    """Every combination that applies, each expecting what the docs promise. Raises UsageError."""
    names = [target.policy for target in targets]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two rows are named {twice}. Give each file a name of its own")
    faults = list(dict.fromkeys(choose("fault", fault, CHOICES) for fault in faults))
    known = {point.name: point for target in targets for point in target.points}
    points = list(dict.fromkeys(choose("point", point, known) for point in points))
    aims = [(fault, at) for at in points for fault in faults]
    # If none applies, making the first one says why.
    aims = [(fault, at) for fault, at in aims if CHOICES[fault].applies_at(at)] or aims
    found = [
        Experiment(one, fault, at, seed, notice_budget)
        for fault, at in aims
        for one in targets
        if known[at] in one.points
    ]
    for experiment in found:
        experiment.expected = documented(experiment) or experiment.expected
    return found


def documented(experiment: Experiment) -> tuple[Verdict, ...]:
    """The verdicts that the docs promise of a preset. Empty for any other operator."""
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
    """The outcomes, in the order given. At most `jobs` experiments run at once.

    An operator with several cells first runs once unharmed. If it cannot, its cells are not run.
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
    await _share_out(stage, run_unharmed, [unharmed[key] for key in sizes if sizes[key] > 1], jobs)
    # The slowest go first, so that the run does not end with one of them on its own.
    waiting = [experiment for experiment in experiments if experiment not in outcomes]
    waiting.sort(key=lambda e: (e.fault.needs_node, e.fault.name == "hang", e.fault.silent))
    await _share_out(stage, run_cell, waiting, jobs)
    return [outcomes[experiment] for experiment in experiments]


async def _share_out(
    stage: Stage,
    run: Callable[[Experiment], Awaitable[object]],
    waiting: list[Experiment],
    jobs: int,
) -> None:
    """Empties `waiting` from its end, `jobs` at a time, passing over any that would have to queue.

    Each wait ends because an experiment is running, and that has deadlines of its own.
    """
    under_way: list[Experiment] = []
    changed = asyncio.Condition()

    def can_start(one: Experiment) -> bool:
        if one.target.one_at_a_time and any(each.target is one.target for each in under_way):
            return False
        lent = sum(each.fault.needs_node for each in under_way)
        return not (one.fault.needs_node and lent and lent >= stage.cluster.spare_nodes)

    async def work() -> None:
        while True:
            async with changed:
                await changed.wait_for(lambda: not waiting or any(map(can_start, waiting)))
                if not (one := next(filter(can_start, reversed(waiting)), None)):
                    return
                waiting.remove(one)
                under_way.append(one)
            await run(one)
            async with changed:
                under_way.remove(one)
                changed.notify_all()

    await together(*(work() for _ in range(jobs)))
