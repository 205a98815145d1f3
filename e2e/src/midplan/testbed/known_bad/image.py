"""The test image, which adds the known-bad controllers to the controller's own image."""

from collections.abc import Sequence
from pathlib import Path

from midplan.cluster.interface import Cluster, Image
from midplan.controller.manifests import CONTROLLER_IMAGE

TEST_IMAGE = Image(
    "midplan-known-bad:dev", build=(str(Path(__file__).parent),), command=(), on_spare_node=False
)


async def controller_image(cluster: Cluster, command: Sequence[str]) -> str:
    """Returns the image that can run `command`. The test image is first given to the cluster."""
    if not any(word.startswith("midplan.testbed.known_bad.") for word in command):
        return CONTROLLER_IMAGE
    await cluster.provide([TEST_IMAGE])
    return TEST_IMAGE.name
