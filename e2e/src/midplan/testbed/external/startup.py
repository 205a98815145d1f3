"""Waits for another operator to start, and says why if it does not."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from midplan.base.documents import KeyPath
from midplan.chaos.victim import Missed
from midplan.cluster.discovery import APIResource, find_kind
from midplan.cluster.interface import Unsupported
from midplan.kube import Json, Pod, Resource
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.stage import WaitTimeout
from midplan.testbed.stage.pods import describe, restarts

T = TypeVar("T")


class OperatorPods:
    """The operator's own pods, as they were once it had started."""

    def __init__(self, sandbox: ExternalSandbox) -> None:
        self.at_start: list[Pod] = []
        self._sandbox, self._file = sandbox, sandbox.file

    def now(self) -> list[Pod]:
        return [pod for own in self.at_start if (pod := self._sandbox.pod(own.key))]

    def only_pod(self) -> Pod:
        if len(self.at_start) != 1:
            raise Unsupported(
                f"{len(self.at_start)} pods could be the operator, and this needs one. Give its "
                "labels under the file's operator key, and run one replica"
            )
        return self._sandbox.pod(self.at_start[0].key) or self.at_start[0]

    async def await_start(self) -> None:
        """Waits until the operator's pods are ready, or raises Missed."""
        if self._file.starts_operator or self._file.keys.operator:
            self.at_start = await self.wait(self._started, self._why_not_started)

    async def await_kind(self, key: KeyPath, wanted: Json) -> Resource:
        """Waits until the cluster serves a manifest's kind.

        An operator may install its own CRD some time after it has started.
        """
        error = self._file.document.error
        lack = f"the cluster has no kind {wanted['kind']} in {wanted['apiVersion']}"

        async def served() -> APIResource | None:
            await self.raise_if_exited()
            found = await find_kind(self._sandbox.kube, wanted["apiVersion"], wanted["kind"])
            if not found and not self.at_start:
                raise error(key, f"{lack}. Is a CRD missing?")
            return found

        async def why_not() -> str:
            return f"{lack}. List its CRD under install or manifests"

        found = await self.wait(served, why_not)
        if not found.namespaced:
            problem = "is cluster-scoped, and an experiment keeps to a namespace. Use another kind"
            raise error(key, f"{found.resource.kind} {problem}")
        return found.resource

    async def wait(
        self, probe: Callable[[], Awaitable[T | None]], why_not: Callable[[], Awaitable[str]]
    ) -> T:
        """Polls `probe` for as long as the file's `wait`, and then raises Missed with `why_not`."""
        stage, limit = self._sandbox.stage, self._file.keys.wait
        try:
            return await stage.eventually("the target", probe, limit)
        except WaitTimeout:
            raise Missed(f"after a wait of {limit * stage.scale:g}s, {await why_not()}") from None

    async def raise_if_exited(self) -> None:
        before = {pod.uid: restarts(pod) for pod in self.at_start}
        for pod in self.now():
            if restarts(pod) > before.get(pod.uid, 0) or pod.status.phase == "Failed":
                raise await self._exited(pod)

    async def describe_one(self, pods: list[Pod]) -> str:
        """Describes one of the pods, and prefers one that is not ready."""
        return await describe(self._sandbox.cluster, sorted(pods, key=lambda pod: pod.ready)[:1])

    async def _started(self) -> list[Pod] | None:
        pods = self._sandbox.operator_pods()
        fresh = self._file.starts_operator and not self._sandbox.installation
        for pod in pods:
            if fresh and (restarts(pod) or pod.status.phase == "Failed"):
                raise await self._exited(pod)
        return pods if all(pod.ready for pod in pods) else None

    async def _exited(self, pod: Pod) -> Missed:
        seen = await self.describe_one([pod])
        return Missed(f"the operator exited before there was work to disturb: {seen}")

    async def _why_not_started(self) -> str:
        sandbox, keys = self._sandbox, self._file.keys
        if pods := sandbox.operator_pods():
            return f"the operator is not ready: {await self.describe_one(pods)}"
        if keys.operator:
            return f"no pod matches the operator's selector {keys.operator.selector}"
        if keys.workers and sandbox.all_pods():
            return f"every pod matches {keys.workers.selector}. Select the workers alone"
        return "the operator has no pod. Check its manifests"
