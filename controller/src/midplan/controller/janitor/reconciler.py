"""Carries out the rules. It reads only caches, so its sole requests are deletes and events."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from midplan.controller.janitor import rules
from midplan.controller.janitor.backoff import OwnerBackoff
from midplan.controller.janitor.report import Reporter
from midplan.controller.janitor.rules import STUCK_REASONS, Action, Decision, Wait
from midplan.kube import Conflict, Key, Node, Pod
from midplan.kube.resources import PODS
from midplan.runtime import Change, Informer, Manager, Result

LONGEST_RECHECK = 30.0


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
        pace = max(options.grace, 1.0)  # no grace must not mean a hot loop
        self._recheck = min(pace, LONGEST_RECHECK)
        # A replacement gets one grace period anyway, so a pause of one would slow nothing.
        self._backoff = OwnerBackoff(first=2 * pace)
        # A refusal, a dry run or a finalizer leaves the pod in place, to be judged again.
        self._done: dict[str, set[Action]] = {}  # by UID, for as long as the pod is cached

    def pod_changed(self, change: Change[Pod]) -> list[Key]:
        if change.new is None:
            assert change.old
            self._done.pop(change.old.uid, None)
            return []
        return [change.key] if self._suspect(change.new) else []

    def node_changed(self, change: Change[Node]) -> list[Key]:
        """A node's return changes the answer for its pods, which may see no event of their own."""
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
        if decision is None or decision.action in self._done.get(pod.uid, ()):
            return None
        if self._protected(pod):  # protection ends with no event on the pod
            return Result(requeue_after=self._recheck)
        if decision.action is Action.RECYCLE:
            return await self._recycle(pod, decision, now)
        await self._carry_out(pod, decision)
        return None

    async def _recycle(self, pod: Pod, decision: Decision, now: float) -> Result | None:
        assert pod.controller
        if pause := self._backoff.remaining(pod.controller.uid, now):
            return Result(requeue_after=pause)
        # Started first: another worker may hold a sibling, and a failed delete may still commit.
        self._backoff.start(pod.controller.uid, now)
        await self._carry_out(pod, decision)
        return None

    async def _carry_out(self, pod: Pod, decision: Decision) -> None:
        deletes = not self._options.dry_run and decision.action is not Action.REFUSE_FORCE_DELETE
        if deletes and not await self._delete(pod, force=decision.action is Action.FORCE_DELETE):
            return
        self._reporter.report(pod, decision)
        if (cached := self._pods.get(pod.key)) and cached.uid == pod.uid:
            self._done.setdefault(pod.uid, set()).add(decision.action)

    async def _delete(self, pod: Pod, *, force: bool) -> bool:
        try:
            return await self._kube.delete(PODS, pod.key, uid=pod.uid, grace=0 if force else None)
        except Conflict:  # a StatefulSet has reused the name, and our cache has yet to hear
            return False

    def _suspect(self, pod: Pod) -> bool:
        return rules.suspect(pod, self._options.stuck_reasons)
