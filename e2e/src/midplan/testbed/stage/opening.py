"""Opens a cluster on which midplan's images can run."""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from midplan.base.errors import MidplanError
from midplan.cluster.interface import Cluster
from midplan.cluster.kind.cluster import KindCluster
from midplan.cluster.kind.start import kind_cluster
from midplan.cluster.local.start import local_cluster
from midplan.controller.manifests import CONTROLLER_IMAGE, NAME, Install, manifests
from midplan.controller.settings import RUNNER_IMAGE
from midplan.kube import Client, Json, Key, Pod, Selection
from midplan.kube.resources import DEPLOYMENTS, PODS
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage

DOCKERFILES = {CONTROLLER_IMAGE: "controller/Dockerfile", RUNNER_IMAGE: "runner/Dockerfile"}


def local_images() -> dict[str, list[str]]:
    """The commands that stand for images on the local cluster."""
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
    """`say` is told of slow steps. Without `our_images`, kind is not given the reference's."""
    opened: AbstractAsyncContextManager[Cluster]
    if settings.cluster == "kind":
        opened = open_kind(settings, say, our_images=our_images)
    else:
        opened = local_cluster(images=local_images())
    async with opened as cluster, AsyncExitStack() as cleanup:
        yield Stage(cluster, settings.time_scale, say=say, cleanup=cleanup)


def open_kind(
    settings: TestbedSettings, say: Callable[[str], None], *, our_images: bool = True
) -> AbstractAsyncContextManager[KindCluster]:
    return kind_cluster(
        DOCKERFILES if our_images else {},
        keep=settings.keep,
        scale=settings.time_scale,
        check=refuse_rivals,
        say=say,
    )


async def refuse_rivals(kube: Client) -> None:
    """A second controller would reconcile an experiment's objects too, and spoil its verdict."""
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

    for manifest in manifests(install):
        if manifest["kind"].startswith("ClusterRole"):  # so that they go with the controller
            manifest = await stage.owned_by(install.namespace, manifest)
        await cluster.apply([manifest])
    return await stage.eventually(f"the controller in {install.namespace}", ready, 90)
