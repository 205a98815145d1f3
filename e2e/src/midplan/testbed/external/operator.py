"""A target file's operator, while it runs."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from midplan.base.documents import KeyPath
from midplan.base.errors import MidplanError
from midplan.chaos.victim import Missed, Victim
from midplan.cluster.discovery import APIResource, find_kind
from midplan.cluster.interface import Unsupported
from midplan.cluster.tools import ToolFailed
from midplan.kube import Json, Key, Pod, Resource
from midplan.runtime import Change
from midplan.testbed.external.endpoints import fetch_from_ports, parked_goroutine
from midplan.testbed.external.leader import find_leader
from midplan.testbed.external.metrics import sample_of
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.external.startup import why_cannot_start
from midplan.testbed.history.entries import MetricsSampled, latest
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage import WaitTimeout
from midplan.testbed.stage.pods import (
    Exits,
    describe,
    describe_crash_loops,
    failed_to_start,
    is_running,
    restarts,
)
from midplan.testbed.trial.operator import Operator
from midplan.testbed.workload import Step
from midplan.testbed.workload.objects import moved

T = TypeVar("T")


class ExternalOperator(Operator):
    sandbox: ExternalSandbox

    def __init__(self, sandbox: ExternalSandbox, timeline: Timeline) -> None:
        self.sandbox, self.workload = sandbox, sandbox.file.workload
        self._keys, self._timeline = sandbox.file.keys, timeline
        self.shared, self._exits = sandbox.file.shares_operator, Exits(timeline)
        self._at_start: dict[Key, Pod] = {}
        """The operator's own pods, as they were once it had started."""
        self._token = ""

    async def start(self) -> None:
        """Waits for the operator to start, or raises Missed."""
        if self.sandbox.file.starts_operator or self._keys.operator:
            if not (pods := await self._wait(self._ready_pods)):
                raise self._too_late(await self._why_not_started())
            self._at_start = {pod.key: pod for pod in pods}
        if metrics := self._keys.metrics:
            if metrics.scheme == "https":
                self._token = await self.sandbox.metrics_token(metrics.path)
            await self._await_metrics()
        await self.sandbox.make_namespaces()
        self.sandbox.on_pod_change(self._pod_changed)

    def pods(self) -> list[Pod]:
        """A pod that has taken the place of one of the operator's is the operator's too."""
        owners = {pod.controller.uid for pod in self._at_start.values() if pod.controller}
        return [
            pod
            for pod in self.sandbox.watched()
            if pod.key in self._at_start or (pod.controller and pod.controller.uid in owners)
        ]

    async def controller(self) -> Pod:
        """Among replicas it is the leader, which may take a moment to be elected."""
        owners = {(pod.controller or pod).uid for pod in self._at_start.values()}
        if len(owners) != 1:
            raise Unsupported(
                f"{len(self._at_start)} pods could be the operator, and this needs one, or "
                "replicas of one. Give its labels under the file's operator key"
            )
        with suppress(WaitTimeout):
            return await self.sandbox.stage.eventually("a leader", self._leader, self._keys.bound)
        raise Unsupported(
            "no one replica of the operator holds a Lease in its namespace, so none is known to "
            "be the leader. Run one replica"
        )

    async def resource_of(self, step: Step, manifest: Json) -> Resource:
        """Waits for the kind, since an operator may install its own CRD after it has started."""
        lack = f"the cluster has no kind {manifest['kind']} in {manifest['apiVersion']}"

        async def served() -> APIResource | None:
            found = await find_kind(self.sandbox.kube, manifest["apiVersion"], manifest["kind"])
            if not found and not self._at_start:
                raise self.mistake(step.key, f"{lack}. Is a CRD missing?")
            return found

        if not (found := await self._wait(served)):
            raise self._too_late(f"{lack}. List its CRD under install or manifests")
        if not found.namespaced:
            problem = "is cluster-scoped, and an experiment keeps to a namespace. Use another kind"
            raise self.mistake(step.key, f"{found.resource.kind} {problem}")
        return found.resource

    def mistake(self, key: KeyPath, problem: str) -> MidplanError:
        return self.sandbox.file.document.error(key, problem)

    def refuse_a_blind_kill(self, pod: Pod) -> None:
        if doubt := self.sandbox.doubt_about(pod):
            raise Unsupported(f"the file's operator key must name a container: {doubt}")

    async def make_room(self) -> None:
        sandbox = self.sandbox
        if pods := [pod for pod in sandbox.workers() if is_running(pod) and pod.controller]:
            await sandbox.replace_pods(pods, self._keys.wait)
            if sandbox.installation:
                await sandbox.installation.await_ready()

    async def prepare(self, step: Step) -> None:
        if step is self.workload.steps[0]:
            await self.sandbox.set_up()

    async def hang(self, victim: Victim) -> str:
        cluster, pod, hang = self.sandbox.cluster, victim.pod, self._keys.hang
        if not (hang and hang.exec):
            return "the file's patch for a hang is in force"
        container = pod.status.container_statuses[0].name
        place = "--namespace", pod.key.namespace, pod.key.name, "--container", container
        try:
            await cluster.tools().run(
                *await cluster.kubectl_command("exec", *place, "--", *hang.exec)
            )
        except ToolFailed as error:
            raise Missed(f"the file's command for a hang failed: {error}") from None
        return "the file's command for a hang has run in the pod"

    async def sample(self) -> None:
        """With no `metrics` key, the gauge is looked for only once the operator is overdue."""
        timeline = self._timeline
        for doubt in filter(None, map(self.sandbox.doubt_about, self.sandbox.workers())):
            raise self.mistake(("workers",), doubt)
        if not timeline.last("pod", "injected", "settled"):
            await self._raise_if_exited(self.pods())
        if not (self._keys.metrics or timeline.last("overdue")):
            return
        with suppress(MidplanError):  # An operator that was killed does not answer for a while.
            sample, last = await self._read_metrics(), latest(timeline.entries, MetricsSampled)
            if sample and not (last and last.data == sample.data):
                timeline.add(sample)

    async def stack(self) -> str:
        path = "/debug/pprof/goroutine?debug=2"
        dumps = await fetch_from_ports(self.sandbox, await self._leader(), path, self._keys.pprof)
        return next(filter(None, map(parked_goroutine, dumps)), "")

    def lacks_a_worker(self) -> bool:
        return bool(self._keys.workers) and not self._timeline.last(
            "busy" if self._keys.busy else "pod"
        )

    async def describe(self) -> str:
        sandbox, busy = self.sandbox, self.workload.busy
        seen = await sandbox.describe()
        if not self._at_start and (loops := await describe_crash_loops(sandbox.cluster)):
            seen += f"\nThe operator may be among the pods that are crash-looping:\n{loops}"
        if not (self._keys.workers and self.lacks_a_worker()):
            return seen.strip()
        if busy and self._timeline.last("pod"):
            meaning = busy.sign.text if busy.sign else f"its log has {busy.log!r}"
            return f"no worker was seen busy, where busy means that {meaning}. {seen}"
        there = (pod for pod in sandbox.watched() if pod.key.namespace == sandbox.workers_namespace)
        others = [pod for pod in there if pod.key not in self._at_start]
        labels = "; ".join(f"{pod.key.name} has {pod.metadata.labels}" for pod in others[:3])
        seen = "\n".join(filter(None, [labels, seen.strip()]))
        seen = seen or "Is the operator installed, and running? midplan did not start it"
        selector = self._keys.workers.selector
        return f"no pod in {sandbox.workers_namespace} matches the selector {selector}. {seen}"

    async def _leader(self) -> Pod | None:
        return await find_leader(self.sandbox.kube, [p for p in self.pods() if not p.deleting])

    async def _wait(self, probe: Callable[[], Awaitable[T | None]]) -> T | None:
        """Polls `probe` while the operator runs. It returns None once the file's `wait` is over."""

        async def look() -> T | None:
            await self._raise_if_exited(self.pods())
            return await probe()

        with suppress(WaitTimeout):
            return await self.sandbox.stage.eventually("the target", look, self._keys.wait)
        return None

    def _too_late(self, why: str) -> Missed:
        return Missed(f"after a wait of {self._keys.wait * self.sandbox.stage.scale:g}s, {why}")

    async def _ready_pods(self) -> list[Pod] | None:
        pods = self.sandbox.operator_pods()
        if self.sandbox.file.starts_operator and not self.sandbox.installation:
            await self._raise_if_exited(pods)
            objects = [moved(each, self.sandbox.namespace) for each in self.sandbox.file.manifests]
            if why := await why_cannot_start(self.sandbox.stage, pods, objects):
                raise Missed(why)
        return pods if all(pod.ready for pod in pods) else None

    async def _why_not_started(self) -> str:
        sandbox, keys = self.sandbox, self._keys
        if pods := sandbox.operator_pods():
            unready = min(pods, key=lambda pod: pod.ready)
            return f"the operator is not ready: {await describe(sandbox.cluster, [unready])}"
        if keys.operator:
            return f"no pod matches the operator's selector {keys.operator.selector}"
        if keys.workers and sandbox.all_pods():
            return f"every pod matches {keys.workers.selector}. Select the workers alone"
        return "the operator has no pod. Check its manifests"

    async def _raise_if_exited(self, pods: list[Pod]) -> None:
        before = {pod.uid: restarts(pod) for pod in self._at_start.values()}
        for pod in pods:
            restarted = restarts(pod) > before.get(pod.uid, 0) and not failed_to_start(pod)
            if restarted or pod.status.phase == "Failed":
                seen = await describe(self.sandbox.cluster, [pod])
                raise Missed(f"the operator exited before there was work to disturb: {seen}")

    async def _await_metrics(self) -> None:
        async def answer() -> MetricsSampled | None:
            with suppress(MidplanError):
                return await self._read_metrics()
            return None

        await self.controller()  # Without a leader, waiting would not help.
        if not await self._wait(answer):
            try:
                await self._read_metrics()
            except MidplanError as error:
                raise self._too_late(f"the operator's metrics cannot be read: {error}") from None

    async def _read_metrics(self) -> MetricsSampled | None:
        cluster, metrics, pod = self.sandbox.cluster, self._keys.metrics, await self._leader()
        if not metrics:
            text = "\n".join(await fetch_from_ports(self.sandbox, pod, "/metrics"))
        elif not pod:
            raise MidplanError("the operator has no leader")
        elif self._token:
            text = await cluster.fetch_with_token(pod, metrics.port, metrics.path, self._token)
        else:
            text = await cluster.fetch(pod, metrics.port, metrics.path)
        return sample_of(text, metrics, self.sandbox.file.resource["kind"])

    def _pod_changed(self, change: Change[Pod]) -> None:
        if self.shared and not change.old and change.new in self.pods():
            self._timeline.note("queue", "replaced", "the operator has a new pod")
        if change.key in self._at_start:
            self._exits.changed(change)
            if change.old and change.new and restarts(change.new) > restarts(change.old):
                self._timeline.note("queue", "restarted", "the operator was restarted")
