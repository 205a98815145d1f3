"""Opens a cluster on which midplan's images can run."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from midplan.base.errors import MidplanError
from midplan.cluster import local_cluster
from midplan.controller.manifests import CONTROLLER_IMAGE, Install, manifests
from midplan.controller.settings import RUNNER_IMAGE
from midplan.kube import Pod, Selection
from midplan.kube.resources import PODS
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage


def local_images() -> dict[str, list[str]]:
    """The commands that stand for images on the local cluster."""
    return {
        CONTROLLER_IMAGE: [sys.executable, "-P", "-m", "midplan.controller"],
        RUNNER_IMAGE: [sys.executable, "-P", "-m", "midplan.runner"],
        "python:3.13-slim": [sys.executable],
    }


@asynccontextmanager
async def open_stage(settings: TestbedSettings) -> AsyncIterator[Stage]:
    async with local_cluster(images=local_images()) as cluster:
        yield Stage(cluster, settings.time_scale)


async def install_controller(stage: Stage, install: Install) -> Pod:
    """Applies what `midplan manifests` prints, and returns a controller pod once it is ready."""
    cluster = stage.cluster

    async def ready() -> Pod | None:
        listing = await cluster.kube.list(PODS, Selection(install.namespace))
        for pod in map(Pod.model_validate, listing.items):
            if any(status.restart_count > 1 for status in pod.status.container_statuses):
                raise MidplanError(
                    f"the controller keeps exiting: {(await cluster.logs(pod))[-2000:]}"
                )
            if pod.ready:
                return pod
        return None

    await cluster.apply(manifests(install))
    return await stage.eventually(f"the controller in {install.namespace}", ready, 90)
