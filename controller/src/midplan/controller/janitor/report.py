"""Each decision that the janitor carries out, as an event on the pod and a count."""

from prometheus_client import Counter

from midplan.controller.janitor.rules import MOUNTS_CLAIM, STALE, VAULT_INIT_STUCK, Action, Decision
from midplan.kube import Pod
from midplan.kube.resources import PODS
from midplan.runtime import Manager

EVENT_REASONS = {
    Action.DELETE: "StalePodDeleted",
    Action.FORCE_DELETE: "StalePodForceDeleted",
    Action.RECYCLE: "StuckPodRecycled",
    Action.REFUSE_FORCE_DELETE: "ForceDeleteRefused",
}


class Reporter:
    """A dry run reports under other names, so that nobody takes it for the real thing."""

    def __init__(self, manager: Manager, stuck_reasons: frozenset[str], dry_run: bool) -> None:
        self._events = manager.events
        self._dry_run = dry_run
        actions = Counter(
            "midplan_janitor_actions",
            "Pods that the janitor deleted, recycled or refused to force-delete",
            ["action", "reason"],
            registry=manager.metrics.registry,
        )
        series = [
            (Action.DELETE, STALE),
            (Action.FORCE_DELETE, STALE),
            (Action.REFUSE_FORCE_DELETE, MOUNTS_CLAIM),
            *((Action.RECYCLE, reason) for reason in sorted(stuck_reasons | {VAULT_INIT_STUCK})),
        ]
        self._counts = {
            (action, reason): actions.labels(f"would-{action}" if dry_run else action.value, reason)
            for action, reason in series
        }

    def report(self, pod: Pod, decision: Decision) -> None:
        action, message = decision.action, decision.message
        self._counts[action, decision.reason].inc()
        if self._dry_run:
            self._events.emit(PODS, pod, "JanitorDryRun", f"would {action}: {message}")
        else:
            warning = action is not Action.DELETE
            self._events.emit(PODS, pod, EVENT_REASONS[action], message, warning=warning)
