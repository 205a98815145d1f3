"""Many experiments on one cluster, and the outcomes that the presets are documented to have."""

from collections.abc import Callable, Sequence
from functools import partial

from midplan.base.errors import UsageError, choose
from midplan.chaos.faults import FAULTS
from midplan.testbed.experiment import Experiment
from midplan.testbed.stage import Stage, together
from midplan.testbed.target import Target
from midplan.testbed.timeline import Entry
from midplan.testbed.verdict import Outcome, Verdict

_CLOSES_SOCKETS = ("kill", "delete", "force-delete", "evict")
_SILENT = ("node-loss", "freeze", "partition")
_WEDGES = {
    "incident": (*_CLOSES_SOCKETS, *_SILENT, "hang"),
    "fail-fast": (*_SILENT, "hang"),
    "keepalive": ("hang",),
    "hardened": (),
}


def cells(
    targets: Sequence[Target], faults: Sequence[str], points: Sequence[str], seed: int = 0
) -> list[Experiment]:
    """Every combination that applies. Raises UsageError."""
    names = [target.policy for target in targets]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two rows are named {twice}. Give each file a name of its own")
    faults = list(dict.fromkeys(choose("fault", fault, FAULTS) for fault in faults))
    points = list(dict.fromkeys(targets[0].point(point).name for point in points))
    aims = [(fault, at) for at in points for fault in faults]
    # If none applies, making the first one says why.
    aims = [(fault, at) for fault, at in aims if FAULTS[fault].applies_at(at)] or aims
    return [Experiment(target, fault, at, seed) for fault, at in aims for target in targets]


def documented(experiment: Experiment) -> tuple[Verdict, ...]:
    """The verdicts that the docs promise. Empty where they promise nothing."""
    policy, fault = experiment.target.policy, experiment.fault
    if not experiment.target.preset:
        return ()
    if experiment.point.name != "plan":
        return ("recovered", "survived") if policy == "hardened" else ()
    if fault.harmless:
        return ("survived",)
    return ("wedged",) if fault.name in _WEDGES[policy] else ("recovered",)


def as_documented(experiment: Experiment, outcome: Outcome) -> bool:
    """With nothing promised, any judged outcome will do."""
    promised = documented(experiment)
    return (
        outcome.verdict in promised
        if promised
        else outcome.verdict not in ("inconclusive", "skipped")
    )


async def run_all(
    stage: Stage,
    experiments: Sequence[Experiment],
    jobs: int,
    on_entry: Callable[[Experiment, Entry], None] = lambda experiment, entry: None,
    on_outcome: Callable[[Experiment, Outcome], None] = lambda experiment, outcome: None,
) -> list[Outcome]:
    """The outcomes, in the order given. At most `jobs` experiments run at once."""
    outcomes: dict[Experiment, Outcome] = {}
    # The slowest go first, so that the run does not end with one of them on its own.
    waiting = sorted(experiments, key=lambda e: (e.fault.name == "hang", e.fault.silent))

    async def work() -> None:
        while waiting:
            one = waiting.pop()
            outcomes[one] = await one.run(stage, partial(on_entry, one))
            on_outcome(one, outcomes[one])

    await together(*(work() for _ in range(jobs)))
    return [outcomes[experiment] for experiment in experiments]
