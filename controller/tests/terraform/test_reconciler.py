"""When a run starts, and when its key runs again. Time is virtual."""

import asyncio

import pytest

from midplan.kube import Key, Unavailable
from midplan.kube.resources import CONFIG_MAPS
from midplan.proto.v1.runner_pb2 import Failure
from midplan.runtime import RetryError, TerminalError

pytestmark = pytest.mark.looptime


async def test_a_new_object_is_applied_and_then_left_alone_for_its_interval(controller):
    controller.create()
    wait = await controller.reconcile()
    assert controller.runner.methods() == ["Upload", "Init", "Plan", "Apply"]
    assert (controller.tf().ready, controller.pods()) == (True, [])
    assert 570 <= wait <= 630

    await asyncio.sleep(wait - 10)
    assert await controller.reconcile() == pytest.approx(10, abs=0.01)
    assert len(controller.runner.calls) == 4

    await asyncio.sleep(11)
    await controller.reconcile()
    assert controller.runner.methods()[4:] == ["Upload", "Init", "Plan"]
    assert controller.ready().reason == "NoDrift"


async def test_without_drift_detection_only_a_change_starts_a_run(controller):
    controller.create(disableDriftDetection=True)
    assert await controller.reconcile() is None
    await asyncio.sleep(86400)
    await controller.reconcile()
    assert controller.runner.methods().count("Plan") == 1
    controller.kube.put(CONFIG_MAPS, {"metadata": {"name": "src"}, "data": {"main.tf": "# two"}})
    await controller.reconcile()
    assert controller.runner.methods().count("Plan") == 2


async def test_a_lost_runner_requeues_at_once_twice_and_then_backs_off(controller):
    controller.create()
    waits = []
    for _ in range(8):
        controller.loses("Plan")
        with pytest.raises(RetryError, match="Lost the runner during Plan"):
            await controller.reconcile()
        assert (controller.ready().reason, controller.pods()) == ("RunnerLost", [])
        next_run = controller.tf().status.next_run
        waits.append(round(await controller.reconcile()) if next_run else 0)
        await asyncio.sleep(waits[-1] + 0.01)
    assert waits == [0, 0, 1, 2, 4, 8, 15, 15]
    await controller.reconcile()
    assert controller.tf().ready
    assert controller.tf().status.reconciliation_failures == 0


async def test_a_failure_is_tried_again_after_the_retry_interval_and_no_sooner(controller):
    controller.create(retryInterval="1m")
    controller.fails("Plan", Failure.TOFU_FAILED)
    assert await controller.reconcile() == 60
    assert controller.ready().message == "Plan failed: it broke"
    await asyncio.sleep(59)
    await controller.reconcile()
    assert not controller.tf().ready
    await asyncio.sleep(2)
    await controller.reconcile()
    assert controller.tf().ready


async def test_bad_input_stalls_with_no_requeue(controller):
    controller.create()
    controller.fails("Init", Failure.BAD_INPUT)
    with pytest.raises(TerminalError):
        await controller.reconcile()
    assert controller.tf().status.condition("Stalled").reason == "TFExecInitFailed"


async def times_out_by_itself():
    raise TimeoutError("the registry is slow")


@pytest.mark.parametrize(
    ("timeout", "step", "said"),
    [
        (None, times_out_by_itself, "the registry is slow"),
        ("1h", times_out_by_itself, "the registry is slow"),
        ("1h", lambda: asyncio.sleep(3601), "spec.timeout (1h)"),
    ],
)
async def test_spec_timeout_is_blamed_only_when_it_ran_out(controller, timeout, step, said):
    controller.create(timeout=timeout)
    controller.runner.script["Init"].append(step)
    await controller.reconcile()
    assert said in controller.ready().message
    assert (controller.pods(), controller.slots.in_use()) == ([], 0)


async def test_a_slot_goes_to_the_object_that_has_waited_longest(controller):
    controller.start_controller(slots=1)
    for name in "abc":
        controller.create(name)
    controller.takes("Plan", 100)
    running = asyncio.create_task(controller.reconcile("a"))
    await asyncio.sleep(1)
    for name in "bc":
        await controller.reconcile(name)
        assert controller.ready(name).reason == "Postponed"
    await running
    assert controller.woken == [Key("ns", "b")]
    await controller.reconcile("c")
    assert controller.ready("c").reason == "Postponed"

    controller.edit("b", suspend=True)  # It is handed a slot that it no longer needs.
    with pytest.raises(TerminalError):
        await controller.reconcile("b")
    assert controller.woken[1:] == [Key("ns", "c")]
    await controller.reconcile("c")
    assert (controller.tf("c").ready, controller.slots.in_use()) == (True, 0)


async def test_a_postponed_run_times_out_without_ever_getting_a_slot(controller):
    controller.start_controller(slots=1)
    controller.create("a")
    controller.create("b", timeout="10s")
    controller.takes("Plan", 100)
    running = asyncio.create_task(controller.reconcile("a"))
    await asyncio.sleep(1)
    await asyncio.sleep(await controller.reconcile("b") + 0.01)
    await controller.reconcile("b")
    assert controller.ready("b").reason == "TimedOut"
    await running


async def test_a_failed_status_write_keeps_the_pod_and_its_answer(controller):
    def refuse(verb, resource, body):
        if "AppliedSucceed" in str(body):
            raise Unavailable(500, "etcdserver: request timed out")

    controller.create()
    controller.kube.refuse = refuse
    with pytest.raises(RetryError, match="etcdserver"):
        await controller.reconcile()
    run_id = controller.runner.request("Apply").run_id
    assert len(controller.pods()) == 1

    controller.kube.refuse = lambda *_: None
    await controller.reconcile()
    assert controller.runner.methods()[4:] == ["Apply"]
    assert controller.runner.request("Apply").run_id == run_id
    assert (controller.tf().ready, controller.tf().status.applies) == (True, 1)


@pytest.mark.parametrize("destroy", [True, False])
async def test_deletion_destroys_only_if_the_spec_asks(controller, destroy):
    controller.create(destroyResourcesOnDeletion=destroy)
    await controller.reconcile()
    controller.delete()
    await controller.reconcile()
    assert controller.tf() is None
    assert controller.runner.request("Plan").destroy == destroy


async def test_a_drift_check_that_waits_for_a_slot_stays_ready(controller):
    controller.start_controller(slots=1)
    controller.create("steady")
    await asyncio.sleep(await controller.reconcile("steady") + 1)
    controller.create("busy")
    controller.takes("Plan", 100)
    running = asyncio.create_task(controller.reconcile("busy"))
    await asyncio.sleep(1)
    assert await controller.reconcile("steady") is None
    assert (controller.tf("steady").ready, len(controller.slots.waiting)) == (True, 1)
    await running
    assert controller.woken == [Key("ns", "steady")]
    await controller.reconcile("steady")
    assert controller.ready("steady").reason == "NoDrift"


async def test_a_plan_that_awaits_approval_keeps_its_message_while_it_queues(controller):
    controller.start_controller(slots=1)
    controller.create("manual", approvePlan="")
    await asyncio.sleep(await controller.reconcile("manual") + 1)
    with controller.slots.releasing(Key("ns", "busy")):
        controller.slots.acquire(Key("ns", "busy"))
        assert await controller.reconcile("manual") is None
    assert "Set approvePlan" in controller.ready("manual").message


@pytest.mark.parametrize(("max_runs", "reason"), [(0, "TerraformAppliedSucceed"), (1, "Postponed")])
async def test_an_unattended_apply_counts_only_against_max_parallel_runs(
    controller, max_runs, reason
):
    controller.start_controller(slots=1, max_runs=max_runs)
    controller.create()
    controller.loses("Apply")
    with pytest.raises(RetryError):
        await controller.reconcile()
    controller.create("other")
    await controller.reconcile("other")
    assert controller.ready("other").reason == reason


async def test_a_slot_that_frees_while_postponed_is_being_written_is_kept(controller):
    controller.start_controller(slots=1)
    slots, (a, b, c) = controller.slots, (Key("ns", name) for name in "abc")
    with slots.releasing(b), slots.releasing(a):
        assert [slots.acquire(key) for key in (a, b, c)] == [True, False, False]
    assert controller.woken == [b]
    with slots.releasing(b):
        assert slots.acquire(b)
