"""What the real images hold."""

import pytest

from midplan.cluster.tools import ToolFailed
from midplan.controller.manifests import CONTROLLER_IMAGE
from midplan.controller.settings import RUNNER_IMAGE
from midplan.testbed.known_bad.image import TEST_IMAGE
from midplan.testbed.settings import TestbedSettings

pytestmark = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.core]


async def run_in(cluster, image, program, *arguments):
    command = "docker", "run", "--rm", "--network=none", "--entrypoint", program, image
    return await cluster.tools().run(*command, *arguments)


async def test_only_the_test_image_has_the_known_bad_controllers(midplan_stage):
    cluster = midplan_stage.cluster
    program = "python3", "-c", "import midplan.testbed.known_bad.controllers"
    await cluster.provide([TEST_IMAGE])
    await run_in(cluster, TEST_IMAGE.name, *program)
    for image in CONTROLLER_IMAGE, RUNNER_IMAGE:
        with pytest.raises(ToolFailed, match=r"No module named 'midplan\.testbed'"):
            await run_in(cluster, image, *program)


async def test_the_runners_image_has_the_tofu_that_the_setting_names(midplan_stage):
    answer = await run_in(midplan_stage.cluster, RUNNER_IMAGE, "tofu", "version")
    assert f"OpenTofu v{TestbedSettings.load().tofu_version}" in answer


async def test_the_runners_user_has_the_home_that_files_are_mapped_to(midplan_stage):
    """ssh asks the user database, and the runner's pod mounts its work folder at /midplan/work."""
    show = "import os, pwd; print(pwd.getpwuid(os.getuid()).pw_dir, os.environ['HOME'])"
    answer = await run_in(midplan_stage.cluster, RUNNER_IMAGE, "python3", "-c", show)
    assert answer.split() == ["/midplan/work/home"] * 2
