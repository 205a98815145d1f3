"""Finds another operator's worker pods, reads their logs, and counts those left behind."""

from contextlib import AsyncExitStack

from midplan.chaos.victim import Missed
from midplan.cluster.interface import Cluster, SpareNode, Unsupported
from midplan.cluster.placement import new_pods_go_to
from midplan.kube import Key, Pod
from midplan.kube.resources import NAMESPACES
from midplan.testbed.external.evidence import run_of
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.stage.pods import is_running, read_log


class Workers:
    def __init__(self, sandbox: ExternalSandbox) -> None:
        self.placement = AsyncExitStack()
        """While this stack is open, new workers are scheduled on the spare node."""
        self._sandbox = sandbox

    def live(self) -> list[Pod]:
        return [pod for pod in self._sandbox.workers() if is_running(pod) and not pod.deleting]

    async def send_to(self, node: SpareNode) -> None:
        """Schedules new workers on the node.

        A long-lived worker is deleted, so that its owner creates it again there.
        """
        sandbox, namespace = self._sandbox, self._sandbox.workers_namespace
        if not await sandbox.kube.find(NAMESPACES, Key("", namespace)):
            raise Unsupported(f"node-loss needs the namespace {namespace} first. List it in setup")
        await self.placement.enter_async_context(new_pods_go_to(sandbox.kube, namespace, node.name))
        if pods := [pod for pod in self.live() if pod.controller]:
            await sandbox.replace_pods(pods, sandbox.file.keys.wait)
            if sandbox.installation:
                await sandbox.installation.await_ready()


class Logs:
    """Reads pods' logs, and can skip what a long-lived pod logged about earlier work."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._skipped: dict[str, int] = {}

    async def skip_so_far(self, pods: list[Pod]) -> None:
        for pod in pods:
            if (log := await read_log(self._cluster, pod)) is not None:
                self._skipped[run_of(pod)] = len(log)

    async def new(self, pod: Pod) -> str | None:
        log = await read_log(self._cluster, pod)
        return None if log is None else log[self._skipped.get(run_of(pod), 0) :]

    async def has(self, pod: Pod, text: str, times: int = 1) -> bool:
        return (await self.new(pod) or "").count(text) >= times


def at_most_one(pods: list[Pod], state: str) -> Pod | None:
    if len(pods) > 1:
        raise Missed(f"{len(pods)} workers are {state}, and it takes one. Narrow the selector")
    return pods[0] if pods else None


def left_behind(workers: list[Pod]) -> list[Pod]:
    """Returns the workers that remain and are not terminating.

    It leaves out the finished pods of a Job that succeeded, which Kubernetes keeps on purpose.
    """
    owners = (pod.controller for pod in workers if pod.status.phase == "Succeeded")
    jobs = [owner for owner in owners if owner and owner.kind == "Job"]
    return [
        pod
        for pod in workers
        if not pod.deleting
        and not (pod.controller in jobs and pod.status.phase in ("Succeeded", "Failed"))
    ]
