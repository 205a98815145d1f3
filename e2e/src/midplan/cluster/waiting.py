"""Waiting, with a deadline, for what cannot be watched."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from midplan.base.errors import MidplanError
from midplan.kube import ApiError, Client

TIMEOUT = 120.0


async def poll(
    holds: Callable[[], Awaitable[object]],
    failure: str,
    log: Path | None = None,
    *,
    every: float = 0.05,
    within: float | None = None,
) -> None:
    """API errors count as "not yet", and the last is quoted if time runs out."""
    cause, limit = "", within or TIMEOUT
    try:
        async with asyncio.timeout(limit):
            while True:
                try:
                    if await holds():
                        return
                except ApiError as error:
                    cause = f" ({error})"
                await asyncio.sleep(every)
    except TimeoutError:
        where = f". Log: {log}" if log else ""
        raise MidplanError(f"{failure} in {limit:.0f} s{cause}{where}") from None


async def await_api_server(kube: Client, log: Path | None = None) -> None:
    impatient = replace(kube, timeout=1.0)  # Or the client's own back-off would delay the news.
    await poll(lambda: impatient.read_text("/readyz"), "the API server was not ready", log)
