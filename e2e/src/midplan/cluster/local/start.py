"""Starts a local cluster, and stops it and removes its folder at the end."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import TracebackType
from typing import Self

from midplan.base.errors import MidplanError
from midplan.cluster.binaries import TOFU_VERSION, fetch_binaries, fetch_tofu
from midplan.cluster.local.cluster import LocalCluster
from midplan.cluster.local.control_plane import ControlPlane
from midplan.cluster.local.directory import Layout, claim, link_tools
from midplan.cluster.local.network import claim_network
from midplan.cluster.local.supervisor import supervise
from midplan.kube import connect


@asynccontextmanager
async def local_cluster(
    directory: Path | None = None,
    *,
    images: Mapping[str, Sequence[str]] = {},
    tofu_version: str = TOFU_VERSION,
) -> AsyncIterator[LocalCluster]:
    """Yields a ready cluster of two nodes. `images` maps each image to the command that it runs.

    If one of the cluster's programs dies, the body is cancelled and a MidplanError names the log.
    """
    # tofu is fetched first, so that a wrong version fails before the large download.
    tofu = await fetch_tofu(tofu_version)
    binaries = await fetch_binaries()
    root = (directory or Path(tempfile.mkdtemp(prefix="midplan-"))).resolve()
    layout, temporary = Layout(root), directory is None
    keep = False
    try:
        async with _FailureScope() as scope, AsyncExitStack() as stack:
            lock = stack.enter_context(claim(layout))
            network, network_claim = claim_network()
            stack.enter_context(network_claim)
            supervisor = await stack.enter_async_context(
                supervise(
                    layout,
                    temporary=temporary,
                    claims=[lock.fileno(), network_claim.fileno()],
                    on_failure=scope.fail,
                )
            )
            link_tools(layout, binaries / "kubectl", tofu)
            plane = ControlPlane(layout, network, binaries)
            kube = await stack.enter_async_context(connect(plane.kubeconfig))
            cluster = LocalCluster(layout, network, plane, supervisor, kube)
            for image, command in images.items():
                cluster.add_image(image, command)
            await cluster.start()
            try:
                yield cluster
            finally:
                keep = supervisor.detached
    except MidplanError as error:
        keep = keep or str(root) in str(error)
        raise
    finally:
        if temporary and not keep:
            shutil.rmtree(root, ignore_errors=True)


class _FailureScope:
    """The first call of `fail` cancels this scope's body, and the scope then raises that error.

    A TaskGroup would not do. It wraps the body's own errors in a group, and it cannot be entered
    and left in different tasks, as it would be in a pytest fixture.
    """

    def __init__(self) -> None:
        self._failure: MidplanError | None = None
        self._scope = asyncio.timeout(None)

    def fail(self, failure: MidplanError) -> None:
        if self._failure is None:
            self._failure = failure
            self._scope.reschedule(0)

    async def __aenter__(self) -> Self:
        await self._scope.__aenter__()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            await self._scope.__aexit__(kind, error, traceback)
        except TimeoutError:
            error = None  # The body was cancelled by `fail`, and not from outside.
        if self._failure and (error is None or isinstance(error, Exception)):
            raise self._failure from error
