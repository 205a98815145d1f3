"""A state has one owner."""

import pytest
from terraforms import delete, event_about

from midplan.controller.terraform.resource.status import TERRAFORMS
from midplan.kube.resources import SECRETS

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_deleting_an_object_that_only_watches_anothers_state_destroys_nothing(sandbox, cloud):
    files = {"main.tf": cloud.resource("a")}
    await sandbox.create("owner", files)
    await sandbox.ready("owner")
    spec = {"backendConfig": {"secretSuffix": "owner"}, "destroyResourcesOnDeletion": True}
    await sandbox.create("watcher", files, approvePlan="disable", **spec)
    await sandbox.ready("watcher")
    await delete(sandbox, "watcher")
    await event_about(sandbox, "watcher", "DestroySkipped")
    assert cloud.log == ["a"]
    assert await sandbox.kube.find(SECRETS, sandbox.key("tfstate-default-owner"))


async def test_two_names_that_lead_to_one_secret_do_not_share_it(sandbox, cloud):
    spec = {"destroyResourcesOnDeletion": True}
    await sandbox.create("eu-app", {"main.tf": cloud.resource("a")}, workspace="prod", **spec)
    await sandbox.ready("eu-app")
    await sandbox.create("app", {"main.tf": cloud.resource("b")}, workspace="prod-eu", **spec)
    assert f"{sandbox.namespace}/eu-app" in await sandbox.reason("app", "StateNotOwned")
    await delete(sandbox, "app")
    assert cloud.log == ["a"]
    await delete(sandbox, "eu-app")
    assert cloud.log == ["a", "-a"]


async def test_a_state_in_another_back_end_has_one_owner_too(sandbox, cloud, http_backend):
    async with http_backend() as backend:
        await sandbox.create(
            "first", {"main.tf": cloud.resource("a")}, backendConfig=backend.config
        )
        await sandbox.ready("first")
        await sandbox.create(
            "later", {"main.tf": cloud.resource("b")}, backendConfig=backend.config
        )
        assert f"{sandbox.namespace}/first" in await sandbox.reason("later", "StateNotOwned")
        await delete(sandbox, "later")
    assert cloud.log == ["a"]


async def test_a_renamed_object_takes_the_state_over_and_a_recreated_one_adopts_it(sandbox, cloud):
    files = {"main.tf": cloud.resource("a")}
    spec = {"backendConfig": {"secretSuffix": "old"}, "destroyResourcesOnDeletion": True}
    await sandbox.create("old", files, **spec)
    await sandbox.ready("old")
    await sandbox.create("new", files, **spec)
    await sandbox.reason("new", "StateNotOwned")
    await sandbox.kube.delete(TERRAFORMS, sandbox.key("old"))
    assert "new uses the same state" in await sandbox.reason("old", "StateShared")
    await sandbox.edit("old", destroyResourcesOnDeletion=False)
    await sandbox.ready("new")

    await sandbox.edit("new", destroyResourcesOnDeletion=False)
    await delete(sandbox, "new")
    # The Secret is now as tofu wrote it, which is how tofu-controller leaves one too.
    metadata = (await sandbox.kube.get(SECRETS, sandbox.key("tfstate-default-old")))["metadata"]
    assert "midplan" not in str([metadata["labels"], metadata.get("finalizers")])
    await sandbox.create("new", files, **spec)
    await sandbox.until("new", lambda tf: tf.ready and tf.spec.destroy_resources_on_deletion)
    assert cloud.log == ["a"]
    await delete(sandbox, "new")
    assert cloud.log == ["a", "-a"]
