"""Runs a short-lived pod that injects faults into another pod's containers, from the same node.

The helper listens on no port. Commands go to its standard input through `kubectl attach`, so the
API server's RBAC decides who may send them, and the helper learns at once if midplan dies.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.resources import files

from midplan.base.errors import MidplanError
from midplan.cluster.existing.helper_program import ANSWER
from midplan.cluster.interface import Cluster
from midplan.cluster.namespaces import new_namespace
from midplan.cluster.waiting import poll
from midplan.kube import Json, Key, Pod
from midplan.kube.resources import PODS, SERVICE_ACCOUNTS

IMAGE = "python:3.13-slim"
_NAME = "helper"
_TIMEOUT = 30.0
_FOR_SIGNALS = ["KILL"]
# The helper needs these to open the pod's network namespace, to enter it, and to add a route.
_FOR_PARTITIONS = ["SYS_PTRACE", "SYS_ADMIN", "NET_ADMIN"]


class Helper:
    def __init__(self, kubectl: asyncio.subprocess.Process) -> None:
        self._kubectl, self._lock = kubectl, asyncio.Lock()

    async def ask(self, *words: str) -> str:
        """Calls a method of `helper_program.Node` in the pod, and returns its answer."""
        commands, answers = self._kubectl.stdin, self._kubectl.stdout
        assert commands
        assert answers
        async with self._lock, asyncio.timeout(_TIMEOUT):
            commands.write(f"{' '.join(words)}\n".encode())
            line = await _next_answer(answers)
        if not line.startswith("ok "):
            raise MidplanError(f"the helper pod failed at `{words[0]}`: {line}")
        return line.removeprefix("ok ")


async def _next_answer(output: asyncio.StreamReader) -> str:
    """Skips what kubectl and its exec plugin print, though the last of it explains an early end."""
    last = ""
    async for raw in output:
        other, marked, answer = raw.decode(errors="replace").strip().partition(ANSWER)
        if marked:
            return answer.strip()
        last = other or last
    return f"it has ended. {last}".rstrip(". ")


@asynccontextmanager
async def helper_for(
    cluster: Cluster, pod: Pod, image: str, seconds: float, *, network: bool
) -> AsyncIterator[Helper]:
    kube = cluster.kube
    async with new_namespace(kube, "midplan-helper", "privileged") as namespace:
        key, account = Key(namespace, _NAME), Key(namespace, "default")

        async def started() -> bool:
            return Pod.model_validate(await kube.get(PODS, key)).status.phase != "Pending"

        await poll(lambda: kube.find(SERVICE_ACCOUNTS, account), f"{account} was not made")
        spec = _spec(pod, image, math.ceil(seconds), network)
        await kube.create(PODS, {"metadata": key._asdict(), "spec": spec})
        await poll(started, f"the helper pod {key}, of the image {image}, did not start", every=0.2)
        attach = await cluster.kubectl_command("attach", "-i", "-q", "-n", namespace, _NAME)
        kubectl = await cluster.tools().start(*attach)
        try:
            yield Helper(kubectl)
        finally:
            assert kubectl.stdin
            kubectl.stdin.close()
            with suppress(TimeoutError):  # Deleting the namespace ends the helper too.
                await asyncio.wait_for(kubectl.wait(), _TIMEOUT)
            with suppress(ProcessLookupError):
                kubectl.kill()


def _spec(pod: Pod, image: str, seconds: int, network: bool) -> Json:
    program = (files(__package__) / "helper_program.py").read_text()
    container = {
        "name": _NAME,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", "-I", "-c", program, str(seconds)],
        "stdin": True,
        "stdinOnce": True,
        "securityContext": {
            "runAsUser": 0,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"], "add": _FOR_PARTITIONS if network else _FOR_SIGNALS},
        },
    }
    return {
        "nodeName": pod.spec.node_name,
        "hostPID": True,
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "activeDeadlineSeconds": seconds + 300,  # The deadline includes pulling the image.
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
    }
