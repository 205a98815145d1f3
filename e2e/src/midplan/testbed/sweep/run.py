"""Runs a sweep's cells, and replays each failure before it counts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from midplan.chaos.faults import WRITE_FAULTS, Harm
from midplan.testbed.check.wedge import is_stuck_whole
from midplan.testbed.experiment import Experiment
from midplan.testbed.history import History
from midplan.testbed.history.entries import of_kind
from midplan.testbed.stage import Stage, together
from midplan.testbed.sweep.turns import Turn, Turns
from midplan.testbed.verdict.outcome import Outcome

_FELT_BY_ALL = [name for name, fault in WRITE_FAULTS.items() if fault.felt_by_all]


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
        self._unharmed, self._usual = unharmed, usual_seconds(unharmed)
        self._turns = Turns(self._jobs, self._usual, self._target.timers.bound * stage.scale)
        # With the restarts first, their waits pass while the other cells run.
        self._waves = ["", *_FELT_BY_ALL] if hurried else [*_FELT_BY_ALL, ""]
        self._outcomes: dict[Experiment, Outcome] = {}
        self._not_replayed: dict[Experiment, str] = {}

    @property
    def likely_seconds(self) -> float:
        """Estimates the time if every cell passes. Restarts and back-offs about double a trial."""
        return 2 * self._usual * (len(self._cells) / self._jobs + 1)

    @property
    def replays_due(self) -> int:
        """No estimate covers these, since one may pass at once or wait out its whole bound."""
        return len(self._not_replayed.keys() - self._outcomes.keys())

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
        stage, shared = self._stage, self._target.shares_operator
        if reason := cell.why_unavailable(stage):
            return cell.skipped(stage, reason)
        in_a_wave = shared and cell.fault.felt_by_all
        wave = self._waves.index(cell.fault.name if in_a_wave else "")
        restarts = shared and cell.fault.harm is Harm.RESTART
        first = await self._trial(cell, Turn(wave, order, restarts))
        # Another cell's fault may also have made the operator crash, or stop altogether.
        stopped = is_stuck_whole(first.timeline, self._unharmed)
        if in_a_wave or (shared and (stopped or of_kind(first.timeline, "exited"))):
            last = Turn(len(self._waves) + wave, order, restarts, alone=True, ages=not stopped)
            return await self._confirm_alone(cell, first, last)
        return await self._confirm(cell, first, Turn(wave, -1))

    async def _confirm(self, cell: Experiment, first: History, turn: Turn) -> Outcome:
        """A trial whose fault missed is tried once more, and a failure is replayed."""
        stage = self._stage
        if cell.judge(stage, first).verdict == "inconclusive":
            first = await self._trial(cell, turn)
        if not cell.must_be_replayed(stage, first):
            return cell.judge(stage, first)
        self._not_replayed[cell] = cell.judge(stage, first).verdict
        return cell.judge(stage, first, await self._trial(cell, turn))

    async def _confirm_alone(self, cell: Experiment, crowded: History, turn: Turn) -> Outcome:
        """Other cells' faults had a part in the first trial, so its failure may be theirs."""
        stage = self._stage
        if not cell.must_be_replayed(stage, crowded):
            return await self._confirm(cell, crowded, turn)
        self._not_replayed[cell] = cell.judge(stage, crowded).verdict
        alone = await self._trial(cell, turn)
        # The next replay's restart may have cured this one, which must then be left in peace.
        disturbed = len(of_kind(alone.timeline, "replaced")) > int(turn.restarts)
        if disturbed and cell.judge(stage, alone).passed:
            alone = await self._trial(cell, replace(turn, ages=False))
        return cell.judge(stage, alone, crowded if cell.must_be_replayed(stage, alone) else None)

    async def _trial(self, cell: Experiment, turn: Turn) -> History:
        async with self._turns.take(turn) as on_entry:
            return await cell.trial(self._stage, on_entry)


def usual_seconds(unharmed: Sequence[History]) -> float:
    """Returns how long the steps take until they are done, with a moment for each to settle."""
    return min(
        sum(step.done.t - step.began.t + 3 for step in run.steps if step.done) for run in unharmed
    )
