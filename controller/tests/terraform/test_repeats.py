"""When a plan waits because the state may be behind the world. Time is virtual."""

import pytest

from midplan.kube import Key
from midplan.kube.resources import CONFIG_MAPS
from midplan.proto.v1.runner_pb2 import Failure
from midplan.runtime import RetryError

pytestmark = pytest.mark.looptime


def applies(controller):
    return controller.runner.methods().count("Apply")


async def kill_an_apply(controller, **spec):
    controller.create(**spec)
    controller.fails("Apply", Failure.TOFU_KILLED, "tofu was killed. It began a.b.")
    with pytest.raises(RetryError):
        await controller.reconcile()


@pytest.mark.parametrize("spec", [{}, {"force": True}])
async def test_after_a_killed_apply_a_plan_that_creates_waits_for_its_id(controller, spec):
    await kill_an_apply(controller, **spec)
    await controller.reconcile()
    assert (controller.ready().reason, applies(controller)) == ("ApplyInterrupted", 1)
    assert "It began a.b" in controller.ready().message
    controller.edit(approvePlan=controller.tf().status.plan.pending)
    await controller.reconcile()
    assert (controller.tf().ready, controller.tf().status.lost_state) == (True, None)


async def test_a_module_that_is_safe_to_repeat_goes_on(controller):
    await kill_an_apply(controller, safeToRepeat=True)
    await controller.reconcile()
    assert (controller.tf().ready, applies(controller)) == (True, 2)


@pytest.mark.parametrize(("source", "waits"), [("# one", False), ("# without them", True)])
async def test_a_plan_that_creates_nothing_goes_on_but_ends_the_doubt_only_for_the_same_inputs(
    controller, source, waits
):
    await kill_an_apply(controller)
    controller.kube.put(CONFIG_MAPS, {"metadata": {"name": "src"}, "data": {"main.tf": source}})
    controller.runner.creates = False
    await controller.reconcile()
    assert (controller.tf().ready, applies(controller)) == (True, 2)

    controller.runner.creates = controller.runner.has_changes = True
    controller.edit()
    await controller.reconcile()
    assert applies(controller) == (2 if waits else 3)


async def test_an_older_copy_of_the_state_is_noticed_and_restoring_it_ends_the_wait(controller):
    controller.create()
    await controller.reconcile()
    controller.runner.state().serial -= 1
    controller.runner.has_changes = True
    controller.edit()
    await controller.reconcile()
    assert ("older copy" in controller.ready().message, applies(controller)) == (True, 1)

    controller.runner.state().serial += 1
    controller.edit()
    await controller.reconcile()
    assert (controller.tf().ready, applies(controller)) == (True, 2)


async def test_a_plan_with_nothing_to_do_does_not_make_a_lost_state_forgotten(controller):
    controller.create()
    await controller.reconcile()
    controller.edit(workspace="other", destroy=True)
    await controller.reconcile()
    controller.runner.has_changes = True
    controller.edit(destroy=False)
    await controller.reconcile()
    assert (controller.ready().reason, applies(controller)) == ("StateLost", 1)


async def test_a_state_that_was_destroyed_may_move(controller):
    controller.create()
    for edit in {}, {"destroy": True}, {"destroy": False, "workspace": "other"}:
        controller.runner.has_changes = True
        controller.edit(**edit)
        await controller.reconcile()
    assert (controller.tf().ready, applies(controller)) == (True, 3)
    old = controller.kube.objects["secrets", Key("ns", "tfstate-default-app")]
    assert old["metadata"]["finalizers"] == []
