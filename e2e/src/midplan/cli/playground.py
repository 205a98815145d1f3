"""`midplan up` and `midplan down`: a cluster with the controller ready, which outlives them."""

from collections.abc import Callable
from pathlib import Path

from midplan.base.errors import MidplanError, UsageError
from midplan.cluster.binaries import fetch_binaries, fetch_tofu, supported
from midplan.cluster.kind import NAME
from midplan.cluster.kind.locks import claim_cluster
from midplan.cluster.kind.start import delete_cluster, find_nodes, kind_cluster
from midplan.cluster.local.directory import Layout, claim, link_tools, stop_cluster
from midplan.cluster.local.start import local_cluster
from midplan.cluster.namespaces import POD_SECURITY_LABEL
from midplan.cluster.tools import Tools, open_tools
from midplan.controller.manifests import SYSTEM_NAMESPACE, Install, manifests
from midplan.kube import Client, Key, Pod, Selection, connect
from midplan.kube.resources import NAMESPACES, PODS
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage
from midplan.testbed.stage.opening import DOCKERFILES, local_images

Say = Callable[[str], None]


async def up(directory: Path, install: Install, settings: TestbedSettings, say: Say) -> None:
    layout = Layout(directory.resolve())
    if layout.kind_record.exists():
        raise UsageError(
            f"a kind cluster is already up in {layout.root}. "
            f"Stop it with: midplan down --dir {layout.root}"
        )
    if settings.cluster == "kind":
        await _up_on_kind(layout, install, settings, say)
        return
    opened = local_cluster(directory, images=local_images(), tofu_version=settings.tofu_version)
    async with opened as cluster:
        await _install_controller(Stage(cluster, settings.time_scale), install)
        cluster.detach()


async def down(directory: Path, say: Say) -> str:
    """Stops what `up` started, and returns a sentence that says what was done."""
    layout = Layout(directory.resolve())
    if layout.kind_record.exists():
        return await _down_on_kind(layout, say)
    if stop_cluster(directory):
        return f"Stopped. Its logs stay in {directory}."
    return f"No cluster runs in {directory}."


async def _up_on_kind(
    layout: Layout, install: Install, settings: TestbedSettings, say: Say
) -> None:
    scale, version = settings.time_scale, settings.tofu_version
    with claim(layout):
        opened = kind_cluster(
            DOCKERFILES,
            tofu_version=version,
            keep=True,
            scale=scale,
            check=_refuse_installed,
            say=say,
        )
        async with opened as cluster:
            control_plane = next(iter(cluster.nodes.values()))
            origin = "created" if cluster.created else "reused"
            layout.kind_record.write_text(f"{origin} {await control_plane.id()}\n")
            layout.kubeconfig.unlink(missing_ok=True)
            layout.kubeconfig.touch(mode=0o600)
            layout.kubeconfig.write_text(cluster.kubeconfig.read_text())
            if supported():
                await _link_tools_for_kind(layout, version, say)
            # Only a new cluster is restricted, since a reused one may hold other people's pods.
            restricted = {"metadata": {"labels": {POD_SECURITY_LABEL: "restricted"}}}
            for name in install.runner_namespaces if cluster.created else ():
                await cluster.kube.patch(NAMESPACES, Key("", name), restricted)
            await _install_controller(Stage(cluster, scale), install)


async def _link_tools_for_kind(layout: Layout, tofu_version: str, say: Say) -> None:
    programs = [await fetch_binaries() / "kubectl"]
    try:
        programs.append(await fetch_tofu(tofu_version))
    except UsageError as error:  # Some versions have an image, and no package.
        say(f"The runners have tofu {tofu_version}, but {layout.root}/bin will not. {error}")
    link_tools(layout, *programs)


async def _refuse_installed(kube: Client) -> None:
    """Refuses a cluster that has the system namespace already, since `down` would delete it."""
    if await kube.find(NAMESPACES, Key("", SYSTEM_NAMESPACE)):
        raise UsageError(
            f"the kind cluster already has the namespace {SYSTEM_NAMESPACE}. Use the controller "
            "that is there, or delete that namespace and wait for it to go"
        )


async def _down_on_kind(layout: Layout, say: Say) -> str:
    origin, _, recorded = layout.kind_record.read_text().strip().partition(" ")
    with claim_cluster(NAME), open_tools(1.0, say) as tools:
        if recorded != await _control_plane_id(tools):
            done = f"The kind cluster that was up in {layout.root} has gone already."
        elif origin == "created":
            await delete_cluster(tools)
            done = "Deleted the kind cluster."
        else:
            async with connect(layout.kubeconfig) as kube:
                await kube.delete(NAMESPACES, Key("", SYSTEM_NAMESPACE))
            done = "Removed the controller. The kind cluster was there before, so it stays."
    layout.kind_record.unlink()
    layout.kubeconfig.unlink(missing_ok=True)
    return done


async def _control_plane_id(tools: Tools) -> str | None:
    nodes = await find_nodes(tools)
    return await nodes[0].id() if nodes else None


async def _install_controller(stage: Stage, install: Install) -> None:
    """Applies what `midplan manifests` prints, and waits until a controller pod is ready."""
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
        # The namespace owns these objects, so that they are deleted with the controller.
        if manifest["kind"].startswith("ClusterRole"):
            manifest = await stage.owned_by(install.namespace, manifest)
        await cluster.apply([manifest])
    await stage.eventually(f"the controller in {install.namespace}", ready, 90)
