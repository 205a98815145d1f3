"""Runs a sweep's cells, and replays each failure before it counts."""

from collections.abc import Callable, Sequence
from functools import partial

from midplan.chaos.faults import Harm
from midplan.testbed.experiment import Experiment
from midplan.testbed.history import History
from midplan.testbed.history.entries import first_of
from midplan.testbed.stage import Stage, together
from midplan.testbed.sweep.turns import Turn, Turns
from midplan.testbed.verdict.outcome import Outcome

_FELT_BY_ALL = ("controller-kill", "watch-lag")


class Sweep:
    def __init__(
        self,
        stage: Stage,
        cells: Sequence[Experiment],
        unharmed: Sequence[History],
        jobs: int,
        *,
        hurried: bool = False,
    ) -> None:
        """If it is `hurried`, the most telling cells go first, although the whole takes longer."""
        self._stage, self._cells, self._target = stage, cells, cells[0].target
        self._jobs = 1 if self._target.one_at_a_time else jobs
        self._usual = usual_seconds(unharmed)
        self._turns = Turns(jobs, self._usual, overlap=not self._target.one_at_a_time)
        # With the restarts first, their waits pass while the other cells run.
        self._waves = ["", *_FELT_BY_ALL] if hurried else [*_FELT_BY_ALL, ""]
        self._outcomes: dict[Experiment, Outcome] = {}
        self._not_replayed: dict[Experiment, str] = {}

    @property
    def likely_seconds(self) -> float:
        """Estimates the time if every cell passes. Restarts and back-offs about double a trial."""
        return 2 * self._usual * (len(self._cells) / self._jobs + 1)

    @property
    def least_seconds(self) -> float:
        """The time that the replays which are already due will take."""
        due = (cell for cell in self._not_replayed if cell not in self._outcomes)
        return max((cell.bound(self._stage) for cell in due), default=0)

    async def run(self, on_outcome: Callable[[Experiment, Outcome], None]) -> None:
        async def run(order: int, cell: Experiment) -> None:
            self._outcomes[cell] = await self._run_cell(cell, order)
            on_outcome(cell, self._outcomes[cell])

        await together(*(run(*each) for each in enumerate(self._cells)))

    def outcomes(self, why_unfinished: str = "", *, on_purpose: bool = False) -> list[Outcome]:
        """A cell that was left out on purpose is skipped, unless it had failed once already."""

        def unfinished(cell: Experiment) -> Outcome:
            if verdict := self._not_replayed.get(cell):
                return cell.abandoned(self._stage, f"one trial was {verdict}, but {why_unfinished}")
            leave = cell.skipped if on_purpose else cell.abandoned
            return leave(self._stage, why_unfinished)

        return [self._outcomes.get(cell) or unfinished(cell) for cell in self._cells]

    async def _run_cell(self, cell: Experiment, order: int) -> Outcome:
        stage, name = self._stage, cell.fault.name
        if reason := cell.why_unavailable(stage):
            return cell.skipped(stage, reason)
        shared = self._target.shares_operator
        crowded = shared and name in _FELT_BY_ALL
        turn = partial(Turn, restarts=shared and cell.fault.harm is Harm.RESTART)
        wave = self._waves.index(name if crowded else "")
        first = await self._trial(cell, turn(wave, order))
        # Another cell may have made the operator crash.
        crowded = crowded or bool(shared and first_of(first.timeline, "exited"))
        replay = partial(turn, len(self._waves) + wave if crowded else wave, -1, alone=crowded)
        if cell.judge(stage, first).verdict == "inconclusive":
            first, crowded = await self._trial(cell, replay()), False
        if not cell.must_be_replayed(stage, first):
            return cell.judge(stage, first)
        self._not_replayed[cell] = cell.judge(stage, first).verdict
        second = await self._trial(cell, replay())
        if crowded and (alone := cell.judge(stage, second)).passed:
            return alone  # The first trial failed by another cell's fault.
        # The second trial tells the story, since no other fault has a part in it.
        return cell.judge(stage, *((second, first) if crowded else (first, second)))

    async def _trial(self, cell: Experiment, turn: Turn) -> History:
        async with self._turns.take(turn):
            return await cell.trial(self._stage, partial(self._turns.notice, turn))


def usual_seconds(unharmed: Sequence[History]) -> float:
    """Returns how long the steps take until they are done, with a moment for each to settle."""
    return min(
        sum(step.done.t - step.began.t + 3 for step in run.steps if step.done) for run in unharmed
    )
