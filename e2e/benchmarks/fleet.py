"""Measures what the controller adds to tofu's own time, and what kills add to a fleet's."""

import asyncio
import json
import os
import signal
import tempfile
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from figure import Figure
from usage import Cost, cost_of, cpu_by_part, pid_of

from midplan.cluster.binaries import ensure_binaries
from midplan.cluster.local.cluster import LocalCluster
from midplan.cluster.namespaces import remove_namespaces
from midplan.controller.terraform.prerequisites.backend import backend_hcl
from midplan.kube import Pod
from midplan.kube.resources import CONFIG_MAPS
from midplan.runtime import Change
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup, open_reference
from midplan.testbed.stage import Stage
from midplan.testbed.stage.pods import is_running
from midplan.testbed.trial.timers import Timers

TEN_RESOURCES = 'resource "terraform_data" "it" {\n  count = 10\n  input = count.index\n}\n'
COMMANDS = ["init", "plan -json -out=saved", "apply -json saved"]


async def one_object(stage: Stage, rounds: int) -> list[Figure]:
    figure = Figure("new object to Ready, 10 resources", "bare tofu", "s", 1.6)
    async with open_reference(stage, "ready") as sandbox:
        await sandbox.leader()
        await sandbox.put(CONFIG_MAPS, "ten", data={"main.tf": TEN_RESOURCES})
        seen: dict[str, float] = {}

        def note_pod(change: Change[Pod]) -> None:
            if change.new and change.new.spec.node_name:
                seen.setdefault("running" if is_running(change.new) else "bound", time.time())

        sandbox.pods.on_change(note_pod)
        for name in (f"o{number}" for number in range(5 * rounds)):
            seen.clear()
            began = time.time()
            await sandbox.create(name, sourceRef={"kind": "ConfigMap", "name": "ten"})
            tf = await sandbox.ready(name)
            seen |= {"created": began, "ready": time.time()}
            for step, seconds in _steps(seen, _runner_log(sandbox, name)).items():
                figure.profile[step].append(1000 * seconds)
            assert await sandbox.leaks(name) == []
            # The runner's exit and its pod's deletion would otherwise slow the baseline down.
            await stage.eventually("the runner to go", lambda: len(sandbox.pods.values()) == 1)
            backend = backend_hcl(tf).replace(f'"{name}"', f'"{name}b"')
            figure.add(seen["ready"] - began, await _bare_tofu(sandbox, backend))
    return [figure]


def _runner_log(sandbox: ReferenceSandbox, name: str) -> dict[str, list[float]]:
    """Returns the times of each event in the log, which the local cluster keeps in a file."""
    assert isinstance(sandbox.cluster, LocalCluster)
    (log,) = sandbox.cluster.directory.glob(f"logs/pods/{sandbox.namespace}_{name}-runner-*/*")
    times = defaultdict(list)
    for line in map(json.loads, log.read_text().splitlines()):
        times[line["event"]].append(datetime.fromisoformat(line["time"]).timestamp())
    return times


def _steps(seen: dict[str, float], log: dict[str, list[float]]) -> dict[str, float]:
    (listening,) = log["runner.listening"]
    started, ended = log["tofu.started"], log["tofu.finished"]
    in_tofu = sum(ended) - sum(started)
    return {
        "The finalizer, a status, and making and binding the pod": seen["bound"] - seen["created"],
        "The node mounts its volumes and starts the process": seen["running"] - seen["bound"],
        "The runner starts, until it listens": listening - seen["running"],
        "mTLS, the health check, Upload, the Lease and a status": started[0] - listening,
        "`tofu init`, `plan` and `apply`, and reading the state back": in_tofu,
        "The calls and statuses between them": ended[-1] - started[0] - in_tofu,
        "The last status": seen["ready"] - ended[-1],
    }


async def _bare_tofu(sandbox: ReferenceSandbox, backend: str) -> float:
    tofu = ensure_binaries() / "tofu"
    env = {
        "PATH": os.defpath,
        "KUBE_CONFIG_PATH": str(sandbox.cluster.kubeconfig),
        "CHECKPOINT_DISABLE": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.tf").write_text(f"{TEN_RESOURCES}terraform {{\n{backend}}}\n")
        began = time.monotonic()
        for command in COMMANDS:
            process = await asyncio.create_subprocess_exec(
                tofu, *command.split(), cwd=folder, env=env, stdout=asyncio.subprocess.DEVNULL
            )
            assert await asyncio.wait_for(process.wait(), 60) == 0
        return time.monotonic() - began


async def many_objects(stage: Stage, _rounds: int) -> list[Figure]:
    """Each figure has one sample, since the large fleet takes ten minutes."""
    killed = Figure("100 objects to Ready, 10 runners killed", "no kills", "s", 1.25)
    seconds = Figure("1,000 objects to Ready", "100 objects", "s", 11)
    cpu = Figure("1,000 objects: the controller's CPU", "100 objects", "s", 11)
    memory = Figure("1,000 objects: the controller's peak RSS", "100 objects", "MiB", 10)
    with_kills, _ = await _fleet(stage, 100, kills=10)
    small, small_parts = await _fleet(stage, 100)
    large, large_parts = await _fleet(stage, 1_000)
    seconds.add_parts("object", {100: small_parts, 1_000: large_parts})
    killed.add(with_kills.time, small.time)
    seconds.add(large.time, small.time)
    cpu.add(large.cpu, small.cpu)
    memory.add(large.memory, small.memory)
    return [killed, seconds, cpu, memory]


async def _fleet(stage: Stage, size: int, kills: int = 0) -> tuple[Cost, dict[str, float]]:
    """Returns the controller's cost, and the CPU seconds of each part of the machine."""
    # Twenty runs on two cores are slow, and must not be taken for dead.
    timers = Timers(deadline=300, lease_duration=60, keepalive_timeout=20)
    setup = Setup(timers=timers, variables={"MIDPLAN_WORKERS": "20"}, runner_lease=300)
    async with open_reference(stage, "fleet", setup) as sandbox:
        controller = pid_of(await sandbox.leader())
        with cpu_by_part(controller) as parts:
            took = await _converge(sandbox, size, kills)
        cost = cost_of(controller, took)
    if size < 1_000:  # Its deletion would slow the next fleet down.
        await remove_namespaces(stage.cluster.kube, [sandbox.namespace])
    return cost, parts


async def _converge(sandbox: ReferenceSandbox, size: int, kills: int) -> float:
    names = [f"o{number}" for number in range(size)]

    async def kill_in_plan(name: str) -> None:
        await sandbox.reached(holds[name])
        await sandbox.cluster.signal(await sandbox.runner(name), signal.SIGKILL)

    holds = {name: sandbox.witness.hold(name, "plan") for name in names[::10][:kills]}
    began = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        for name in holds:
            tasks.create_task(kill_in_plan(name))
        for name in names:
            await sandbox.create(name)
        for name in names:
            await sandbox.ready(name, within=1800)
    took = time.monotonic() - began
    assert all(sandbox.witness.effects(name) == ["answered"] for name in names)
    assert await sandbox.leaks(*holds, names[-1]) == []
    return took
