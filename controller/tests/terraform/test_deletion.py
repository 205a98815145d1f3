"""Deleting objects that destroy their resources. Time is virtual."""

import base64
import gzip
import json

import pytest

from midplan.controller.terraform.resource.status import TERRAFORMS
from midplan.kube import Key
from midplan.kube.resources import CONFIG_MAPS, SECRETS
from midplan.proto.v1.runner_pb2 import Failure
from midplan.runtime import RetryError, TerminalError

pytestmark = pytest.mark.looptime
STATE = {"metadata": {"name": "tfstate-default-app"}}


def copies(controller):
    objects = controller.kube.all(CONFIG_MAPS) + controller.kube.all(SECRETS)
    found = (raw["data"] for raw in objects if "-input-" in raw["metadata"]["name"])
    return [data for data in found if "spec" not in data]


async def test_objects_in_a_cycle_that_never_applied_can_be_deleted(controller):
    for name, other in "ab", "ba":
        spec = {"dependsOn": [{"name": other}], "backendConfig": {"disable": True}}
        controller.create(name, destroyResourcesOnDeletion=True, **spec)
    for name in "ab":
        with pytest.raises(TerminalError):
            await controller.reconcile(name)
    for name in "ab":
        controller.delete(name)
    for name in "ab":
        await controller.reconcile(name)
        assert controller.tf(name) is None


async def test_a_cycle_of_applied_objects_is_named_with_a_way_out_that_works(controller):
    for name in "abc":
        controller.create(name, destroyResourcesOnDeletion=True)
        await controller.reconcile(name)
    for name, other in "ab", "bc", "ca":
        controller.edit(name, dependsOn=[{"name": other}])
        controller.delete(name)
    await controller.reconcile("a")
    assert controller.ready("a").reason == "DependencyCycle"
    assert "a -> b -> c -> a" in controller.ready("a").message
    assert "To destroy a first, remove it from the dependsOn of c." in controller.ready("a").message

    controller.edit("c", dependsOn=[])
    for name in "abc":
        await controller.reconcile(name)
        assert controller.tf(name) is None


async def test_a_destroy_falls_back_on_the_inputs_that_were_last_applied(controller):
    controller.kube.put(CONFIG_MAPS, {"metadata": {"name": "vars"}, "data": {"region": "north"}})
    optional = {"kind": "ConfigMap", "name": "vars", "optional": True}
    controller.create(destroyResourcesOnDeletion=True, varsFrom=[optional])
    await controller.reconcile()

    controller.kube.put(CONFIG_MAPS, {"metadata": {"name": "src"}, "data": {"main.tf": "# two"}})
    controller.runner.has_changes = True
    controller.edit(approvePlan="")
    await controller.reconcile()  # This plan is never approved.
    for name in "src", "vars":
        controller.kube.remove(CONFIG_MAPS, Key("ns", name))
    controller.delete()
    await controller.reconcile()
    assert controller.tf() is None
    assert controller.runner.request("Upload")[1].chunk == b"# one"
    assert controller.runner.request("Init").variables[0].json_value == '"north"'


async def test_copies_are_kept_only_of_what_a_destroy_would_need(controller):
    controller.kube.put(SECRETS, {"metadata": {"name": "vars"}, "data": {"x": "eQ=="}})
    controller.create(varsFrom=[{"kind": "Secret", "name": "vars"}])
    await controller.reconcile()
    assert copies(controller) == []
    controller.edit(destroyResourcesOnDeletion=True)
    await controller.reconcile()
    assert copies(controller) == [{"main.tf": "# one"}, {"x": "eQ=="}]
    controller.edit(varsFrom=[])
    await controller.reconcile()
    assert copies(controller) == [{"main.tf": "# one"}]
    controller.edit(destroyResourcesOnDeletion=False)
    await controller.reconcile()
    assert copies(controller) == []


async def test_a_copy_holds_only_the_keys_that_are_read(controller):
    data = dict.fromkeys(["a", "b", "c", "d", "e.tfrc", "unread"], "eQ==")
    controller.kube.put(SECRETS, {"metadata": {"name": "s"}, "data": data})
    controller.create(
        destroyResourcesOnDeletion=True,
        varsFrom=[{"kind": "Secret", "name": "s", "varsKeys": ["a:x"]}],
        backendConfigsFrom=[{"kind": "Secret", "name": "s", "keys": ["b"]}],
        fileMappings=[{"secretRef": {"name": "s", "key": "c"}, "location": "home", "path": "c"}],
        readInputsFromSecrets=[{"name": "s", "as": "up"}],
        values={"y": "${{ .up.d }}"},
        cliConfigSecretRef={"name": "s"},
    )
    await controller.reconcile()
    assert copies(controller)[1].keys() == data.keys() - {"unread"}


async def test_copies_and_the_hold_on_the_state_go_even_if_the_finalizer_is_removed(controller):
    controller.create(destroyResourcesOnDeletion=True)
    await controller.reconcile()
    state = Key("ns", "tfstate-default-app")
    assert (await controller.kube.get(SECRETS, state))["metadata"]["finalizers"]
    controller.kube.remove(TERRAFORMS, Key("ns", "app"))
    await controller.reconcile()
    metadata = (await controller.kube.get(SECRETS, state))["metadata"]
    assert (metadata["finalizers"], metadata["labels"], copies(controller)) == ([], {}, [])


async def test_a_destroy_whose_environment_was_never_approved_waits_for_approval(controller):
    def put(target):
        controller.kube.put(CONFIG_MAPS, {"metadata": {"name": "env"}, "data": {"TARGET": target}})

    put("staging")
    template = {"spec": {"envFrom": [{"configMapRef": {"name": "env"}}]}}
    controller.create(destroyResourcesOnDeletion=True, runnerPodTemplate=template)
    await controller.reconcile()
    put("production")
    controller.edit(approvePlan="")
    await controller.reconcile()
    controller.runner.has_changes = True
    controller.delete()
    await controller.reconcile()
    assert "not those last applied" in controller.ready().message
    assert controller.runner.methods().count("Apply") == 1
    controller.edit(approvePlan=controller.tf().status.plan.pending)
    await controller.reconcile()
    assert (controller.tf(), controller.runner.methods().count("Apply")) == (None, 2)


async def test_a_copy_is_never_used_while_the_object_lives(controller):
    controller.create(destroyResourcesOnDeletion=True)
    await controller.reconcile()
    controller.kube.remove(CONFIG_MAPS, Key("ns", "src"))
    await controller.reconcile()
    assert controller.ready().reason == "ArtifactFailed"


@pytest.mark.parametrize(("targets", "state_stays"), [([], False), (["a.b"], True)])
async def test_a_destroy_with_targets_keeps_the_state(controller, targets, state_stays):
    controller.kube.put(SECRETS, STATE)
    controller.create(destroyResourcesOnDeletion=True, targets=targets)
    await controller.reconcile()
    controller.delete()
    await controller.reconcile()
    assert controller.tf() is None
    assert (
        bool(await controller.kube.find(SECRETS, Key("ns", "tfstate-default-app"))) == state_stays
    )


async def test_plan_only_destroys_nothing(controller):
    controller.create(destroyResourcesOnDeletion=True)
    await controller.reconcile()
    controller.edit(planOnly=True)
    controller.delete()
    with pytest.raises(TerminalError, match="planOnly"):
        await controller.reconcile()
    assert not controller.runner.request("Plan").destroy


async def test_a_destroy_always_takes_the_lock(controller):
    controller.create(destroyResourcesOnDeletion=True, plan={"lock": False})
    await controller.reconcile()
    controller.delete()
    await controller.reconcile()
    assert not controller.runner.request("Plan").skip_lock


@pytest.mark.parametrize("resources", [[], [{"name": "a"}]])
async def test_an_object_that_never_applied_destroys_nothing(controller, resources):
    state = base64.b64encode(gzip.compress(json.dumps({"resources": resources}).encode())).decode()
    controller.kube.put(SECRETS, STATE | {"data": {"tfstate": state}})
    controller.create(destroyResourcesOnDeletion=True, approvePlan="")
    await controller.reconcile()
    controller.kube.remove(CONFIG_MAPS, Key("ns", "src"))
    controller.delete()
    await controller.reconcile()
    assert controller.tf() is None
    assert not controller.runner.request("Plan").destroy
    state = await controller.kube.find(SECRETS, Key("ns", "tfstate-default-app"))
    assert bool(state) == ("DestroySkipped" in controller.events) == bool(resources)


async def test_a_run_that_the_deletion_overtakes_leaves_the_copies_alone(controller):
    async def delete():
        controller.delete()

    controller.kube.put(CONFIG_MAPS, {"metadata": {"name": "vars"}, "data": {"region": "north"}})
    optional = {"kind": "ConfigMap", "name": "vars", "optional": True}
    controller.create(destroyResourcesOnDeletion=True, varsFrom=[optional])
    await controller.reconcile()
    controller.kube.remove(CONFIG_MAPS, Key("ns", "vars"))
    controller.runner.has_changes = True
    controller.runner.script["Plan"].append(delete)
    with pytest.raises(RetryError):
        await controller.reconcile()
    assert {"region": "north"} in copies(controller)


async def test_the_inputs_of_a_failed_apply_are_those_that_a_destroy_needs(controller):
    controller.create(destroyResourcesOnDeletion=True)
    await controller.reconcile()
    controller.runner.has_changes = True
    controller.fails("Apply", Failure.TOFU_FAILED)
    for text, approval in ("# two", "auto"), ("# one", ""):
        controller.kube.put(CONFIG_MAPS, {"metadata": {"name": "src"}, "data": {"main.tf": text}})
        controller.edit(approvePlan=approval)
        await controller.reconcile()
    await controller.reconcile()
    assert copies(controller) == [{"main.tf": "# two"}]
    assert "DriftDetected" not in controller.events


async def test_a_destroy_with_no_copies_does_not_run_where_nothing_was_applied(controller):
    controller.create()
    await controller.reconcile()
    controller.edit(workspace="other", destroyResourcesOnDeletion=True)
    controller.delete()
    with pytest.raises(TerminalError, match="applied to the state in the Secret ns/tfstate-def"):
        await controller.reconcile()
    controller.edit(workspace="default")
    controller.runner.has_changes = True
    await controller.reconcile()
    assert (controller.tf(), controller.runner.methods().count("Apply")) == (None, 2)


async def test_under_manual_approval_only_new_variables_reach_the_destroy_unapproved(controller):
    controller.create(destroyResourcesOnDeletion=True, targets=["a.b"])
    await controller.reconcile()
    for edit in {"vars": [{"name": "token", "value": "rotated"}]}, {"targets": []}:
        controller.edit(approvePlan="", **edit)
        await controller.reconcile()
        assert controller.tf().ready
    controller.delete()
    await controller.reconcile()
    assert controller.tf() is None
    assert controller.runner.request("Init").variables[0].json_value == '"rotated"'
    assert controller.runner.request("Plan").targets == ["a.b"]
