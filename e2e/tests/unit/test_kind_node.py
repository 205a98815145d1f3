"""What is run in a kind node, with a script in place of `docker`."""

import asyncio
import re
import shutil

import pytest

from midplan.cluster.interface import Unsupported
from midplan.cluster.kind.node import NodeContainer, state_in
from midplan.cluster.tools import ToolFailed
from midplan.cluster.waiting import poll

SLEEP = shutil.which("sleep")


@pytest.mark.parametrize(
    ("stat", "state"),
    [
        ("7 (python3) S 1 7", "running"),
        ("7 (python3) T 1 7", "stopped"),
        ("7 (a) T (b) R 1 7", "running"),
        ("7 (python3) Z 1 7", "gone"),
        ("", "gone"),
    ],
)
def test_a_process_state_is_read_from_the_kernels_line(stat, state):
    assert state_in(stat) == state


async def test_a_failed_exec_is_no_proof_of_death_while_the_node_runs(programs):
    node = NodeContainer("worker", programs.tools)
    for status, state in ("paused", "stopped"), ("exited", "gone"):
        programs.add("docker", {"exec": "exit 1", "inspect": f"echo {status}"})
        assert await node.process_state("abc") == state
    programs.add("docker", {"exec": "exit 1", "inspect": "echo running"})
    with pytest.raises(ToolFailed):
        await node.process_state("abc")


async def test_a_node_is_paused_only_once_every_exec_in_it_has_ended(programs):
    go = programs.folder / "go"
    held = f"until [ -e {go} ]; do {SLEEP} 0.01; done; echo ended >>{programs.log}"
    programs.add("docker", {"exec": held})
    node = NodeContainer("worker", programs.tools)
    async with asyncio.TaskGroup() as tasks:
        for _ in range(2):
            tasks.create_task(node.run("true"))
        await poll(lambda: len(programs.calls("docker exec")) == 2, "the execs did not overlap")
        tasks.create_task(node.pause())
        await NodeContainer("other", programs.tools).pause()
        go.touch()
    calls = [line.rpartition("|")[2] for line in programs.calls("")]
    assert calls[2:] == ["docker pause other", "ended", "ended", "docker pause worker"]


async def test_half_a_partition_is_undone_and_reported_as_unsupported(programs):
    programs.add("docker", {"--insert FORWARD -s b": "exit 1"})
    with pytest.raises(Unsupported, match="cannot filter packets"):
        async with NodeContainer("worker", programs.tools).dropping("a", "b"):
            pass
    (comment,) = set(re.findall(r"--comment (midplan\S+)", programs.log.read_text()))
    assert programs.log.read_text().endswith(f" sh {comment}\n")
