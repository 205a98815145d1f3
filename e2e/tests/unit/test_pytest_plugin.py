"""The plugin, in a pytest run of its own, with a target that needs no cluster."""

import subprocess
import sys

SUITE = """
from types import SimpleNamespace

import pytest

from midplan.chaos.victim import Missed
from midplan.cluster.interface import Unsupported
from midplan.testbed import Reference
from midplan.testbed.stage import Stage

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.fixture
def midplan_stage():
    return Stage(SimpleNamespace(name="none", stand_ins="all"))


def raising(error):
    class Target(Reference):
        def deploy(self, scene):
            raise error

    return Target()


async def test_passes(midplan_experiment):
    assert (await midplan_experiment(raising(Missed("x")))).verdict == "inconclusive"


async def test_fails(midplan_experiment):
    assert (await midplan_experiment(raising(Missed("nobody home")))).verdict == "recovered"


async def test_skips(midplan_experiment):
    await midplan_experiment(raising(Unsupported("no such node")))
"""


def test_only_a_failed_test_saves_a_page_and_an_impossible_fault_skips(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-q", "-rs"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=120
    ).stdout
    assert "1 failed, 1 passed, 1 skipped" in output
    assert "no such node" in output
    (page,) = (tmp_path / "artifacts").iterdir()
    assert "test_fails" in page.name
    assert "nobody home" in page.read_text()
