"""Measures a kill under a real kubelet, and what a kept cluster adds to one experiment."""

import asyncio
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

from deaths import held_in_plan, lost_at
from figure import Figure

from midplan.cluster.interface import container_id
from midplan.cluster.kind.cluster import KindCluster
from midplan.cluster.kind.start import delete_cluster
from midplan.cluster.namespaces import remove_our_namespaces
from midplan.cluster.tools import open_tools
from midplan.controller.manifests import CONTROLLER_IMAGE
from midplan.controller.terraform.prerequisites.certificates import Certificates
from midplan.controller.terraform.run.pod_template import PORT, server_name
from midplan.kube import Pod
from midplan.kube.resources import PODS
from midplan.testbed.experiment import Experiment
from midplan.testbed.reference import Reference
from midplan.testbed.reference.sandbox import ReferenceSandbox, Setup, open_reference
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage
from midplan.testbed.stage.opening import open_stage
from midplan.testbed.stage.pods import read_log

BARE_CLIENT = Path(__file__).parent / "programs/bare_client.py"
# The node shares this machine's clock. Reading it there leaves the time of `docker exec` out.
KILL = """
read pid <"/run/containerd/io.containerd.runtime.v2.task/k8s.io/$1/init.pid"
now=$EPOCHREALTIME; kill -KILL "$pid" && echo "$now"
"""
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


async def measure(rounds: int) -> list[Figure]:
    settings = TestbedSettings.load(cluster="kind", keep=True)
    kept = Figure("kind: `midplan run` again", "the experiment alone", "s", 5, additive=True)
    async with AsyncExitStack() as stack:
        async with open_stage(settings) as stage:
            assert isinstance(stage.cluster, KindCluster)
            if stage.cluster.created:
                stack.push_async_callback(delete_cluster, stack.enter_context(open_tools(1, print)))
            figures = await _kills(stage, rounds)
        for _ in range(2 * rounds - 1):
            async with open_stage(settings) as stage:
                await _wait_until_quiet(stage)
                began = time.monotonic()
                # Like the command, a new stage has to make its own unharmed runs.
                fresh = Stage(stage.cluster, stage.scale)
                assert (await Experiment(Reference(), "kill", "plan").run(fresh)).passed
                alone = time.monotonic() - began
                await _wait_until_quiet(stage)
            kept.add(await _run_command(), alone)
    return [*figures, kept]


async def _wait_until_quiet(stage: Stage) -> None:
    await remove_our_namespaces(stage.cluster.kube, lambda line: None, always_wait=True)


async def _run_command() -> float:
    command = sys.executable, "-m", "midplan.cli", "run", "--cluster", "kind"
    began, pipe = time.monotonic(), asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    _, said = await asyncio.wait_for(process.communicate(), 300)
    assert process.returncode == 0, said
    assert b"Building" not in said, said
    assert b"Loading" not in said, said
    return time.monotonic() - began


async def _kills(stage: Stage, rounds: int) -> list[Figure]:
    failed = Figure("kind: kill to the call failing", "bare client", "ms", None, additive=True)
    again = Figure("kind: kill to the next Plan running", "a bare pod's start", "s", None)
    assert isinstance(stage.cluster, KindCluster)
    async with open_reference(stage, "kill", Setup()) as sandbox:
        await sandbox.leader()
        for name in (f"o{number}" for number in range(3 * rounds)):
            runner, _ = await held_in_plan(sandbox, name)
            hold, created = sandbox.witness.hold(name, "plan"), time.time()
            client = await _start_bare_client(sandbox, runner)
            await _printed_times(sandbox, client, 2)
            node = stage.cluster.nodes[runner.spec.node_name]
            killed = float(await node.run("bash", "-c", KILL, "bash", container_id(runner)))
            await sandbox.reached(hold)
            planning = time.time()
            hold.release()
            started, _, bare_failed = await _printed_times(sandbox, client, 3)
            lost = await lost_at(sandbox, name)
            failed.add(1000 * (lost - killed), 1000 * (bare_failed - killed))
            again.add(planning - killed, started - created)
            await sandbox.kube.delete(PODS, client.key)
            await stage.eventually("the pods to go", lambda: len(sandbox.pods.values()) == 1)
    return [failed, again]


async def _start_bare_client(sandbox: ReferenceSandbox, runner: Pod) -> Pod:
    keys = await Certificates(sandbox.kube, sandbox.namespace, time.time).keys()
    env = {
        "ADDRESS": f"{runner.status.pod_ip}:{PORT}",
        "SERVER_NAME": server_name(runner),
        "CA": keys.authority.certificate.decode(),
        "KEY": keys.controller.key.decode(),
        "CERTIFICATE": keys.controller.certificate.decode(),
    }
    container = {
        "name": "client",
        "image": CONTROLLER_IMAGE,
        "command": ["python3", "-c", BARE_CLIENT.read_text()],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "securityContext": RESTRICTED,
    }
    spec = {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    metadata = {"namespace": sandbox.namespace, "generateName": "bare-"}
    return Pod.model_validate(await sandbox.kube.create(PODS, {"metadata": metadata, "spec": spec}))


async def _printed_times(sandbox: ReferenceSandbox, pod: Pod, count: int) -> list[float]:
    async def printed() -> list[float] | None:
        lines = (await read_log(sandbox.cluster, pod) or "").split()
        return list(map(float, lines)) if len(lines) >= count else None

    return await sandbox.stage.eventually("the bare client's output", printed, every=0.5)
