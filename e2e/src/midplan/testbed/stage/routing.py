"""Puts the proxy between a stage's pods and the API server."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from midplan.chaos.api_proxy import routed_proxy
from midplan.testbed.stage import Stage


@asynccontextmanager
async def routed(stage: Stage) -> AsyncIterator[Stage]:
    """Yields a stage whose trials see their operators' API calls, or raises Unsupported.

    An operator that is installed on it is removed while the proxy still serves it.
    """
    async with routed_proxy(stage.cluster) as proxy, AsyncExitStack() as cleanup:
        yield replace(stage, proxy=proxy, cleanup=cleanup)
