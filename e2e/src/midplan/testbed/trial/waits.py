"""How long a trial waits for the operator, and what it tries before it gives up."""

import asyncio
from collections.abc import Callable

from midplan.chaos.faults import Harm
from midplan.testbed.check.reactions import reactions
from midplan.testbed.check.wedge import answered_nudge, longest_reconcile, signs_of_a_wedge
from midplan.testbed.history import StepSeen, usual_steps
from midplan.testbed.history.entries import ApiCalled, of_kind, select
from midplan.testbed.history.steps import split_into_steps
from midplan.testbed.trial.actions import Actions
from midplan.testbed.trial.logs import Logs
from midplan.testbed.trial.operator import Trial

_MOST_SETBACKS = 20
"""Setbacks stretch a wait to at most this many times its length."""


class Waits:
    def __init__(self, trial: Trial, actions: Actions, logs: Logs) -> None:
        self._trial, self._timeline, self._timers = trial, trial.timeline, trial.timers
        self.actions, self._logs = actions, logs

    @property
    def step(self) -> StepSeen:
        """The step that is under way, as far as it has come."""
        return split_into_steps(self._timeline.entries)[-1]

    @property
    def usual_time(self) -> float:
        """The longest that the step takes unharmed."""
        usual = usual_steps(self.step.name, self._trial.unharmed)
        return max((each.done.t - each.began.t for each in usual if each.done), default=0)

    @property
    def ample_time(self) -> float:
        """The time in which the step is done if nothing is in its way, on a busy cluster too."""
        return 2 * self.usual_time + self._timers.bound

    def has_reacted(self) -> bool:
        """A hang's patch stops each piece of work in turn, so there any second piece counts."""
        step = self.step
        moved_on = self._trial.fault.harm is Harm.HANG and step.first("edited") and step.busy[1:]
        return bool(step.done or moved_on or reactions(step, self._trial.unharmed))

    def time_left(self, began: float, seconds: float) -> float:
        """Returns what is left of a wait.

        It runs anew from each setback that midplan causes: a call that it fails, or another trial's
        restart of the operator.
        """
        entries = self._timeline.entries
        failures = (call for call in select(entries, ApiCalled) if call.injected)
        setbacks = (each.t for each in [*failures, *of_kind(entries, "replaced")])
        start = min(max([began, *setbacks]), began + _MOST_SETBACKS * seconds)
        return start + seconds - self._timeline.now()

    async def patiently(self, holds: Callable[[], object], seconds: float) -> bool:
        """Waits until `holds`, and returns False if no time is left."""
        began = self._timeline.now()
        while (within := self.time_left(began, seconds)) > 0:
            if await self._timeline.until(holds, within=within):
                return True
        return False

    async def for_the_end(self) -> None:
        """Waits until the step is done, or the operator has given up and tries nothing more."""
        if self._trial.point.write:
            # An operator may report a failed write, and then back off for all the time that it has.
            seconds = (
                self._trial.blank.bound if self.step.first("landed") else self._timers.recovery
            )
            await self.patiently(lambda: self.step.done, seconds)
        else:
            await self._until_done_or_given_up()
        if self.step.done or self.step.gave_up or self.step.first("overdue"):
            return
        await self.probe()
        await self.for_the_last_write()
        if self._has_made_a_new_write():  # The nudge has set it going, so it may only be late.
            await self._timeline.until(lambda: self.step.done, within=self.ample_time)

    async def probe(self) -> bool:
        """Nudges an operator that is overdue, and returns whether it is wedged.

        A reconcile may be in a call that ends within the bound. So a nudge counts as absorbed only
        after that long, unless the operator's own gauge settles the matter.
        """
        trial, timeline = self._trial, self._timeline
        await self._logs.note_error()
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

    async def _until_done_or_given_up(self) -> None:
        timeline, deadline = self._timeline, self._timeline.now() + self._timers.recovery
        while await timeline.until(
            lambda: self.step.done or self._has_given_up(), within=deadline - timeline.now()
        ):
            grace = self._timers.nudge / 2
            tries_again = await timeline.until(lambda: not self._has_given_up(), within=grace)
            if self.step.done or not tries_again:
                return

    def _has_made_a_new_write(self) -> bool:
        step = self.step
        writes = [call for call in select(step.entries, ApiCalled) if call.changed]
        before = {call.text for call in writes if not step.follows(call, "nudged")}
        return any(call.text not in before for call in writes)

    def _has_given_up(self) -> bool:
        """A `failed` sign may go on holding through a retry, so later work outweighs it."""
        step = self.step
        if not step.gave_up:
            return False
        return all(each.t < step.gave_up.t for each in [*step.busy, *step.started_by_operator])
