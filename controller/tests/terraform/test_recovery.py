"""What the next reconcile does about a call that a death left open. Time is virtual."""

import asyncio

import pytest

from midplan.kube import Key
from midplan.kube.resources import NODES, PODS
from midplan.proto.v1.runner_pb2 import Failure
from midplan.runtime import RetryError

pytestmark = pytest.mark.looptime


async def lose(controller, call, **how):
    controller.create()
    controller.loses(call, **how)
    with pytest.raises(RetryError):
        await controller.reconcile()
    assert controller.locked()


async def test_a_dead_plans_lock_is_released_even_by_a_new_controller(controller):
    await lose(controller, "Plan")
    controller.start_controller()
    await controller.reconcile()
    assert (controller.locked(), controller.tf().ready) == (False, True)


async def test_a_lock_that_someone_else_took_meanwhile_is_left_alone(controller):
    await lose(controller, "Plan")
    controller.lock("OperationTypePlan", owner="a@laptop")
    await controller.reconcile()
    assert controller.locked()


async def test_a_new_controller_reattaches_to_an_apply(controller):
    controller.create()
    controller.takes("Apply", 600)
    first = asyncio.create_task(controller.reconcile())
    await asyncio.sleep(60)
    first.cancel()
    await asyncio.wait([first])
    controller.start_controller()
    assert controller.slots.in_use() == 1
    await controller.reconcile()
    asked, again = (request for method, request in controller.runner.calls if method == "Apply")
    assert (asked.run_id, controller.runner.methods().count("Plan")) == (again.run_id, 1)
    assert (controller.tf().ready, controller.pods()) == (True, [])


async def test_silence_never_releases_an_applys_lock_but_a_sign_and_an_expired_lease_do(controller):
    await lose(controller, "Apply")
    controller.kube.remove(PODS, Key("ns", *controller.pods()))
    await controller.reconcile()
    await asyncio.sleep(86400)
    await controller.reconcile()
    assert (controller.ready().reason, controller.locked()) == ("WaitingForRunnerToStop", True)

    controller.kube.remove(NODES, Key("", "node"))
    controller.start_controller()  # A new leader times the Lease from the start.
    for wait, locked in (0, True), (299, True), (2, False):
        await asyncio.sleep(wait)
        await controller.reconcile()
        assert controller.locked() == locked
    assert "ApplyInterrupted" in controller.events


@pytest.mark.parametrize(
    ("unsaved", "has_lease", "exit_code", "reason"),
    [
        (False, False, 137, "ApplyInterrupted"),
        (False, True, 3, "StateLost"),
        (True, True, None, "StateLost"),
        (True, True, 137, "StateLost"),
        (True, True, 0, "ApplyInterrupted"),
        (True, False, 0, "ApplyInterrupted"),
    ],
)
async def test_state_is_lost_if_it_was_unsaved_when_its_runner_ended(
    controller, unsaved, has_lease, exit_code, reason
):
    controller.runner.lease_seconds = 300 if has_lease else 0
    if unsaved:
        controller.create()
        controller.fails("Apply", Failure.STATE_UNSAVED, "too large")
        await controller.reconcile()
        assert controller.ready().reason == "StateNotSaved"
    else:
        await lose(controller, "Apply")
    if exit_code is None:
        controller.kube.remove(PODS, Key("ns", *controller.pods()))
        controller.kube.remove(NODES, Key("", "node"))
        await controller.reconcile()
        await asyncio.sleep(301)
    else:
        controller.end_pod(exit_code)
    await controller.reconcile()
    assert {"ApplyInterrupted", "StateLost"} & set(controller.events) == {reason}
    assert controller.tf().status.condition("Stalled").reason == reason
    assert controller.runner.methods().count("Apply") == 1
