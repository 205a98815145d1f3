"""The part of a history that belongs to one step, and simple questions about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from midplan.testbed.history.entries import (
    Aimed,
    Busy,
    Entry,
    Kind,
    PodChanged,
    Settled,
    StepBegan,
    latest,
    select,
)

KEEP_PODS_RUNNING = ("ReplicaSet", "StatefulSet", "DaemonSet")
"""These kinds replace a pod by themselves, whether or not the operator is wedged."""


@dataclass(frozen=True)
class StepSeen:
    began: StepBegan
    entries: Sequence[Entry]
    """The entries from the step's start until it had settled."""
    earlier: Sequence[Entry]

    @property
    def name(self) -> str:
        return self.began.name

    @property
    def done(self) -> Entry | None:
        """The entry with which the step's sign began to hold, if it still held at the end."""
        return self._if_last("ready", "not-ready")

    @property
    def gave_up(self) -> Entry | None:
        return None if self.done else self._if_last("gave-up", "tried-again")

    @property
    def settled(self) -> Settled | None:
        return latest(self.entries, Settled)

    @property
    def busy(self) -> list[Busy]:
        return select(self.entries, Busy)

    @property
    def before_fault(self) -> list[Entry]:
        """Every entry of the history up to the injection."""
        return [*self.earlier, *self.entries[: len(self.entries) - len(self.since("injected"))]]

    @property
    def victim(self) -> PodChanged | None:
        """The last that was seen of the worker that the fault was aimed at."""
        aimed = latest(self.entries, Aimed)
        changes = select([*self.earlier, *self.entries], PodChanged)
        return next((pod for pod in reversed(changes) if aimed and pod.uid == aimed.uid), None)

    @property
    def new_runs(self) -> list[PodChanged]:
        """The first entry of each run of a worker that began in this step."""
        old = {pod.uid for pod in select(self.earlier, PodChanged)}
        first: dict[str, PodChanged] = {}
        for pod in select(self.entries, PodChanged):
            if pod.uid not in old:
                first.setdefault(pod.uid, pod)
        return list(first.values())

    @property
    def started_by_operator(self) -> list[PodChanged]:
        """The new runs, less those that Kubernetes started to keep a pod running."""
        return [
            pod
            for pod in self.new_runs
            if pod.uid == pod_of(pod.uid) and pod.owner not in KEEP_PODS_RUNNING
        ]

    def first(self, *kinds: Kind) -> Entry | None:
        return next((entry for entry in self.entries if entry.kind in kinds), None)

    def since(self, *kinds: Kind) -> Sequence[Entry]:
        """Returns the entries that follow the first one of these kinds."""
        found = (i for i, entry in enumerate(self.entries) if entry.kind in kinds)
        return self.entries[next(found, len(self.entries)) + 1 :]

    def _if_last(self, wanted: Kind, opposite: Kind) -> Entry | None:
        changes = [entry for entry in self.entries if entry.kind in (wanted, opposite)]
        return changes[-1] if changes and changes[-1].kind == wanted else None


def pod_of(run: str) -> str:
    return run.partition("/")[0]


def split_into_steps(entries: Sequence[Entry]) -> list[StepSeen]:
    starts = [index for index, entry in enumerate(entries) if isinstance(entry, StepBegan)]
    steps = []
    for start, limit in pairwise([*starts, len(entries)]):
        began = entries[start]
        assert isinstance(began, StepBegan)
        end = next((i + 1 for i in range(start, limit) if entries[i].kind == "settled"), limit)
        steps.append(StepSeen(began, entries[start:end], entries[:start]))
    return steps
