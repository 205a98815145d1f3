"""Another operator at work: waiting for it to start and get busy, and looking at it afterwards."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from midplan.base.errors import MidplanError
from midplan.chaos.victim import Missed
from midplan.cluster.interface import Unsupported
from midplan.kube import Json, Pod, Resource, Selection
from midplan.runtime import Change, Informer
from midplan.runtime.conditions import REQUESTED_AT
from midplan.testbed.external.evidence import Evidence
from midplan.testbed.external.site import Site
from midplan.testbed.pods import Exits, describe, describe_crash_loops, read_log, restarts, state
from midplan.testbed.scrape import parse_metrics
from midplan.testbed.stage import GaveUp
from midplan.testbed.target import Scene, Subject
from midplan.testbed.timers import Timers

T = TypeVar("T")
_LOG_PERIOD = 0.2


class Operator(Subject):
    """`start` comes first, and `resources` must then be kept running."""

    resources: Informer[Json]
    _evidence: Evidence

    def __init__(self, site: Site, scene: Scene) -> None:
        self._site, self._scene, self._keys = site, scene, site.file.keys
        self._own: list[Pod] = []
        self._victim: Pod | None = None
        self._alive = True
        self._exits = Exits(scene.timeline)

    async def start(self) -> None:
        """Waits for the operator, and creates the resource. Raises Missed."""
        site, keys = self._site, self._keys
        if site.file.starts_operator:
            self._own = await self._wait(self._started, self._why_not_started)
        if keys.metrics:
            await self._wait(self._metrics_answer, self._why_no_metrics)
        resource = await self._kind()
        created = await site.create(resource)
        self._evidence = Evidence(
            self._scene.timeline,
            self._scene.fault,
            keys.busy,
            keys.done,
            created["metadata"]["uid"],
        )
        only = Selection(site.namespace, fields=f"metadata.name={site.key.name}")
        self.resources = Informer(site.kube, resource, dict, only)
        self.resources.on_change(self._evidence.resource)
        site.pods.on_change(self._pod_changed)

    async def busy_worker(self) -> Pod:
        self._victim = await self._wait(self._busy, self._why_not_busy)
        self._evidence.aim(self._victim, self._site.workers())
        return self._victim

    async def controller(self) -> Pod:
        if len(self._own) != 1:
            raise Unsupported(f"{len(self._own)} pods could be the operator, and it needs one")
        return self._site.pods.get(self._own[0].key) or self._own[0]

    async def nudge(self) -> None:
        self._evidence.doubt_wedge()
        patch = {"metadata": {"annotations": {REQUESTED_AT: secrets.token_hex(4)}}}
        if self.resources.get(self._site.key):
            await self._site.kube.patch(self.resources.resource, self._site.key, patch)

    def still_busy(self) -> bool:
        resource, keys = self.resources.get(self._site.key) or {}, self._keys
        busy = bool(keys.busy.log) or keys.busy.holds(resource)
        return busy and self._alive and not self._scene.timeline.last("ready")

    async def sample(self) -> None:
        if self._keys.metrics:
            with suppress(MidplanError):  # an operator that was killed answers nothing for a while
                self._evidence.errors(await self._errors())
        if self._victim and not self._evidence.struck:
            self._alive = await self._site.cluster.process_state(self._victim) == "running"

    async def follow(self) -> None:
        while True:
            await self._read_logs()
            await asyncio.sleep(_LOG_PERIOD)

    async def conclude(self) -> None:
        await self._read_logs()
        self._evidence.conclude(skipping_allowed="skipped-work" in self._keys.allow)

    async def leftovers(self) -> list[str]:
        if "leftover-pods" in self._keys.allow:
            return []
        usual = self._scene.unharmed.leftovers if self._scene.unharmed else 0

        async def tidy() -> bool:
            return len(left_behind(self._site.workers())) <= usual

        with suppress(GaveUp):
            await self._site.stage.eventually("tidiness", tidy, min(self._keys.bound, Timers.tidy))
        return [f"{pod.metadata.name} ({state(pod)})" for pod in left_behind(self._site.workers())]

    async def describe_pods(self) -> str:
        """The operator's own come first."""
        pods = sorted(self._site.pods.values(), key=self._site.is_worker)
        found = await describe(self._site.cluster, pods)
        if not self._site.file.starts_operator and (
            loops := await describe_crash_loops(self._site.cluster)
        ):
            found += f"\nThe operator may be among the pods that are crash-looping:\n{loops}"
        return found.strip()

    async def logs(self) -> dict[str, str]:
        return {pod.metadata.name: await self._log(pod) for pod in self._site.pods.values()}

    def _pod_changed(self, change: Change[Pod]) -> None:
        pod = change.new or change.old
        restarted = change.old and change.new and restarts(change.new) > restarts(change.old)
        if pod and self._site.is_worker(pod):
            self._evidence.worker(change)
        elif any(own.key == change.key for own in self._own):
            self._exits.changed(change)
            if restarted:
                self._evidence.operator_restarted()

    async def _read_logs(self) -> None:
        for pod in self._evidence.logs_to_read():
            if (log := await read_log(self._site.cluster, pod)) is not None:
                self._evidence.log_read(pod, log)

    async def _wait(
        self, probe: Callable[[], Awaitable[T | None]], why_not: Callable[[], Awaitable[str]]
    ) -> T:
        try:
            return await self._site.stage.eventually("the target", probe, self._keys.wait)
        except GaveUp:
            waited = self._keys.wait * self._site.stage.scale
            raise Missed(f"after a wait of {waited:g}s, {await why_not()}") from None

    async def _started(self) -> list[Pod] | None:
        pods = [pod for pod in self._site.pods.values() if not self._site.is_worker(pod)]
        await self._refuse_the_dead(pods)
        return pods if all(pod.ready for pod in pods) else None

    async def _why_not_started(self) -> str:
        if not (pods := self._site.pods.values()):
            return "the operator has no pod. Check its manifests"
        if all(map(self._site.is_worker, pods)):
            return f"every pod matches {self._keys.workers}. Select the workers alone"
        return f"the operator is not ready: {await self._describe(pods)}"

    async def _refuse_the_dead(self, pods: list[Pod]) -> None:
        for pod in pods:
            if restarts(pod) or pod.status.phase == "Failed":
                seen = await self._describe([pod])
                raise Missed(f"the operator exited before there was work to disturb: {seen}")

    async def _errors(self) -> float:
        metrics = self._keys.metrics
        assert metrics
        text = await self._site.cluster.fetch(await self.controller(), metrics.port, metrics.path)
        try:
            # A labelled counter is absent until it is first used.
            return parse_metrics(text).get(metrics.errors, 0.0)
        except (ValueError, IndexError):
            raise MidplanError(f"{metrics.path} is not in Prometheus's text format") from None

    async def _metrics_answer(self) -> bool:
        await self._refuse_the_dead([await self.controller()])
        return not await self._why_no_metrics()

    async def _why_no_metrics(self) -> str:
        try:
            await self._errors()
        except MidplanError as error:
            return f"the operator's metrics cannot be read: {error}"
        return ""

    async def _kind(self) -> Resource:
        """An operator may install its own CRD, some time after it has started."""
        site, wanted = self._site, self._site.file.resource
        lack = f"the cluster has no kind {wanted['kind']} in {wanted['apiVersion']}"

        async def served() -> tuple[Resource, bool] | None:
            await self._refuse_the_dead(self._own_now())
            if not (found := await site.discover(wanted)) and not self._own:
                raise site.file.document.error(("resource",), f"{lack}. Is a CRD missing?")
            return found

        async def why_not() -> str:
            return f"{lack}. List its CRD under manifests"

        resource, namespaced = await self._wait(served, why_not)
        if not namespaced:
            problem = "is cluster-scoped, and an experiment keeps to a namespace. Use another kind"
            raise site.file.document.error(("resource",), f"{resource.kind} {problem}")
        return resource

    async def _busy(self) -> Pod | None:
        await self._refuse_the_dead(self._own_now())
        keys, resource = self._keys, self.resources.get(self._site.key) or {}
        if keys.done.holds(resource):
            raise Missed(f"the resource was done, but {await self._why_not_busy()}")
        live = [pod for pod in self._site.workers() if _is_live(pod)]
        if keys.busy.log:
            busy = [pod for pod in live if await self._logged_busy(pod)]
        else:
            busy = live if keys.busy.holds(resource) else []
        if len(busy) > 1:
            raise Missed(f"{len(busy)} workers are busy, and it takes one. Narrow the selector")
        return busy[0] if busy else None

    async def _why_not_busy(self) -> str:
        site, keys = self._site, self._keys
        if workers := site.workers():
            status = json.dumps((self.resources.get(site.key) or {}).get("status"))[:300]
            seen = await self._describe(workers) if keys.busy.log else f"The status is {status}"
            if own := self._own_now():
                seen += f"\n{await self._describe(own)}"
            return f"no worker was seen busy, where busy means that {keys.busy}. {seen}"
        others = [pod for pod in site.pods.values() if pod.key not in {p.key for p in self._own}]
        labels = "; ".join(f"{p.metadata.name} has {p.metadata.labels}" for p in others[:3])
        found = filter(None, [labels, await self.describe_pods()])
        seen = (
            "\n".join(found) or "Is the operator installed, and running? midplan did not start it"
        )
        return f"no pod in {site.namespace} matches the selector {keys.workers}. {seen}"

    def _own_now(self) -> list[Pod]:
        return [pod for own in self._own if (pod := self._site.pods.get(own.key))]

    async def _logged_busy(self, pod: Pod) -> bool:
        line = self._keys.busy.log
        return bool(line and _is_live(pod) and line in await self._log(pod))

    async def _describe(self, pods: list[Pod]) -> str:
        """One that is not ready, if there is one."""
        return await describe(self._site.cluster, sorted(pods, key=lambda pod: pod.ready)[:1])

    async def _log(self, pod: Pod) -> str:
        return await read_log(self._site.cluster, pod) or ""


def left_behind(workers: list[Pod]) -> list[Pod]:
    """Leaves out the finished pods of a Job that succeeded, which Kubernetes keeps on purpose."""
    owners = (pod.controller for pod in workers if pod.status.phase == "Succeeded")
    jobs = [owner for owner in owners if owner and owner.kind == "Job"]
    return [
        pod
        for pod in workers
        if not pod.deleting
        and not (pod.controller in jobs and pod.status.phase in ("Succeeded", "Failed"))
    ]


def _is_live(pod: Pod) -> bool:
    return not pod.deleting and any(each.state.running for each in pod.status.container_statuses)
