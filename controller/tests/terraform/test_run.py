"""The steps of one run: records, approval, locks and the Apply's deadline. Time is virtual."""

import asyncio

import pytest

from midplan.proto.v1.runner_pb2 import Failure, Lock
from midplan.runtime import RetryError

pytestmark = pytest.mark.looptime


@pytest.mark.parametrize("call", ["Init", "Plan", "Apply"])
async def test_a_call_that_can_lock_is_recorded_before_it_is_made(controller, call):
    seen = []

    async def look():
        seen.extend(record.call for record in controller.tf().status.calls)

    controller.create()
    controller.runner.script[call].append(look)
    await controller.reconcile()
    assert (seen, controller.tf().status.calls) == ([call], ())


async def test_an_approval_is_for_one_plan_and_one_apply(controller):
    controller.create(approvePlan="")
    await controller.reconcile()
    plan_id = controller.tf().status.plan.pending
    assert "Apply" not in controller.runner.methods()

    controller.edit(approvePlan=plan_id)
    await controller.reconcile()
    assert controller.tf().status.plan.last_applied == plan_id

    controller.runner.has_changes = True
    await asyncio.sleep(700)
    await controller.reconcile()
    assert controller.tf().status.plan.pending not in (None, plan_id)
    assert controller.runner.methods().count("Apply") == 1
    assert "DriftDetected" in controller.events


async def test_an_edit_during_the_plan_stops_its_apply(controller):
    async def withdraw():
        controller.edit(approvePlan="")

    controller.create()
    controller.runner.script["Plan"].append(withdraw)
    with pytest.raises(RetryError, match="edited during the run"):
        await controller.reconcile()
    assert "Apply" not in controller.runner.methods()


@pytest.mark.parametrize(("named", "unlocks"), [("theirs", True), ("another", False)])
async def test_a_foreign_lock_is_released_only_if_the_spec_names_it(controller, named, unlocks):
    controller.create(tfstate={"forceUnlock": "yes", "lockIdentifier": named})
    controller.fails("Plan", Failure.LOCK_HELD, lock=Lock(id="theirs", owner="a@laptop"))
    await controller.reconcile()
    assert ("ForceUnlock" in controller.runner.methods()) == unlocks
    assert controller.ready().reason == ("TerraformAppliedSucceed" if unlocks else "StateLocked")


@pytest.mark.parametrize(("timeout", "deadline"), [(None, 7200), ("10m", 600)])
async def test_at_its_deadline_an_applys_pod_is_deleted_and_its_answer_awaited(
    controller, timeout, deadline
):
    controller.create(timeout=timeout)
    controller.takes("Apply", deadline + 10)
    running = asyncio.create_task(controller.reconcile())
    await asyncio.sleep(deadline - 1)
    assert len(controller.pods()) == 1
    await asyncio.sleep(2)
    assert (controller.pods(), running.done()) == ([], False)
    await running
    assert controller.tf().ready
