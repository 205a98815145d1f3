import asyncio
import os
import sys
from contextlib import asynccontextmanager

import pytest


@pytest.fixture(scope="session")
def midplan(midplan_stage):
    """Starts the command. It shares this run's cluster, which is also its kubeconfig's context."""

    @asynccontextmanager
    async def start(*words, gate=None, **options):
        process = await asyncio.create_subprocess_exec(
            *(gate.midplan(*words) if gate else (sys.executable, "-m", "midplan.cli", *words)),
            env=os.environ | {"KUBECONFIG": str(midplan_stage.cluster.kubeconfig)},
            pass_fds=[gate.socket.fileno()] if gate else [],
            **options,
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()

    return start
