"""How long a trial waits for the operator, and what it tries before it gives up."""

import asyncio

from midplan.chaos.faults import Harm
from midplan.testbed.check.reactions import reactions
from midplan.testbed.check.wedge import answered_nudge, longest_reconcile, signs_of_a_wedge
from midplan.testbed.history import StepSeen
from midplan.testbed.history.entries import ApiCalled, select
from midplan.testbed.history.steps import split_into_steps
from midplan.testbed.trial.actions import Actions
from midplan.testbed.trial.operator import Trial


class Waits:
    def __init__(self, trial: Trial, actions: Actions) -> None:
        self._trial, self._timeline, self._timers = trial, trial.timeline, trial.timers
        self.actions = actions

    @property
    def step(self) -> StepSeen:
        """The step that is under way, as far as it has come."""
        return split_into_steps(self._timeline.entries)[-1]

    def has_reacted(self) -> bool:
        """A hang's patch stops each piece of work in turn, so there any second piece counts."""
        step = self.step
        moved_on = self._trial.fault.harm is Harm.HANG and step.first("edited") and step.busy[1:]
        return bool(step.done or moved_on or reactions(step, self._trial.unharmed))

    async def for_the_end(self) -> None:
        """Waits until the step is done, or the operator has given up and tries nothing more."""
        timeline, began = self._timeline, self._timeline.now()

        def time_left() -> float:
            """The time runs from the last failure that the fault caused."""
            hits = (call.t for call in select(timeline.entries, ApiCalled) if call.injected)
            return max([began, *hits]) + self._timers.recovery - timeline.now()

        while time_left() > 0:
            over = await timeline.until(
                lambda: self.step.done or self._has_given_up(), within=time_left()
            )
            if not over:
                continue
            # After a failed write, an operator may report the failure and then back off.
            grace = time_left() if self._trial.point.write else self._timers.nudge / 2
            if not await timeline.until(lambda: not self._has_given_up(), within=grace):
                return
            if self.step.done:
                return
        if not (self.step.gave_up or self.step.first("overdue")):
            await self.probe()

    async def probe(self) -> bool:
        """Nudges an operator that is overdue, and returns whether it is wedged.

        A reconcile may be in a call that ends within the bound. So a nudge counts as absorbed only
        after that long, unless the operator's own gauge settles the matter.
        """
        trial, timeline = self._trial, self._timeline
        timeline.note("fault", "overdue", "the bound has passed")
        if not trial.blank.harmed:
            return False
        bound, known = trial.blank.bound, len(reactions(self.step, trial.unharmed))

        def went_on() -> bool:
            return bool(self.step.done) or len(reactions(self.step, trial.unharmed)) > known

        def answered() -> bool:
            return went_on() or bool(answered_nudge(self.step.entries))

        def wedged() -> bool:
            return not went_on() and bool(signs_of_a_wedge(self.step, trial.unharmed, bound))

        await self.actions.nudge()
        await timeline.until(answered, within=self._timers.nudge)
        await timeline.until(
            lambda: not wedged() or longest_reconcile(self.step) > bound,
            within=(self._timers.bound if trial.point.write else bound) - self._timers.nudge,
        )
        return wedged()

    async def for_quiet(self, seconds: float) -> bool:
        """Waits until the operator has not written for this long. It may never stop."""
        timeline = self._timeline
        for _ in range(4):
            last = timeline.last("wrote")
            await asyncio.sleep(seconds)
            if timeline.last("wrote") is last:
                return True
        return False

    async def for_the_last_write(self) -> None:
        """Waits briefly until the operator has changed nothing for a moment. It may never stop."""
        timeline = self._timeline
        for _ in range(4):
            writes = (call for call in select(timeline.entries, ApiCalled) if call.changed)
            quiet_at = max((call.t + self._timers.stay_ready for call in writes), default=0)
            await asyncio.sleep(max(quiet_at - timeline.now(), 0))

    def _has_given_up(self) -> bool:
        """A `failed` sign may go on holding through a retry, so later work outweighs it."""
        step = self.step
        if not step.gave_up:
            return False
        return all(each.t < step.gave_up.t for each in [*step.busy, *step.started_by_operator])
