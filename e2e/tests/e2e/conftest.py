import pytest_asyncio

from midplan.testbed.settings import TestbedSettings
from midplan.testbed.venue import open_stage


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def midplan_stage():
    async with open_stage(TestbedSettings.load()) as stage:
        yield stage
