"""`midplan up` as a user drives it: with plain kubectl, and kill -9."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import yaml

from midplan.chaos.witness import serve_witness

HELLO = Path(__file__).parents[3] / "examples" / "hello.yaml"


async def sh(*command, stdin=""):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*map(str, command), stdin=pipe, stdout=pipe)
    output, _ = await asyncio.wait_for(process.communicate(stdin.encode()), 240)
    assert process.returncode == 0, output
    return output.decode()


def processes_of(directory):
    everything = psutil.process_iter(["cmdline"])
    return [p for p in everything if str(directory) in " ".join(p.info["cmdline"] or [])]


async def test_a_users_module_recovers_from_kill_9_mid_plan(tmp_path):
    midplan = sys.executable, "-m", "midplan.cli"
    kubectl = tmp_path / "bin" / "kubectl", "--kubeconfig", tmp_path / "kubeconfig"
    kubectl += "--cache-dir", tmp_path / "cache"
    await sh(*midplan, "up", "--dir", tmp_path)
    try:
        assert processes_of(tmp_path)
        await sh(*kubectl, "apply", "-f", "-", stdin=await sh(*midplan, "manifests"))
        await sh(*kubectl, "apply", "-f", HELLO)
        await sh(*kubectl, "wait", "--for=condition=Ready", "tf/hello", "--timeout=120s")
        assert "TerraformAppliedSucceed" in await sh(*kubectl, "get", "tf")

        async with serve_witness("127.0.0.1") as witness:
            source, _ = yaml.safe_load_all(HELLO.read_text())
            source["data"]["witness.tf"] = witness.module("hello")["main.tf"]
            hold = witness.hold("hello", "plan")
            await sh(*kubectl, "apply", "-f", "-", stdin=json.dumps(source))
            await asyncio.wait_for(hold.reached.wait(), 120)
            pods = json.loads(await sh(*kubectl, "get", "pods", "-o", "json"))["items"]
            (pod,) = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
            assert "tofu.started" in await sh(*kubectl, "logs", pod["metadata"]["name"])

            container = pod["status"]["containerStatuses"][0]["containerID"]
            os.killpg(int(container.removeprefix("process://")), signal.SIGKILL)
            await sh(*kubectl, "wait", "--for=condition=Ready", "tf/hello", "--timeout=120s")
            assert (hold.visit.outcome, witness.effects("hello")) == ("hung-up", ["answered"])
        assert "RunnerLost" in await sh(*kubectl, "get", "events")
    finally:
        await sh(*midplan, "down", "--dir", tmp_path)
    assert processes_of(tmp_path) == []
