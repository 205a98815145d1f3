"""Turns what the API server, the witness and the metrics show into one object's timeline."""

from contextlib import suppress
from typing import Any

from midplan.base.errors import MidplanError
from midplan.chaos.witness import Visit
from midplan.controller.manifests import LABELS, NAME
from midplan.controller.terraform.prerequisites.backend import lock_in
from midplan.controller.terraform.resource.status import Terraform
from midplan.kube import Json, Pod
from midplan.runtime import Change
from midplan.testbed.history.entries import (
    CallFailed,
    CallSampled,
    Condition,
    Entry,
    EventSeen,
    Kind,
    LockChanged,
    MetricsSampled,
    StateSaved,
    StatusChanged,
    WitnessVisited,
)
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.reference.sandbox import ReferenceSandbox
from midplan.testbed.stage.pods import Exits

_METRICS = {
    "longest": "workqueue_longest_running_processor_seconds",
    "depth": "workqueue_depth",
    "errors": "controller_runtime_reconcile_errors_total",
    "retries": "workqueue_retries_total",
    "started": "process_start_time_seconds",
}


class Observer:
    def __init__(self, sandbox: ReferenceSandbox, name: str, timeline: Timeline) -> None:
        self._sandbox = sandbox
        self._name = name
        self._timeline = timeline
        self._exits = Exits(timeline)
        self._previous: dict[Kind, dict[str, Any]] = {
            "lock": {"id": "", "owner": "", "operation": ""}
        }
        sandbox.terraforms.on_change(self._terraform)
        sandbox.pods.on_change(self._pod)
        sandbox.leases.on_change(self._lease)
        sandbox.states.on_change(self._state)
        sandbox.events.on_change(self._event)

    def visit(self, visit: Visit) -> None:
        doing = "side effect" if visit.gate == "apply" else visit.gate
        state = {"open": "held" if visit.held else "begun"}.get(visit.outcome, visit.outcome)
        self._timeline.add(
            WitnessVisited(
                text=f"{doing} {state}",
                number=visit.number,
                gate=visit.gate,
                outcome=visit.outcome,
                world=visit.world,
                resource=visit.resource,
            )
        )

    async def sample(self, controller: Pod) -> None:
        """Records the controller's call and metrics."""
        with suppress(MidplanError):  # A controller that was killed does not answer for a while.
            key = str(self._sandbox.key(self._name))
            calls = await self._sandbox.reconciles(controller)
            self._worker(next((each for each in calls if each["key"] == key), {}))
            metrics = await self._sandbox.metrics(controller)
            self._metrics({short: metrics.get(name, 0) for short, name in _METRICS.items()})

    def _worker(self, worker: Json) -> None:
        call, channel = worker.get("call"), worker.get("channel")
        text = f"{call}, channel {channel}" if channel else call or "no call"
        stack = worker.get("stack", []) if call else []
        self._add_if_new(CallSampled(text=text, call=call, channel=channel, stack=stack))

    def _metrics(self, now: dict[str, float]) -> None:
        before = self._previous.get("metrics", {"errors": 0, "retries": 0})
        if now["errors"] > before["errors"] and now["retries"] > before["retries"]:
            self._timeline.note(
                "queue", "requeued", "the reconcile failed, and its key was requeued"
            )
        text = f"longest running {now['longest']:.0f}s, depth {now['depth']:.0f}"
        self._add_if_new(MetricsSampled.model_validate({"text": text, **now}))

    def _terraform(self, change: Change[Terraform]) -> None:
        old, tf = change.old, change.new
        if tf is None or change.key.name != self._name:
            return
        approval = tf.spec.approve_plan
        if old and approval != old.spec.approve_plan and approval.startswith("plan-"):
            self._timeline.note("fault", "approved", f"approved {approval}")
        if old and old.status == tf.status:
            return
        ready, status = tf.status.condition("Ready"), tf.status
        text = (
            f"Ready={ready.status} {ready.reason}: {ready.message}"
            if ready
            else "no conditions yet"
        )
        self._add_if_new(
            StatusChanged(
                text=text,
                generation=tf.metadata.generation,
                observed_generation=status.observed_generation,
                conditions=[Condition(**condition.wire()) for condition in status.conditions],
                lock_owners=[call.lock_owner for call in status.calls],
            )
        )
        failures = old.status.reconciliation_failures if old else 0
        if ready and status.reconciliation_failures > failures:
            self._timeline.add(CallFailed(text=ready.message, reason=ready.reason))

    def _pod(self, change: Change[Pod]) -> None:
        pod = change.new or change.old
        if pod and LABELS.items() <= pod.metadata.labels.items():
            self._exits.changed(change)

    def _lease(self, change: Change[Json]) -> None:
        if change.key == self._sandbox.lease(self._name):
            lock = lock_in(change.new)
            text = f"held for {lock.operation.removeprefix('OperationType')}" if lock else "free"
            fields = {name: getattr(lock, name, "") for name in ("id", "owner", "operation")}
            self._add_if_new(LockChanged.model_validate({"text": text, **fields}))
        elif change.key.name.startswith(NAME) and change.old and change.new:
            old, new = (lease["spec"].get("holderIdentity") for lease in (change.old, change.new))
            # The old leader's calls ended with its process, and the new leader queues every object.
            if new and new != old:
                self._timeline.add(CallFailed(text="a new leader took over", reason="NewLeader"))
                self._timeline.note("queue", "requeued", "the new leader queued every object")

    def _state(self, change: Change[list[str]]) -> None:
        if change.new and change.key.name == f"tfstate-default-{self._name}":
            self._add_if_new(StateSaved(text="the state was saved", resources=change.new))

    def _event(self, change: Change[Json]) -> None:
        if (event := change.new) and event["involvedObject"].get("name") == self._name:
            text = f"event {event['reason']}: {event['message']}"
            self._timeline.add(EventSeen(text=text, reason=event["reason"]))

    def _add_if_new(self, entry: Entry) -> None:
        if self._previous.get(entry.kind) != (data := entry.data):
            self._previous[entry.kind] = data
            self._timeline.add(entry)
