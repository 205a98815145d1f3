"""The order of a trial: take each step, wait for its end, let it settle, and take a last look."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing

from midplan.base.errors import MidplanError
from midplan.chaos.victim import Missed
from midplan.cluster.interface import SpareNode
from midplan.kube import Json
from midplan.testbed.check import findings
from midplan.testbed.check.finding import GOOD
from midplan.testbed.check.reactions import reactions
from midplan.testbed.check.wedge import answered_nudge
from midplan.testbed.history import History
from midplan.testbed.history.entries import Finished, SeenObject, Settled
from midplan.testbed.history.steps import KEEP_PODS_RUNNING
from midplan.testbed.stage import running
from midplan.testbed.trial.actions import Actions
from midplan.testbed.trial.ambush import Ambush
from midplan.testbed.trial.calls import Calls
from midplan.testbed.trial.logs import Logs
from midplan.testbed.trial.objects import EndStates
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.signs import Signs
from midplan.testbed.trial.strike import Strike
from midplan.testbed.trial.timers import Timers
from midplan.testbed.trial.waits import Waits
from midplan.testbed.trial.workers import Workers
from midplan.testbed.workload import Step

SAMPLE_PERIOD = 1.0


class TrialRun:
    def __init__(self, trial: Trial, operator: Operator) -> None:
        self._trial, self._timeline = trial, trial.timeline
        self._operator, self._sandbox = operator, operator.sandbox
        self._signs = Signs(operator, trial.timeline)
        self._workers = Workers(self._sandbox, trial.timeline, self._signs, operator.workload.busy)
        self._actions = Actions(trial, operator, self._signs)
        self._calls, self._reader = Calls(trial, operator), Logs(operator)
        self._waits = Waits(trial, self._actions, self._reader)
        self._strike = Strike(trial, operator, self._workers, self._waits, self._reader)
        self._ambush = Ambush(trial, operator, self._calls, self._waits, self._reader)
        self._resource: Json | None = None
        self._pods: tuple[Json, ...] = ()
        self._logs: dict[str, str] = {}
        self._description = ""

    async def run(self, node: SpareNode | None) -> History:
        """`node` is the one that the fault will take down, if it needs one."""
        async with (
            self._strike.prepared(node),
            aclosing(self._ambush),
            AsyncExitStack() as recording,
        ):
            served = await recording.enter_async_context(self._signs.recording(self._workers.look))
            states = await EndStates.starting_now(self._sandbox, served)
            await recording.enter_async_context(self._workers.recording())
            await recording.enter_async_context(running(self._sample(), self._operator.follow()))
            recording.enter_context(self._calls.recording())
            await self._take_steps(states)
            await self._last_look()
            # What the operator does about a sibling is no part of its recovery.
            await recording.aclose()
            await self._finish(states)
            seen = {"logs": self._logs, "resource": self._resource, "pods": self._pods}
            history = self._trial.history().model_copy(update=seen)
            if hold := self._trial.stage.hold:
                await hold(history, self._trial.unharmed, self._operator)
            return history

    async def _take_steps(self, states: EndStates) -> None:
        """After the operator has given up, only the deletions are left to take."""
        trial, gave_up = self._trial, False
        steps = self._operator.workload.steps
        first_deletion = next(i for i in range(len(steps) + 1) if _only_deletions(steps[i:]))
        for index, step in enumerate(steps):
            if gave_up and index < first_deletion:
                continue
            if index == first_deletion:
                await self._last_look()
                await self._nudge_at_rest()
            await self._take(step)
            step = self._signs.step  # A fault that deletes the resource goes on to the last step.
            if self._waits.step.gave_up and self._waits.step.first("landed"):
                gave_up = True
            elif not (self._waits.step.done and await self._settle(step, states)):
                break
            self._signs.disarm()
            if step is steps[-1] or (trial.stage.hold and self._has_failed()):
                break
        if trial.blank.harmed and not self._timeline.last("landed"):
            raise Missed(f"the step {self._signs.step.name} went wrong before the fault was due")

    def _has_failed(self) -> bool:
        """A failure that is to be held must not be deleted by the later steps."""
        trial = self._trial
        passing = (None, "inconclusive", *GOOD, *trial.blank.expected)
        found = findings(trial.history(), trial.unharmed) if trial.blank.harmed else ()
        return any(finding.verdict not in passing for finding in found)

    async def _take(self, step: Step) -> None:
        trial = self._trial
        self._actions.begin(step)
        await self._operator.prepare(step)
        if not (trial.blank.harmed and step.name == trial.point.step):
            await self._actions.take(step)
            await self._waits.for_the_end()
        elif trial.point.write:
            await self._ambush.take(step)
        else:
            await self._strike.take(step)
        # An error in a later step that ended well is not about the fault.
        seen = self._waits.step
        if (seen.first("landed") or seen.gave_up) and not self._timeline.last("overdue"):
            await self._reader.note_error()

    async def _settle(self, step: Step, states: EndStates) -> bool:
        """Records the step's end state, and returns whether the trial should go on.

        It looks again, for as long as the operator may take to tidy up, while a finding could still
        go away. An unharmed run has nothing to compare with, so it also waits for the objects to
        stay the same and for pods to go.
        """
        trial, timeline = self._trial, self._timeline
        patience = trial.timers.cleanup
        if not trial.blank.harmed:
            patience = min(patience, Timers.cleanup * trial.stage.scale)
        began = timeline.now()
        before: list[SeenObject] | None = None
        while True:
            await asyncio.sleep(trial.timers.stay_ready)
            await self._waits.for_the_last_write()
            is_last = self._waits.time_left(began, patience) <= 0
            settled = await self._look(step, states)
            draft = trial.blank.model_copy(update={"timeline": (*timeline.entries, settled)})
            doubts = any(finding.transient for finding in findings(draft, trial.unharmed))
            moving = not trial.blank.harmed and not _at_rest(settled.objects, before)
            lapsed = not self._waits.step.done
            if lapsed:
                await self._waits.for_the_end()
            if not self._waits.step.done:
                return False
            if is_last or not (lapsed or doubts or moving):
                timeline.add(settled)
                return not (doubts and trial.blank.harmed)
            before = settled.objects

    async def _look(self, step: Step, states: EndStates) -> Settled:
        await self._operator.sample()
        failure = await self._actions.check(step.check) if step.check else ""
        objects = await states.look()
        return Settled(
            t=self._timeline.now(),
            text=f"the step {step.name} has settled",
            check=states.redact(failure),
            objects=objects,
            workers=[pod.key.name for pod in self._workers.live() if pod.ready],
            leaks=await self._operator.leaks(),
        )

    async def _nudge_at_rest(self) -> None:
        """Shows whether the operator answers a nudge when nothing is wrong."""
        timeline, timers = self._timeline, self._trial.timers
        if not self._trial.probed or not await self._waits.for_quiet(timers.nudge / 3):
            return
        await self._actions.nudge()
        if await timeline.until(lambda: answered_nudge(timeline.entries), within=timers.nudge):
            await self._waits.for_quiet(timers.stay_ready)

    async def _last_look(self) -> None:
        """Keeps what a person will want to see, which the deletion is about to take away."""
        self._logs |= await self._reader.of_every_pod()
        if found := self._signs.subject().values():
            self._resource, self._pods = found[0], await self._sandbox.raw_pods()
        went_wrong = not self._waits.step.done or self._operator.lacks_a_worker()
        if not self._trial.blank.harmed and went_wrong and (found or not self._description):
            self._description = await self._operator.describe()

    async def _finish(self, states: EndStates) -> None:
        if not self._waits.step.settled:
            await states.look()  # This finds the Secrets to redact.
        trial, step, operator = self._trial, self._waits.step, self._operator
        if not trial.blank.harmed and operator.lacks_a_worker():
            raise Missed(states.redact(self._description))
        stack = await operator.stack() if step.first("overdue") and not step.done else ""
        await operator.sample()
        silent = step.first("landed") and not (step.done or reactions(step, trial.unharmed))
        absorbed = silent and not answered_nudge(step.entries)
        if operator.workload.sibling and (absorbed or (trial.probed and step.settled)):
            sibling = await self._actions.try_sibling()
            # A sibling may be waiting for the same worker, and not for the operator.
            shared = step.victim and (trial.point.before or step.victim.owner in KEEP_PODS_RUNNING)
            if sibling.answered or not shared:
                self._timeline.add(sibling)
        status = (self._resource or {}).get("status")
        self._timeline.add(
            Finished(
                text="last look",
                pods=states.redact(self._description),
                status=states.redact(json.dumps(status, ensure_ascii=False)) if status else "",
                error=states.redact(self._reader.error),
                stack=stack,
            )
        )

    async def _sample(self) -> None:
        try:
            while True:
                await self._operator.sample()
                await asyncio.sleep(SAMPLE_PERIOD * self._trial.stage.scale)
        except MidplanError as error:
            self._timeline.fail(error)


def _only_deletions(steps: tuple[Step, ...]) -> bool:
    return all(step.action == "delete" and isinstance(step.subject, dict) for step in steps)


def _at_rest(objects: list[SeenObject], before: list[SeenObject] | None) -> bool:
    def names(seen: list[SeenObject]) -> list[tuple[str, str]]:
        return [(each.kind, each.name) for each in seen]

    pods_left = any(each.kind == "Pod" and each.fields is not None for each in objects)
    return before is not None and names(objects) == names(before) and not pods_left
