"""The one polling loop, for conditions that cannot be watched."""

import asyncio
import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from midplan.base.errors import MidplanError
from midplan.kube import ApiError, Client

TIMEOUT = 120.0


async def poll(
    probe: Callable[[], object],
    failure: str | MidplanError,
    log: Path | None = None,
    *,
    within: float | None = None,
    every: float = 0.05,
    back_off_to: float = 0.0,
    retry_api_errors: bool = True,
) -> Any:
    """Calls `probe`, which may be async, until its result is truthy, and returns that result.

    The limit is `within` seconds, or by default TIMEOUT times MIDPLAN_TIME_SCALE. The pause between
    calls is `every` seconds, and doubles up to `back_off_to` if that is longer.

    `failure` is the error to raise when time runs out, or the start of its message. Such a message
    goes on to give the limit, the last API error and the `log` to read.
    """
    limit = within or TIMEOUT * float(os.environ.get("MIDPLAN_TIME_SCALE") or 1)
    pause, cause = every, ""
    try:
        async with asyncio.timeout(limit):
            while True:
                try:
                    result = probe()
                    if inspect.isawaitable(result):
                        result = await result
                    if result:
                        return result
                except ApiError as error:
                    if not retry_api_errors:
                        raise
                    cause = f" ({error})"
                await asyncio.sleep(pause)
                pause = min(2 * pause, max(every, back_off_to))
    except TimeoutError:
        if isinstance(failure, MidplanError):
            raise failure from None
        where = f". Log: {log}" if log else ""
        raise MidplanError(f"{failure} in {limit:.0f} s{cause}{where}") from None


async def await_api_server(kube: Client, log: Path | None = None) -> None:
    # With its usual timeout, the client would back off between retries and notice readiness late.
    impatient = replace(kube, timeout=1.0)
    await poll(lambda: impatient.read_text("/readyz"), "the API server was not ready", log)
