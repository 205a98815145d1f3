"""The check for leaks, against a cluster that is slower than the time allowed for clean-up."""

import asyncio
from types import SimpleNamespace

import pytest

from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup
from midplan.testbed.stage import Stage
from midplan.testbed.trial.timers import Timers

CLEANUP = 0.05


class SlowSandbox(ReferenceSandbox):
    def __init__(self, *slots):
        stage = Stage(SimpleNamespace(kube=None))
        super().__init__(stage, "ns", None, Setup(timers=Timers(cleanup=CLEANUP)))
        self.slots = list(slots)

    async def leader(self):
        return None

    async def metrics(self, pod):
        await asyncio.sleep(2 * CLEANUP)
        return {"midplan_runs_in_progress": self.slots.pop(0)}


@pytest.mark.asyncio
@pytest.mark.parametrize(("slots", "leaks"), [([1, 1], ["a slot"]), ([1, 0], []), ([0], [])])
async def test_the_answer_is_a_whole_look_that_is_clean_or_began_after_the_deadline(slots, leaks):
    assert await SlowSandbox(*slots).leaks() == leaks
