"""Opens a cluster on which midplan's images can run."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from midplan.cluster import local_cluster
from midplan.controller.manifests import CONTROLLER_IMAGE
from midplan.controller.settings import RUNNER_IMAGE
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage

LOCAL_IMAGES = {
    CONTROLLER_IMAGE: [sys.executable, "-P", "-m", "midplan.controller"],
    RUNNER_IMAGE: [sys.executable, "-P", "-m", "midplan.runner"],
    "python:3.13-slim": [sys.executable],
}


@asynccontextmanager
async def open_stage(settings: TestbedSettings) -> AsyncIterator[Stage]:
    async with local_cluster(images=LOCAL_IMAGES) as cluster:
        yield Stage(cluster, settings.time_scale)
