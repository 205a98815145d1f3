"""A run's last status write fails, and a parallelism limit then keeps anyone from noticing."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from midplan.base.durations import format_duration
from midplan.chaos.api_proxy import ApiFault, Injection, api_proxy
from midplan.controller.terraform.resource.status import Terraform
from midplan.testbed.known_bad.controllers import COMMAND
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup, open_reference
from midplan.testbed.scenarios import ScenarioResult
from midplan.testbed.stage import Stage, together
from midplan.testbed.trial.timers import Timers

TIMEOUT = 3.0


async def play(stage: Stage) -> list[ScenarioResult]:
    failure, cures = await together(_known_bad(stage), _reference(stage))
    return failure + cures


async def _known_bad(stage: Stage) -> list[ScenarioResult]:
    async with _after_the_lost_write(stage, COMMAND) as (sandbox, fault):
        # The timeout is set only now, or on a busy machine it could end the run before the write is
        # lost.
        await sandbox.edit("first", timeout=format_duration(TIMEOUT * stage.scale))
        tf = await sandbox.until("first", lambda tf: tf.status.run_started_at)
        started = tf.status.run_started_at
        assert started
        await asyncio.sleep(started + TIMEOUT * stage.scale - time.time())
        # The nudge makes sure that the status which is read was decided after the deadline.
        tf = await sandbox.handled("first")
        postponed = tf.status.condition("Reconciling") and _reason(tf) == "Postponed"
        age = f"{time.time() - started:.0f}s into a timeout of {tf.spec.timeout}"
        result = ScenarioResult(
            "A controller that logs and drops a failed status write",
            "stays postponed",
            "stays postponed" if postponed else _reason(tf),
            (*_facts(sandbox, fault), f"{age} it is still Reconciling: {_reason(tf)}"),
        )
        return [result]


async def _reference(stage: Stage) -> list[ScenarioResult]:
    async with _after_the_lost_write(stage, ()) as (sandbox, fault):
        tf = await sandbox.until("first", lambda tf: _reason(tf) != "Progressing")
        recorded = tf.ready and sandbox.witness.effects("first") == ["answered"]
        await sandbox.create("third", timeout=format_duration(TIMEOUT * stage.scale))
        third = await sandbox.until("third", lambda tf: _reason(tf) not in ("", "Postponed"))
        slot_taken = bool(await sandbox.lock("second")) and not sandbox.runners("third")
        timed_out = _reason(third) == "TimedOut" and slot_taken
        return [
            ScenarioResult(
                "The reference treats it as an error, and asks the runner again",
                "records the result",
                "records the result" if recorded else _reason(tf),
                (*_facts(sandbox, fault), f"Ready={tf.ready}, and the next object has the slot"),
            ),
            ScenarioResult(
                "The reference checks a deadline before it asks for a slot",
                "times out",
                "times out" if timed_out else _reason(third),
                (f"with the only slot taken, a postponed object ended as {_reason(third)}",),
            ),
        ]


@asynccontextmanager
async def _after_the_lost_write(
    stage: Stage, program: Sequence[str]
) -> AsyncIterator[tuple[ReferenceSandbox, Injection]]:
    """Sets up the incident.

    The object `first` has applied, but its status write was lost. `second` then takes the only
    slot, and keeps it.
    """
    api_timeout = format_duration(4 * stage.scale)
    variables = {"MIDPLAN_MAX_PARALLEL_RUNS": "1", "MIDPLAN_API_TIMEOUT": api_timeout}
    async with api_proxy(stage.cluster) as proxy:
        setup = Setup(
            timers=Timers(deadline=120, lease_duration=60),
            variables=variables,
            command=program,
            kubeconfig=proxy.kubeconfig.read_text(),
        )
        async with open_reference(stage, "lost-status-write", setup) as sandbox:
            leader = await sandbox.leader()
            applying = sandbox.witness.hold("first", "apply")
            planning = sandbox.witness.hold("second", "plan")
            await sandbox.create("first")
            await sandbox.reached(applying)
            await sandbox.create("second")
            await sandbox.reason("second", "Postponed")
            fault = proxy.inject(
                ApiFault.RPC_UNAVAILABLE,
                lambda call: call.path.endswith("/first/status") and "AppliedSucceed" in call.body,
            )
            applying.release()

            async def given_up() -> object:
                metrics = await sandbox.metrics(leader)
                errors = metrics["controller_runtime_reconcile_errors_total"]
                return fault.hits and (errors or planning.reached.is_set())

            await stage.eventually("the status write to be given up", given_up)
            fault.clear()
            await sandbox.reached(planning)
            yield sandbox, fault


def _facts(sandbox: ReferenceSandbox, fault: Injection) -> list[str]:
    return [
        f"the Apply's side effect was made {len(sandbox.witness.effects('first'))} time(s)",
        f"its last status write was refused {fault.hits} times: rpc error: code = Unavailable",
    ]


def _reason(tf: Terraform) -> str:
    return ready.reason if (ready := tf.status.condition("Ready")) else ""
