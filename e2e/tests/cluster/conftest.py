import asyncio
import itertools
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress

import pytest_asyncio

from midplan.cluster.local.start import local_cluster
from midplan.cluster.waiting import poll
from midplan.kube import Key, Pod, Selection
from midplan.kube.resources import EVENTS, PODS
from midplan.runtime import Informer

DEADLINE = 60
IMAGES = {"sh": ["sh", "-c"], "python": [sys.executable, "-S", "-u", "-c"]}
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
POD_IP = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


class Bench:
    """Makes pods in the default namespace, and remembers every version of each."""

    def __init__(self, cluster):
        self.cluster, self.kube = cluster, cluster.kube
        self.informer = Informer(cluster.kube, PODS, Pod.model_validate, Selection("default"))
        self.history = defaultdict(list)
        self.informer.on_change(lambda change: self.history[change.key].append(change.new))
        self._numbers = itertools.count()

    def container(self, script, name="main", image="sh", env=(), **fields):
        return {
            "name": name,
            "image": image,
            "args": [script],
            "env": [POD_IP, *env],
            "securityContext": RESTRICTED,
        } | fields

    async def create(self, script, spec=None, **fields) -> Key:
        spec = {"restartPolicy": "Never", "containers": [self.container(script, **fields)]} | (
            spec or {}
        )
        metadata = {"name": f"pod-{next(self._numbers)}", "namespace": "default"}
        return Key.of(await self.kube.create(PODS, {"metadata": metadata, "spec": spec}))

    async def start(self, script, spec=None, **fields) -> Pod:
        """The pod, once it is Ready and its script has printed `up`."""
        pod = await self.until(await self.create(script, spec, **fields), lambda pod: pod.ready)
        await self.logged(pod, "up\n")
        return pod

    async def until(self, key, holds) -> Pod:
        async with asyncio.timeout(DEADLINE):
            return await self.informer.until(key, lambda pod: pod and holds(pod))

    async def reaches(self, key, step) -> Pod:
        return await self.until(key, lambda pod: step in self.describe(pod))

    async def gone(self, key):
        async with asyncio.timeout(DEADLINE):
            await self.informer.until(key, lambda pod: pod is None)

    async def logged(self, pod, text):
        async def printed():
            return text in (log := await self.cluster.logs(pod)) and log

        return await poll(printed, f"{pod.key} did not log {text!r}")

    async def event(self, key, reason) -> str:
        about = Selection("default", fields=f"involvedObject.name={key.name},reason={reason}")

        async def found():
            return (await self.kube.list(EVENTS, about)).items

        return (await poll(found, f"{key} had no event {reason}"))[0]["message"]

    async def kubectl(self, *arguments) -> subprocess.CompletedProcess:
        return await asyncio.to_thread(
            subprocess.run,
            self.kubectl_command(*arguments),
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )

    def kubectl_command(self, *arguments):
        folder = self.cluster.directory
        options = f"--kubeconfig={folder}/kubeconfig", f"--cache-dir={folder}/kubectl-cache"
        return [str(folder / "bin/kubectl"), *options, *arguments]

    def steps(self, key) -> list[str]:
        described = (self.describe(pod) for pod in self.history[key])
        return [step for step, _ in itertools.groupby(described)]

    @staticmethod
    def describe(pod) -> str:
        if pod is None:
            return "gone"
        words = [pod.status.phase]
        for state in (each.state for each in pod.status.container_statuses[:1]):
            if state.terminated:
                words.append(f"exit={state.terminated.exit_code}")
            elif state.waiting:
                words.append(state.waiting.reason)
        if pod.ready:
            words.append("Ready")
        if pod.deleting:
            words.append("deleting")
        return " ".join(words)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def bench():
    async with local_cluster(images=IMAGES) as cluster:
        bench = Bench(cluster)
        watching = asyncio.create_task(bench.informer.run())
        yield bench
        watching.cancel()
        with suppress(asyncio.CancelledError):
            await watching
