"""Only what was approved runs, on deletion too."""

import pytest
from terraforms import approve, delete, gone, pending

from midplan.controller.terraform.resource.status import FINALIZER, TERRAFORMS
from midplan.kube.resources import CONFIG_MAPS, SECRETS
from midplan.kube.transport import Request

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def applied_by_hand(sandbox, name, module):
    await sandbox.create(name, {"main.tf": module}, approvePlan="", destroyResourcesOnDeletion=True)
    await approve(sandbox, name)
    return await sandbox.ready(name)


async def message_of(sandbox, name, other_than):
    await pending(sandbox, name, other_than)
    return sandbox.terraforms.get(sandbox.key(name)).status.condition("Ready").message


async def test_a_deletion_destroys_what_was_applied_where_it_was_applied(sandbox, cloud):
    before = await applied_by_hand(sandbox, "edited", cloud.resource("a"))
    # This edit has a plan with no changes, so nobody is asked about it.
    unapproved = cloud.resource("a", on_destroy="unapproved")
    await sandbox.put(CONFIG_MAPS, "edited", data={"main.tf": unapproved})
    revision = before.status.last_applied_revision
    await sandbox.until("edited", lambda t: t.ready and t.status.last_applied_revision != revision)
    await sandbox.edit("edited", workspace="other")
    await pending(sandbox, "edited")
    await delete(sandbox, "edited")
    assert cloud.log == ["a", "-a"]
    assert await sandbox.kube.find(SECRETS, sandbox.key("tfstate-default-edited")) is None


async def test_a_destroy_that_cannot_run_as_applied_takes_an_edit_once_approved(sandbox, cloud):
    await applied_by_hand(
        sandbox, "kept", cloud.resource("a", "lifecycle { prevent_destroy = true }")
    )
    await sandbox.kube.delete(TERRAFORMS, sandbox.key("kept"))
    assert "set spec.destroy to true" in await sandbox.reason("kept", "TFExecPlanFailed")
    await sandbox.put(CONFIG_MAPS, "kept", data={"main.tf": cloud.resource("a")})
    await sandbox.edit("kept", destroy=True)
    await pending(sandbox, "kept")
    assert cloud.log == ["a"]
    await approve(sandbox, "kept")
    await gone(sandbox, "kept")
    assert cloud.log == ["a", "-a"]


async def test_a_deletion_in_the_foreground_still_has_its_copies(sandbox, cloud):
    tf = await applied_by_hand(sandbox, "foreground", cloud.resource("a"))
    # A dependant holds the destroy back until the garbage collector has done its work.
    await sandbox.create("dependant", dependsOn=[{"name": "foreground"}], suspend=True)
    await sandbox.kube.delete(CONFIG_MAPS, tf.key)
    options = {"propagationPolicy": "Foreground"}
    await sandbox.kube.request(Request("DELETE", TERRAFORMS.path(*tf.key), body=options))
    await sandbox.until(
        "foreground", lambda t: t.deleting and t.metadata.finalizers == (FINALIZER,)
    )
    await delete(sandbox, "dependant")
    await gone(sandbox, "foreground")
    assert cloud.log == ["a", "-a"]


async def test_an_approval_does_not_outlive_a_change_of_the_runners_environment(sandbox, cloud):
    await sandbox.put(CONFIG_MAPS, "target", data={"TF_VAR_target": "staging"})
    template = {"spec": {"envFrom": [{"configMapRef": {"name": "target"}}]}}
    files = {"main.tf": cloud.resource("a")}
    await sandbox.create("aimed", files, approvePlan="", runnerPodTemplate=template)
    first = await pending(sandbox, "aimed")
    await sandbox.put(CONFIG_MAPS, "target", data={"TF_VAR_target": "production"})
    await sandbox.edit("aimed", approvePlan=first)
    assert "another environment" in await message_of(sandbox, "aimed", first)
    assert cloud.log == []


async def test_a_source_that_is_reverted_during_the_plan_is_not_applied(sandbox, cloud):
    good, hold = sandbox.witness.module("reverted"), sandbox.witness.hold("reverted", "plan")
    await sandbox.create("reverted", good | {"mistake.tf": cloud.resource("mistake")})
    await sandbox.reached(hold)
    await sandbox.put(CONFIG_MAPS, "reverted", data=good)
    hold.release()
    assert (await sandbox.ready("reverted")).status.applies == 1
    assert cloud.log == []


async def test_an_approval_can_be_stored_in_the_source_that_it_approves(sandbox, cloud):
    """tofu-controller#428"""
    files = {"app/main.tf": cloud.resource("a"), "app/object.yaml": 'approvePlan: ""\n'}
    source = await sandbox.publish("gitops", files)
    await sandbox.create("gitops", sourceRef=source, path="app", approvePlan="")
    first = await pending(sandbox, "gitops")

    files["app/approval.txt"] = first
    await sandbox.publish("gitops", files)
    await sandbox.edit("gitops", approvePlan=first)
    second = await pending(sandbox, "gitops", first)
    message = (await sandbox.handled("gitops")).status.condition("Ready").message
    assert ("the source changed" in message, cloud.log) == (True, [])

    files |= {"clusters/approval.txt": second, "app/object.yaml": f"approvePlan: {second}\n"}
    await sandbox.publish("gitops", files)
    await sandbox.edit("gitops", approvePlan=second)
    assert (await sandbox.ready("gitops")).status.plan.last_applied == second
    assert cloud.log == ["a"]


async def test_a_commit_elsewhere_in_the_source_does_not_stop_an_apply(sandbox):
    """Or in a busy repository no Plan would ever end before the next commit."""
    files = {"app/main.tf": sandbox.witness.module("busy")["main.tf"]}
    planning, applying = (sandbox.witness.hold("busy", gate) for gate in ("plan", "apply"))
    await sandbox.create("busy", sourceRef=await sandbox.publish("busy", files), path="app")
    await sandbox.reached(planning)
    await sandbox.publish("busy", files | {"other/main.tf": "# someone else's"})
    planning.release()
    await sandbox.reached(applying)
    gates = [visit.gate for visit in sandbox.witness.visits if visit.name == "busy"]
    assert gates == ["upload", "plan", "upload", "apply"]
    applying.release()
    await sandbox.ready("busy")
