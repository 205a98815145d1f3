"""Many experiments on one cluster, and the outcomes that the presets are documented to have."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from midplan.base.errors import UsageError, choose
from midplan.chaos.faults import CHOICES, NoFault
from midplan.testbed.experiment import Experiment
from midplan.testbed.stage import Stage, together
from midplan.testbed.target import Target
from midplan.testbed.timeline import Entry, Unharmed
from midplan.testbed.verdict import GOOD, Outcome, Verdict, as_baseline

T = TypeVar("T")

_CLOSES_SOCKETS = ("kill", "delete", "force-delete", "evict")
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
    points = list(dict.fromkeys(targets[0].point(point).name for point in points))
    aims = [(fault, at) for at in points for fault in faults]
    # If none applies, making the first one says why.
    aims = [(fault, at) for fault, at in aims if CHOICES[fault].applies_at(at)] or aims
    found = [
        Experiment(one, fault, at, seed, notice_budget) for fault, at in aims for one in targets
    ]
    for experiment in found:
        experiment.expected = documented(experiment)
    return found


def documented(experiment: Experiment) -> tuple[Verdict, ...]:
    """The verdicts that the docs promise of a preset. Empty for any other subject."""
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

    A subject with several cells first runs once unharmed. If it cannot, its cells are not run.
    """
    outcomes: dict[Experiment, Outcome] = {}
    baselines: dict[Target, Unharmed] = {}

    async def run_cell(one: Experiment) -> Outcome:
        outcomes[one] = await one.run(stage, partial(on_entry, one), baselines.get(one.target))
        on_outcome(one, outcomes[one])
        return outcomes[one]

    async def run_unharmed(target: Target) -> None:
        asked = [e for e in experiments if e.target is target and isinstance(e.fault, NoFault)]
        run = run_cell(asked[0]) if asked else Experiment(target, NoFault()).run(stage)
        baselines[target] = as_baseline(await run)

    sizes = Counter(experiment.target for experiment in experiments)
    await _share_out(run_unharmed, [target for target in sizes if sizes[target] > 1], jobs)
    # The slowest go first, so that the run does not end with one of them on its own.
    waiting = [experiment for experiment in experiments if experiment not in outcomes]
    waiting.sort(key=lambda e: (e.fault.name == "hang", e.fault.silent))
    await _share_out(run_cell, waiting, jobs)
    return [outcomes[experiment] for experiment in experiments]


async def _share_out(job: Callable[[T], Awaitable[object]], waiting: list[T], jobs: int) -> None:
    """Empties `waiting` from its end, `jobs` at a time."""

    async def work() -> None:
        while waiting:
            await job(waiting.pop())

    await together(*(work() for _ in range(jobs)))
