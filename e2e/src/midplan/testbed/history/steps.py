"""The part of a history that belongs to one step, and simple questions about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from midplan.testbed.history.entries import (
    Aimed,
    Busy,
    Entry,
    FaultEnded,
    Kind,
    PodChanged,
    Settled,
    StepBegan,
    first_of,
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
    timeline: Sequence[Entry]
    start: int
    """The step's place in the whole timeline."""

    @property
    def name(self) -> str:
        return self.began.name

    @property
    def earlier(self) -> Sequence[Entry]:
        return self.timeline[: self.start]

    @cached_property
    def done(self) -> Entry | None:
        """The entry with which the step's sign began to hold, if it still held at the end."""
        return self._if_last("ready", "not-ready")

    @cached_property
    def gave_up(self) -> Entry | None:
        return None if self.done else self._if_last("gave-up", "tried-again")

    @cached_property
    def settled(self) -> Settled | None:
        return latest(self.entries, Settled)

    @cached_property
    def busy(self) -> list[Busy]:
        return select(self.entries, Busy)

    @property
    def before_fault(self) -> Sequence[Entry]:
        """Every entry of the history up to the injection."""
        return self.timeline[: self.start + len(self.entries) - len(self.since("injected"))]

    @property
    def healed(self) -> bool:
        """Whether the fault ended with its victim still running."""
        return any(each.spared for each in select(self.entries, FaultEnded))

    @cached_property
    def victim(self) -> PodChanged | None:
        """The last that was seen of the worker that the fault was aimed at."""
        aimed = latest(self.entries, Aimed)
        changes = select([*self.earlier, *self.entries], PodChanged)
        return next((pod for pod in reversed(changes) if aimed and pod.uid == aimed.uid), None)

    @cached_property
    def new_runs(self) -> list[PodChanged]:
        """The first entry of each run of a worker that began in this step."""
        old = {pod.uid for pod in select(self.earlier, PodChanged)}
        first: dict[str, PodChanged] = {}
        for pod in select(self.entries, PodChanged):
            if pod.uid not in old:
                first.setdefault(pod.uid, pod)
        return list(first.values())

    @cached_property
    def started_by_operator(self) -> list[PodChanged]:
        """The new runs, less those that Kubernetes started to keep a pod running."""
        return [
            pod
            for pod in self.new_runs
            if pod.uid == pod_of(pod.uid) and pod.owner not in KEEP_PODS_RUNNING
        ]

    def first(self, kind: Kind) -> Entry | None:
        return self._firsts.get(kind)

    def after(self, entry: Entry | None) -> Sequence[Entry]:
        return self.entries[self._places[id(entry)] + 1 :] if entry else ()

    def since(self, kind: Kind) -> Sequence[Entry]:
        """Returns the entries that follow the first one of this kind."""
        return self.after(self.first(kind))

    def follows(self, entry: Entry | None, kind: Kind) -> bool:
        """Returns whether the entry is among those `since` that kind."""
        first = self.first(kind)
        return bool(entry and first and self._places[id(entry)] > self._places[id(first)])

    def seconds_until(self, entry: Entry) -> float:
        """Counts from the injection, or from the step's start if it had none."""
        return entry.t - (self.first("injected") or self.began).t

    @cached_property
    def _firsts(self) -> dict[Kind, Entry]:
        return {entry.kind: entry for entry in reversed(self.entries)}

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(entry): place for place, entry in enumerate(self.entries)}

    def _if_last(self, wanted: Kind, opposite: Kind) -> Entry | None:
        last = first_of(reversed(self.entries), wanted, opposite)
        return last if last and last.kind == wanted else None


def pod_of(run: str) -> str:
    return run.partition("/")[0]


def split_into_steps(entries: Sequence[Entry]) -> list[StepSeen]:
    starts = [index for index, entry in enumerate(entries) if entry.kind == "step"]
    steps = []
    for start, limit in pairwise([*starts, len(entries)]):
        began = entries[start]
        assert isinstance(began, StepBegan)
        end = next((i + 1 for i in range(start, limit) if entries[i].kind == "settled"), limit)
        steps.append(StepSeen(began, entries[start:end], entries, start))
    return steps
