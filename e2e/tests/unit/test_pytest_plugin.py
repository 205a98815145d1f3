"""The plugin, in a pytest run of its own, with a target that needs no cluster."""

import os
import subprocess
import sys

import pytest

STRICT = {"CI": "true", "MIDPLAN_CLUSTER": "local"}
SUITE = """
from unittest.mock import Mock

import pytest

from midplan.chaos.victim import Missed
from midplan.cluster.interface import Unsupported
from midplan.testbed import Reference
from midplan.testbed.stage.diagnostics import Diagnostics
from midplan.testbed.stage import Stage

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.fixture
def midplan_stage():
    async def kubelet_logs(since):
        return {"node": "its log"}

    cluster = Mock(stand_ins="all", kube=None, kubelet_logs=kubelet_logs)
    cluster.name = "none"
    return Stage(cluster, diagnostics=Diagnostics(cluster))


def raising(error):
    class Target(Reference):
        def deploy(self, trial):
            raise error

    return Target()


async def test_passes(midplan_experiment):
    assert (await midplan_experiment(raising(Missed("x")))).verdict == "inconclusive"


async def test_fails(midplan_experiment):
    assert (await midplan_experiment(raising(Missed("nobody home")))).verdict == "recovered"


async def test_skips(midplan_experiment):
    await midplan_experiment(raising(Unsupported("no such node")))
"""


def run_suite(folder, suite=SUITE, **variables):
    (folder / "test_it.py").write_text(suite)
    usual = {name: text for name, text in os.environ.items() if name not in STRICT}
    command = [sys.executable, "-m", "pytest", "-q", "-rs"]
    return subprocess.run(
        command, cwd=folder, env=usual | variables, capture_output=True, text=True, timeout=120
    ).stdout


def test_only_a_failed_test_saves_its_page_and_logs_and_an_impossible_fault_skips(tmp_path):
    output = run_suite(tmp_path)
    assert "1 failed, 1 passed, 1 skipped" in output
    assert "no such node" in output
    logs, page = sorted((tmp_path / "artifacts").iterdir())
    assert "test_fails" in page.name
    assert "nobody home" in page.read_text()
    assert (logs / "kubelet-node.log").read_text() == "its log"


@pytest.mark.parametrize("name", STRICT)
def test_an_impossible_fault_fails_in_ci_and_on_a_cluster_that_was_named(tmp_path, name):
    output = run_suite(tmp_path, **{name: STRICT[name]})
    assert "2 failed, 1 passed in" in output
    assert "no such node" in output


def test_a_plain_asyncio_mark_runs_on_the_loop_of_the_cluster(tmp_path):
    suite = """
import asyncio

import pytest
import pytest_asyncio

loops = []


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def midplan_stage():
    loops.append(asyncio.get_running_loop())


@pytest.mark.asyncio
async def test_with_the_fixture(midplan_stage):
    assert [asyncio.get_running_loop()] == loops


@pytest.mark.asyncio
async def test_without():
    assert [asyncio.get_running_loop()] != loops
"""
    assert "2 passed in" in run_suite(tmp_path, suite)
