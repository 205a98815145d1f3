import pytest_asyncio

from midplan.cluster import local_cluster
from midplan.testbed.stage import Stage


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def midplan_stage():
    async with local_cluster() as cluster:
        yield Stage(cluster)
