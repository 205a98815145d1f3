"""A run's last status write fails, and a parallelism limit then keeps anyone from noticing."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from midplan.base.durations import format_duration
from midplan.chaos.api_proxy import ApiFault, Injection, api_proxy
from midplan.controller.terraform.api import Terraform
from midplan.testbed.known_bad.controllers import command
from midplan.testbed.rig import Rig, Setup, open_rig
from midplan.testbed.scenarios.act import Act
from midplan.testbed.stage import Stage, together
from midplan.testbed.timers import Timers

TIMEOUT = 3.0


async def play(stage: Stage) -> list[Act]:
    failure, cures = await together(_known_bad(stage), _reference(stage))
    return failure + cures


async def _known_bad(stage: Stage) -> list[Act]:
    async with _after_the_lost_write(stage, command("forgetful")) as (rig, fault):
        # Set only now, or on a busy machine it could end the run before the write is lost.
        await rig.edit("first", timeout=format_duration(TIMEOUT * stage.scale))
        started = (
            await rig.until("first", lambda tf: tf.status.run_started_at)
        ).status.run_started_at
        assert started
        await asyncio.sleep(started + TIMEOUT * stage.scale - time.time())
        tf = await rig.handled("first")  # so that what we read was decided after the deadline
        postponed = tf.status.condition("Reconciling") and _reason(tf) == "Postponed"
        act = Act(
            "A controller that logs and drops a failed status write",
            "stays postponed",
            "stays postponed" if postponed else _reason(tf),
            (
                *_facts(rig, fault),
                f"{time.time() - started:.0f}s into a timeout of {tf.spec.timeout} it is still "
                f"Reconciling: {_reason(tf)}",
            ),
        )
        return [act]


async def _reference(stage: Stage) -> list[Act]:
    async with _after_the_lost_write(stage, ()) as (rig, fault):
        tf = await rig.until("first", lambda tf: _reason(tf) != "Progressing")
        recorded = tf.ready and rig.witness.effects("first") == ["answered"]
        await rig.create("third", timeout=format_duration(TIMEOUT * stage.scale))
        third = await rig.until("third", lambda tf: _reason(tf) not in ("", "Postponed"))
        slot_taken = bool(await rig.lock("second")) and not rig.runners("third")
        timed_out = _reason(third) == "TimedOut" and slot_taken
        return [
            Act(
                "The reference treats it as an error, and asks the runner again",
                "records the result",
                "records the result" if recorded else _reason(tf),
                (*_facts(rig, fault), f"Ready={tf.ready}, and the next object has the slot"),
            ),
            Act(
                "The reference checks a deadline before it asks for a slot",
                "times out",
                "times out" if timed_out else _reason(third),
                (f"with the only slot taken, a postponed object ended as {_reason(third)}",),
            ),
        ]


@asynccontextmanager
async def _after_the_lost_write(
    stage: Stage, program: Sequence[str]
) -> AsyncIterator[tuple[Rig, Injection]]:
    """`first` has applied but could not say so. `second` then takes the one slot, and keeps it."""
    api_timeout = format_duration(4 * stage.scale)
    variables = {"MIDPLAN_MAX_PARALLEL_RUNS": "1", "MIDPLAN_API_TIMEOUT": api_timeout}
    async with api_proxy(stage.cluster) as proxy:
        setup = Setup(
            timers=Timers(deadline=120, lease_duration=60),
            variables=variables,
            command=program,
            kubeconfig=proxy.kubeconfig.read_text(),
        )
        async with open_rig(stage, "lost-status-write", setup) as rig:
            leader = await rig.leader()
            applying, planning = (
                rig.witness.hold("first", "apply"),
                rig.witness.hold("second", "plan"),
            )
            await rig.create("first")
            await rig.reached(applying)
            await rig.create("second")
            await rig.reason("second", "Postponed")
            fault = proxy.inject(
                ApiFault.RPC_UNAVAILABLE,
                lambda call: call.path.endswith("/first/status") and "AppliedSucceed" in call.body,
            )
            applying.release()

            async def given_up() -> object:
                errors = (await rig.metrics(leader))["controller_runtime_reconcile_errors_total"]
                return fault.hits and (errors or planning.reached.is_set())

            await stage.eventually("the status write to be given up", given_up)
            fault.clear()
            await rig.reached(planning)
            yield rig, fault


def _facts(rig: Rig, fault: Injection) -> list[str]:
    return [
        f"the Apply's side effect was made {len(rig.witness.effects('first'))} time(s)",
        f"its last status write was refused {fault.hits} times: rpc error: code = Unavailable",
    ]


def _reason(tf: Terraform) -> str:
    return ready.reason if (ready := tf.status.condition("Ready")) else ""
