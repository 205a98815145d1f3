"""Each release's own controller and runner, taken from git, are replaced by today's."""

import asyncio
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml
from terraforms import pending

from midplan.chaos.witness import serve_witness
from midplan.cluster.local.start import local_cluster
from midplan.controller import policies
from midplan.controller.manifests import CONTROLLER_IMAGE, SYSTEM_NAMESPACE, Install, manifests
from midplan.controller.terraform.resource.status import TERRAFORMS
from midplan.kube import Selection
from midplan.kube.resources import CONFIG_MAPS, PODS, SECRETS
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup
from midplan.testbed.stage import Stage, running
from midplan.testbed.stage.opening import local_images

RELEASES = ["03a7a7f", "7601313"]
ROOT = Path(__file__).parents[3]
PORTIONS = ["proto", "controller/src", "runner/src", "e2e/src"]


@pytest.fixture(params=RELEASES)
def old_python(request, tmp_path):
    """The command for a Python that imports a release."""
    archive = subprocess.check_output(["git", "archive", request.param, *PORTIONS], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(tmp_path, filter="data")
    path = os.pathsep.join(str(tmp_path / portion) for portion in PORTIONS)
    return ["env", f"PYTHONPATH={path}", sys.executable, "-P", "-m"]


async def test_objects_and_state_from_a_release_carry_on(old_python):
    old_images = {
        f"old-{part}": [*old_python, f"midplan.{part}"] for part in ("controller", "runner")
    }
    images = ["--image=old-controller", "--runner-image=old-runner"]
    printed = subprocess.check_output([*old_python, "midplan.cli", "manifests", *images])
    old_manifests = list(yaml.safe_load_all(printed))
    assert "safeToRepeat" not in str(old_manifests), "these are not a release's manifests"

    async with (
        local_cluster(images=local_images() | old_images) as cluster,
        serve_witness(cluster.host_address, cluster.advertised_address) as witness,
    ):
        await cluster.apply(old_manifests)
        sandbox = ReferenceSandbox(Stage(cluster), "default", witness, Setup())
        async with running(sandbox.terraforms.run(), sandbox.pods.run()):
            hold = witness.hold("applying", "apply")
            await sandbox.create("done", destroyResourcesOnDeletion=True)
            await sandbox.create("waiting", approvePlan="")
            await sandbox.create("applying")
            await sandbox.create("suspended", alwaysCleanupRunnerPod=False)
            await sandbox.ready("suspended")
            await sandbox.edit("suspended", suspend=True)
            done = await sandbox.ready("done")
            waiting = await sandbox.until("waiting", lambda tf: tf.status.plan.pending)
            await sandbox.reached(hold)
            old_runner = await sandbox.runner("applying")
            state = await cluster.kube.get(SECRETS, sandbox.key("tfstate-default-done"))

            stalls = []

            def note_stall(change):
                if change.new and (stalled := change.new.status.condition("Stalled")):
                    stalls.append(stalled)

            sandbox.terraforms.on_change(note_stall)
            await upgrade(sandbox)
            assert hold.holding
            assert (await sandbox.runner("applying")).uid == old_runner.uid
            hold.release()
            applied = await sandbox.ready("applying")
            assert (applied.status.applies, witness.effects("applying")) == (1, ["answered"])

            # A plan's ID now covers more, so the one from before the upgrade must be given anew.
            plan_id = await pending(sandbox, "waiting", other_than=waiting.status.plan.pending)
            await sandbox.edit("waiting", approvePlan=plan_id)
            approved = await sandbox.ready("waiting")
            assert approved.status.plan.last_applied == plan_id
            assert witness.effects("waiting") == ["answered"]

            assert (
                sandbox.terraforms.get(sandbox.key("suspended")).status.condition("Ready").status
                == "True"
            )
            await sandbox.edit("suspended", suspend=False)
            await sandbox.until("suspended", lambda tf: tf.ready and tf.status.applied)
            assert witness.effects("suspended") == ["answered"]

            await sandbox.until("done", lambda tf: tf.ready and tf.status.applied)
            assert (await sandbox.handled("done")).status.condition("Ready").reason == "NoDrift"
            now = await cluster.kube.get(SECRETS, sandbox.key("tfstate-default-done"))
            assert (now["data"], witness.effects("done")) == (state["data"], ["answered"])
            witness.drift("applying")
            await sandbox.nudge("applying")
            await sandbox.until("applying", lambda tf: tf.ready and tf.status.applies == 2)
            assert stalls == []

            template = {"spec": {"image": "old-runner"}}
            await sandbox.create("pinned", runnerPodTemplate=template)
            await sandbox.reason("pinned", "RunnerTooOld")

            await cluster.kube.delete(CONFIG_MAPS, done.key)
            await cluster.kube.delete(TERRAFORMS, done.key)
            async with asyncio.timeout(90):
                await sandbox.terraforms.until(done.key, lambda tf: tf is None)
            assert not await cluster.kube.find(SECRETS, sandbox.key("tfstate-default-done"))


async def upgrade(sandbox):
    await sandbox.cluster.apply(manifests(Install(policies.resolve("hardened"))))

    async def only_the_new_controller_runs():
        pods = (await sandbox.kube.list(PODS, Selection(SYSTEM_NAMESPACE))).items
        return [pod["spec"]["containers"][0]["image"] for pod in pods] == [CONTROLLER_IMAGE]

    await sandbox.stage.eventually("the rollout", only_the_new_controller_runs, 120)
