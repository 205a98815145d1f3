"""Works out a target file's workers and signs from what one run showed. It does no I/O."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from midplan.kube import Json, Pod

_SUCCESS = re.compile(r"ready|available|complete|succe|done|finished", re.IGNORECASE)
_FAILURE = re.compile(r"fail|error", re.IGNORECASE)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT")
_VARIES = re.compile(r"hash|uid|[0-9a-f]{8}-[0-9a-f]{4}-")
_ROLE = re.compile(r"component|role|app")
_STEADY_WORDS = re.compile(r"[A-Za-z][A-Za-z ,'-]+[A-Za-z]")

Path = tuple[str, ...]


@dataclass
class SeenPod:
    """A pod of the observed run. Its times are seconds since the resource was created."""

    pod: Pod
    started: float
    ended: float | None = None
    lines: list[tuple[float, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Fact:
    """Something that a status shows. `sign` says the same as an argument of `kubectl wait`."""

    sign: str
    path: Path = ()
    value: str = ""


@dataclass
class Observation:
    namespace: str
    operator_pods: list[Pod]
    schema: Json
    statuses: list[tuple[float, Json]] = field(default_factory=list)
    pods: dict[str, SeenPod] = field(default_factory=dict)

    def looks_done(self) -> bool:
        return bool(self.pods and self.done())

    def what_is_missing(self) -> str:
        status = self.statuses[-1][1] if self.statuses else None
        if not self.pods:
            return (
                f"the operator started no pod for the resource, whose status is {status}. For a "
                "worker that is always there, write the file by hand: see docs/target-files.md"
            )
        return f"the resource never looked done. Its status is {status}. Raise --wait"

    def done(self) -> tuple[float, Fact] | None:
        """Returns the fact that shows that the work is done, and since when it has held.

        It is the latest fact in the status that names success. If there is none, it is the latest
        that appeared as a pod ended, unless one of those names failure.
        """
        lasting = [(self._since(fact), fact) for fact in _facts(self.statuses[-1][1])]
        started = min((each.started for each in self.pods.values()), default=0)
        good = [(t, fact) for t, fact in lasting if _SUCCESS.match(fact.value) and t > started]
        if not good and (ends := [each.ended for each in self.pods.values() if each.ended]):
            after = [(t, fact) for t, fact in lasting if t >= min(ends) - 1 and t > started]
            good = [] if any(_FAILURE.search(fact.value) for _, fact in after) else after
        return max(good, key=lambda found: found[0], default=None)

    def failed(self, done: Fact) -> str | None:
        """Guesses the `failed` sign, if `done` is a field with a word for success.

        It takes the word for failure from the CRD's enum, or else uses "Failed".
        """
        if not done.path or not _SUCCESS.match(done.value):
            return None
        schema = self.schema
        for step in done.path:
            schema = schema.get("properties", {}).get(step, {})
        values = map(str, schema.get("enum", ["Failed"]))
        return next((_sign(done.path, value) for value in values if _FAILURE.search(value)), None)

    def worker(self, done_at: float) -> SeenPod:
        """Picks the pod that did the work.

        It prefers pods that succeeded by themselves, and then the one that ended nearest to
        `done_at`.
        """

        def rank(each: SeenPod) -> tuple[bool, float]:
            finished = each.pod.status.phase == "Succeeded" and not each.pod.deleting
            return not finished, abs((each.ended or float("inf")) - done_at)

        return min(self.pods.values(), key=rank)

    def selector(self, pod: Pod) -> str:
        """Returns a selector for the pod.

        It is one label that tells the pod from the others if there is such a label, and otherwise
        all the labels that stay the same from run to run.
        """
        everyone = [*self.operator_pods, *(each.pod for each in self.pods.values())]
        others = [each.metadata.labels for each in everyone if each.uid != pod.uid]
        labels = pod.metadata.labels.items()
        steady = [(k, v) for k, v in labels if not _VARIES.search(k + v) and v != pod.key.name]
        telling = [(k, v) for k, v in steady if all(other.get(k) != v for other in others)]
        chosen = sorted(telling, key=lambda label: not _ROLE.search(label[0]))[:1] or steady
        return ",".join(f"{name}={value}" for name, value in chosen)

    def _since(self, fact: Fact) -> float:
        """Returns when the fact last began to hold."""
        since = self.statuses[0][0]
        for (_, before), (t, _) in pairwise(self.statuses):
            if fact not in _facts(before):
                since = t
        return since


def busy_line(worker: SeenPod, done_at: float) -> tuple[float, str] | None:
    """Finds the log line before the worker's longest silence, which is taken to be its work.

    It returns when that line's words were first logged, and the words.
    """
    end = worker.ended or done_at
    times = [t for t, _ in worker.lines if t < end]
    silences = pairwise([*times, end])
    longest = max(silences, key=lambda gap: gap[1] - gap[0], default=None)
    for t, line in reversed(worker.lines):
        if longest and t == longest[0] and (words := _STEADY_WORDS.findall(line)):
            text = max(words, key=len)
            return next(t for t, line in worker.lines if text in line), text
    return None


def _facts(status: Json) -> list[Fact]:
    conditions = status.get("conditions")
    true = [
        Fact(f"condition={each['type']}", value=each["type"])
        for each in (conditions if isinstance(conditions, list) else ())
        if each.get("status") == "True"
    ]
    return [*true, *_leaves(status, ("status",))]


def _leaves(value: Any, path: Path) -> Iterator[Fact]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(value, str | int) and value and not _TIMESTAMP.match(str(value)):
        # A word is probably one of a few states. Anything else may differ in the next run.
        word = isinstance(value, str) and value.isalpha()
        yield Fact(_sign(path, str(value) if word else ""), path, str(value))


def _sign(path: Path, value: str) -> str:
    steps = "".join("." + step.replace(".", "\\.") for step in path)
    sign = f"jsonpath={{{steps}}}"
    return f"{sign}={shlex.quote(value)}" if value else sign
