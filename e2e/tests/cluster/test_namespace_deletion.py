"""A namespace is deleted under an object. The controller must live in another one."""

from terraforms import gone, open_cloud

from midplan.chaos.witness import Witness
from midplan.cluster.local.start import local_cluster
from midplan.controller import policies
from midplan.controller.manifests import Install, manifests
from midplan.kube import Key
from midplan.kube.resources import NAMESPACES, SECRETS
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup
from midplan.testbed.stage import Stage, running
from midplan.testbed.stage.opening import local_images


async def test_the_state_stays_for_as_long_as_its_object_and_status_says_what_is_true():
    async with local_cluster(images=local_images()) as cluster, open_cloud(cluster) as cloud:
        kube, stage = cluster.kube, Stage(cluster)
        await kube.create(NAMESPACES, {"metadata": {"name": "team"}})
        install = Install(policies.resolve("hardened"), runner_namespaces=["team"])
        await cluster.apply(manifests(install))
        sandbox = ReferenceSandbox(stage, "team", Witness(), Setup())
        state = sandbox.key("tfstate-default-app")
        async with running(sandbox.terraforms.run()):
            files = {"main.tf": cloud.resource("a")}
            await sandbox.create("app", files, destroyResourcesOnDeletion=True)
            await sandbox.ready("app")
            before = await kube.get(SECRETS, state)
            await kube.delete(NAMESPACES, Key("", "team"))
            message = await sandbox.reason("app", "NamespaceTerminating")
            assert "still exist" in message
            assert state.name in message

            async def held():
                return (await kube.get(SECRETS, state))["metadata"].get("deletionTimestamp")

            await stage.eventually("Kubernetes to delete the state", held)
            await sandbox.handled("app")
            assert ((await kube.get(SECRETS, state))["data"], cloud.log) == (before["data"], ["a"])

            await sandbox.edit("app", destroyResourcesOnDeletion=False)
            await gone(sandbox, "app")
            await gone(sandbox, state.name, SECRETS)
