"""A target file's operator, while it runs."""

from contextlib import suppress

from midplan.base.documents import KeyPath
from midplan.base.errors import MidplanError
from midplan.chaos.victim import Missed, Victim
from midplan.cluster.tools import ToolFailed
from midplan.kube import Json, Pod, Resource
from midplan.runtime import Change
from midplan.testbed.external.endpoints import Endpoints
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.external.startup import OperatorPods
from midplan.testbed.history.entries import MetricsSampled, latest
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage.pods import Exits, describe_crash_loops, is_running, restarts
from midplan.testbed.trial.operator import Operator
from midplan.testbed.workload import Step


class ExternalOperator(Operator):
    sandbox: ExternalSandbox

    def __init__(self, sandbox: ExternalSandbox, timeline: Timeline) -> None:
        self.sandbox, self.workload = sandbox, sandbox.file.workload
        self._keys, self._timeline = sandbox.file.keys, timeline
        self._own = OperatorPods(sandbox)
        self._endpoints = Endpoints(sandbox, self._own)
        self._exits = Exits(timeline)

    async def start(self) -> None:
        """Waits for the operator to start, or raises Missed."""
        await self._own.await_start()
        if self._keys.metrics:
            await self._endpoints.await_metrics()
        await self.sandbox.make_namespaces()
        self.sandbox.on_pod_change(self._pod_changed)

    def pods(self) -> list[Pod]:
        return self._own.now()

    async def controller(self) -> Pod:
        return self._own.only_pod()

    async def resource_of(self, step: Step, manifest: Json) -> Resource:
        return await self._own.await_kind(step.key, manifest)

    def mistake(self, key: KeyPath, problem: str) -> MidplanError:
        return self.sandbox.file.document.error(key, problem)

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
        if not timeline.last("pod", "injected", "settled"):
            await self._own.raise_if_exited()
        if not (self._keys.metrics or timeline.last("overdue")):
            return
        with suppress(MidplanError):  # An operator that was killed does not answer for a while.
            sample, last = await self._endpoints.sample(), latest(timeline.entries, MetricsSampled)
            if sample and not (last and last.data == sample.data):
                timeline.add(sample)

    async def stack(self) -> str:
        return await self._endpoints.stack()

    def lacks_a_worker(self) -> bool:
        return bool(self._keys.workers) and not self._timeline.last(
            "busy" if self._keys.busy else "pod"
        )

    async def describe(self) -> str:
        sandbox, busy = self.sandbox, self.workload.busy
        seen = await sandbox.describe()
        if not self._own.at_start and (loops := await describe_crash_loops(sandbox.cluster)):
            seen += f"\nThe operator may be among the pods that are crash-looping:\n{loops}"
        if not (self._keys.workers and self.lacks_a_worker()):
            return seen.strip()
        if busy and self._timeline.last("pod"):
            meaning = busy.sign.text if busy.sign else f"its log has {busy.log!r}"
            return f"no worker was seen busy, where busy means that {meaning}. {seen}"
        there = (pod for each in sandbox.informers for pod in each.values())
        others = [
            p
            for p in there
            if p.key.namespace == sandbox.workers_namespace and p not in self.pods()
        ]
        labels = "; ".join(f"{pod.key.name} has {pod.metadata.labels}" for pod in others[:3])
        seen = "\n".join(filter(None, [labels, seen.strip()]))
        seen = seen or "Is the operator installed, and running? midplan did not start it"
        selector = self._keys.workers.selector
        return f"no pod in {sandbox.workers_namespace} matches the selector {selector}. {seen}"

    def _pod_changed(self, change: Change[Pod]) -> None:
        if any(own.key == change.key for own in self._own.at_start):
            self._exits.changed(change)
            if change.old and change.new and restarts(change.new) > restarts(change.old):
                self._timeline.note("queue", "restarted", "the operator was restarted")
