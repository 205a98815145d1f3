"""Faults that a good policy should not even notice."""

import asyncio
from collections.abc import AsyncIterator

from midplan.chaos.faults.base import Fault
from midplan.chaos.points import Point
from midplan.chaos.victim import Victim


class NoFault(Fault):
    """Nothing is harmed. Every other run is compared with this one."""

    name = "none"
    needs = ()


class _InOurRunner(Fault):
    needs = ("runner",)
    run_can_finish = True


class Blip(_InOurRunner):
    """The runner answers UNAVAILABLE twice, or after an Apply drops one reply."""

    name = "blip"
    bug = "a run that is thrown away over one passing error"

    def chaos_rules(self, point: Point, scale: float) -> str:
        return "Apply:drop" if point.name == "after-apply" else f"{point.call}:unavailable*2"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        victim.start_call()
        if victim.point.name == "after-apply":
            yield await victim.prove_chaos("drop")
        else:
            yield await victim.prove_chaos("unavailable", 2)


class SlowStart(_InOurRunner):
    """The runner's port opens five seconds late."""

    name = "slow-start"
    bug = "a call that fails because it raced its worker's start"

    def chaos_rules(self, point: Point, scale: float) -> str:
        return f"Start:delay@{5 * scale:g}s"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        yield await victim.prove_chaos("delay")


class SlowPlan(_InOurRunner):
    """The call is quiet for eight keepalive periods."""

    name = "slow-plan"
    bug = "a keepalive or a deadline that ends a healthy, quiet call"

    def applies_at(self, point: Point) -> bool:
        return point.name != "upload"

    async def inject(self, victim: Victim) -> AsyncIterator[str]:
        await asyncio.sleep(8 * victim.keepalive_time)
        yield f"the witness kept the call quiet for {8 * victim.keepalive_time:g}s"
