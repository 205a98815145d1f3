"""When an operator that experiments share is restarted."""

import asyncio
from types import SimpleNamespace

import pytest

from midplan.testbed.external.install import Installation


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("spoiled", "events"),
    [(False, ["a", "b", "c"]), (True, ["a", "restart at 10", "b", "c"])],
)
async def test_nobody_joins_an_operator_that_is_stuck_whole(monkeypatch, spoiled, events):
    installation = Installation(SimpleNamespace(cluster=SimpleNamespace(kube=None)), None, [])
    monkeypatch.setattr(installation, "await_ready", lambda: asyncio.sleep(0))
    seen, clock = [], asyncio.get_running_loop().time
    zero = clock()

    async def restart():
        seen.append(f"restart at {clock() - zero:.0f}")

    async def use(name, after):
        await asyncio.sleep(after)
        async with installation.in_use(restart):
            seen.append(name)
            installation.spoiled |= spoiled and name == "a"
            await asyncio.sleep(10)

    await asyncio.gather(use("a", 0), use("b", 1), use("c", 2))
    assert seen == events
