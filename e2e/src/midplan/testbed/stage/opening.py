"""Opens a cluster on which midplan's images can run."""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from midplan.base.errors import MidplanError
from midplan.cluster.interface import Cluster
from midplan.cluster.kind.cluster import KindCluster
from midplan.cluster.kind.start import kind_cluster
from midplan.cluster.local.start import local_cluster
from midplan.controller.manifests import CONTROLLER_IMAGE, NAME
from midplan.controller.settings import RUNNER_IMAGE
from midplan.kube import Client, Json, Key, Selection
from midplan.kube.resources import DEPLOYMENTS
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage

DOCKERFILES = {CONTROLLER_IMAGE: "controller/Dockerfile", RUNNER_IMAGE: "runner/Dockerfile"}


def local_images() -> dict[str, list[str]]:
    """Returns the commands that the local cluster runs in place of images."""
    return {
        CONTROLLER_IMAGE: [sys.executable, "-P", "-m", "midplan.controller"],
        RUNNER_IMAGE: [sys.executable, "-P", "-m", "midplan.runner"],
        "python:3.13-slim": [sys.executable],
    }


@asynccontextmanager
async def open_stage(
    settings: TestbedSettings,
    say: Callable[[str], None] = lambda line: print(line, file=sys.stderr),
    *,
    our_images: bool = True,
) -> AsyncIterator[Stage]:
    """Opens the cluster that the settings name, and reports slow steps to `say`.

    Without `our_images`, the reference's images are not loaded into kind.
    """
    opened: AbstractAsyncContextManager[Cluster]
    if settings.cluster == "kind":
        opened = open_kind(settings, say, our_images=our_images)
    else:
        opened = local_cluster(images=local_images(), tofu_version=settings.tofu_version)
    async with opened as cluster, AsyncExitStack() as cleanup:
        yield Stage(cluster, settings.time_scale, say=say, cleanup=cleanup)


def open_kind(
    settings: TestbedSettings, say: Callable[[str], None], *, our_images: bool = True
) -> AbstractAsyncContextManager[KindCluster]:
    return kind_cluster(
        DOCKERFILES if our_images else {},
        tofu_version=settings.tofu_version,
        keep=settings.keep,
        scale=settings.time_scale,
        check=refuse_other_controllers,
        say=say,
    )


async def refuse_other_controllers(kube: Client) -> None:
    """Raises an error if a controller on the cluster watches every namespace.

    It would reconcile an experiment's objects too, and spoil the verdict.
    """
    installed = await kube.list(DEPLOYMENTS, Selection(fields=f"metadata.name={NAME}"))
    for deployment in filter(_watches_all_namespaces, installed.items):
        key = Key.of(deployment)
        raise MidplanError(
            f"the cluster already runs {key}, which watches every namespace and would reconcile "
            "the experiments' objects too. Run `midplan down` if `midplan up` started it, or else: "
            f"kubectl --context kind-midplan --namespace {key.namespace} "
            f"scale deployment {NAME} --replicas 0"
        )


def _watches_all_namespaces(deployment: Json) -> bool:
    spec = deployment["spec"]
    variables = spec["template"]["spec"]["containers"][0].get("env", [])
    confined = any(v["name"] == "MIDPLAN_NAMESPACE" and v.get("value") for v in variables)
    return bool(spec["replicas"]) and not confined
