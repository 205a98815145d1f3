"""Measures what the controller adds to tofu's own time, and what kills add to a fleet's."""

import asyncio
import os
import signal
import tempfile
import time
from pathlib import Path

from figure import Figure

from midplan.cluster.binaries import ensure_binaries
from midplan.controller.terraform.prerequisites.backend import backend_hcl
from midplan.kube.resources import CONFIG_MAPS
from midplan.testbed.experiment.timers import Timers
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup, open_reference
from midplan.testbed.stage import Stage

TEN_RESOURCES = 'resource "terraform_data" "it" {\n  count = 10\n  input = count.index\n}\n'
COMMANDS = ["init", "plan -json -out=saved", "apply -json saved"]


async def one_object(stage: Stage, rounds: int) -> list[Figure]:
    figure = Figure("new object to Ready, 10 resources", "bare tofu", "s", 2.0)
    async with open_reference(stage, "ready") as sandbox:
        await sandbox.leader()
        await sandbox.put(CONFIG_MAPS, "ten", data={"main.tf": TEN_RESOURCES})
        for name in (f"o{number}" for number in range(3 * rounds)):
            began = time.monotonic()
            await sandbox.create(name, sourceRef={"kind": "ConfigMap", "name": "ten"})
            tf = await sandbox.ready(name)
            took = time.monotonic() - began
            assert await sandbox.leaks(name) == []
            figure.add(
                took, await _bare_tofu(sandbox, backend_hcl(tf).replace(f'"{name}"', f'"{name}b"'))
            )
    return [figure]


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


async def hundred_objects(stage: Stage, rounds: int) -> list[Figure]:
    figure = Figure("100 objects to Ready, 10 runners killed", "no kills", "s", 1.25)
    setup = Setup(
        timers=Timers(deadline=300, lease_duration=60), variables={"MIDPLAN_WORKERS": "8"}
    )
    async with open_reference(stage, "fleet", setup) as sandbox:
        await sandbox.leader()
        for number in range(rounds):
            figure.add(
                await _converge(sandbox, f"k{number}", 10),
                await _converge(sandbox, f"n{number}", 0),
            )
    return [figure]


async def _converge(sandbox: ReferenceSandbox, prefix: str, kills: int) -> float:
    names = [f"{prefix}-{number}" for number in range(100)]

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
            await sandbox.ready(name, within=600)
    took = time.monotonic() - began
    assert all(sandbox.witness.effects(name) == ["answered"] for name in names)
    assert await sandbox.leaks(*holds, names[-1]) == []
    return took
