"""The janitor's reconciler, which carries out the decisions of `rules`.

It reads only from caches, so its only API requests are deletes and Events.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import Counter

from midplan.controller.janitor import rules
from midplan.controller.janitor.rules import (
    MOUNTS_CLAIM,
    STALE,
    STUCK_REASONS,
    VAULT_INIT_STUCK,
    Action,
    Decision,
    Wait,
)
from midplan.kube import Conflict, Key, Node, Pod
from midplan.kube.resources import PODS
from midplan.runtime import Change, Informer, Manager, Result

LONGEST_RECHECK = 30.0

LONGEST_PAUSE = 3600.0
MAX_OWNERS = 4096

EVENT_REASONS = {
    Action.DELETE: "StalePodDeleted",
    Action.FORCE_DELETE: "StalePodForceDeleted",
    Action.RECYCLE: "StuckPodRecycled",
    Action.REFUSE_FORCE_DELETE: "ForceDeleteRefused",
}


@dataclass(frozen=True)
class JanitorOptions:
    grace: float = 300
    dry_run: bool = False
    stuck_reasons: frozenset[str] = STUCK_REASONS


class Janitor:
    def __init__(
        self,
        manager: Manager,
        pods: Informer[Pod],
        nodes: Informer[Node],
        options: JanitorOptions,
        protected: Callable[[Pod], bool],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._kube = manager.kube
        self._pods = pods
        self._nodes = nodes
        self._options = options
        self._protected = protected
        self._clock = clock
        self._reporter = Reporter(manager, options.stuck_reasons, options.dry_run)
        # The floor of one second keeps a grace period of 0 from causing a hot loop.
        interval = max(options.grace, 1.0)
        self._recheck = min(interval, LONGEST_RECHECK)
        # The first pause is two grace periods, because a replacement pod gets one anyway.
        self._backoff = OwnerBackoff(first=2 * interval)
        # A refusal, a dry run or a finalizer leaves the pod in place, and it is reconciled again.
        # This maps each cached pod's UID to the actions already taken, so that none is repeated.
        self._actions_taken: dict[str, set[Action]] = {}

    def pod_changed(self, change: Change[Pod]) -> list[Key]:
        if change.new is None:
            assert change.old
            self._actions_taken.pop(change.old.uid, None)
            return []
        return [change.key] if self._suspect(change.new) else []

    def node_changed(self, change: Change[Node]) -> list[Key]:
        """Queues the pods of a node that has become available, since they may get no event."""
        if change.initial or rules.available(change.old) or not rules.available(change.new):
            return []
        on_node = (pod for pod in self._pods.values() if pod.spec.node_name == change.key.name)
        return [pod.key for pod in on_node if self._suspect(pod)]

    async def reconcile(self, key: Key) -> Result | None:
        if (pod := self._pods.get(key)) is None:
            return None
        node, now = self._nodes.get(Key("", pod.spec.node_name)), self._clock()
        decision = rules.decide(pod, node, now, self._options.grace, self._options.stuck_reasons)
        if isinstance(decision, Wait):
            return Result(requeue_after=decision.seconds)
        if decision is None or decision.action in self._actions_taken.get(pod.uid, ()):
            return None
        # No pod event marks the end of protection, so the janitor has to check again.
        if self._protected(pod):
            return Result(requeue_after=self._recheck)
        if decision.action is Action.RECYCLE:
            return await self._recycle(pod, decision, now)
        await self._carry_out(pod, decision)
        return None

    async def _recycle(self, pod: Pod, decision: Decision, now: float) -> Result | None:
        assert pod.controller
        if pause := self._backoff.remaining(pod.controller.uid, now):
            return Result(requeue_after=pause)
        # The pause starts before the delete. Another worker may be reconciling a pod of the same
        # owner, and a delete that reports failure may still take effect.
        self._backoff.start(pod.controller.uid, now)
        await self._carry_out(pod, decision)
        return None

    async def _carry_out(self, pod: Pod, decision: Decision) -> None:
        deletes = not self._options.dry_run and decision.action is not Action.REFUSE_FORCE_DELETE
        if deletes and not await self._delete(pod, force=decision.action is Action.FORCE_DELETE):
            return
        self._reporter.report(pod, decision)
        if (cached := self._pods.get(pod.key)) and cached.uid == pod.uid:
            self._actions_taken.setdefault(pod.uid, set()).add(decision.action)

    async def _delete(self, pod: Pod, *, force: bool) -> bool:
        try:
            return await self._kube.delete(PODS, pod.key, uid=pod.uid, grace=0 if force else None)
        except Conflict:
            # A StatefulSet has reused the pod's name, and the cache has not seen the new pod yet.
            return False

    def _suspect(self, pod: Pod) -> bool:
        return rules.suspect(pod, self._options.stuck_reasons)


class _Pause(NamedTuple):
    seconds: float
    ends: float


class OwnerBackoff:
    """Limits how often the pods of one owner are recycled.

    The count belongs to the owner, because each recycled pod comes back as a new object. The pause
    doubles with each recycling, and starts over once the owner has needed none for a long time.
    """

    def __init__(self, first: float) -> None:
        self._first = first
        self._longest = max(first, LONGEST_PAUSE)
        self._pauses: OrderedDict[str, _Pause] = OrderedDict()

    def remaining(self, owner: str, now: float) -> float:
        pause = self._pauses.get(owner)
        return max(pause.ends - now, 0.0) if pause else 0.0

    def start(self, owner: str, now: float) -> None:
        last = self._pauses.pop(owner, None)
        seconds = self._first
        if last and now < last.ends + self._longest:
            seconds = min(2 * last.seconds, self._longest)
        self._pauses[owner] = _Pause(seconds, now + seconds)
        # The janitor does not watch owners and never sees one deleted, so it drops the oldest
        # entry.
        if len(self._pauses) > MAX_OWNERS:
            self._pauses.popitem(last=False)


class Reporter:
    """Reports each decision that the janitor carries out, as an Event and in a counter.

    A dry run uses other names for both, so that nobody mistakes it for a real deletion.
    """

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
