"""Reads an operator's pods: their state, their logs and their metrics."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from midplan.base.errors import MidplanError
from midplan.cluster.interface import Cluster
from midplan.kube import Client, Pod, Selection
from midplan.kube.models import ContainerState
from midplan.kube.resources import PODS
from midplan.kube.transport import Request
from midplan.runtime import Change
from midplan.testbed.history.timeline import Timeline

_LOG_LINES, _LONGEST_LINE = 15, 2000
_LOG_TIMEOUT = 10.0
_LONGEST_SILENCE = 3600.0
_MAX_PODS = 4
_NO_LOG = "unable to retrieve container logs"
"""A kubelet sends this text, with 200 OK, once it has removed the container."""

_LONGEST_ERROR = 16_000
_SEARCHED_CHARACTERS = 1_000_000
_NEW_RECORD = re.compile(
    r"\[?\d{4}[-/]\d\d[-/]\d\d|\{\"|[IWEF]\d{4} |(time|ts|level)=|\[?(DEBUG|INFO|WARN|ERROR)"
)
_TRIAL = re.compile(r"midplan-[a-z-]{1,40}-[0-9a-f]{6}\b")
_ERROR = re.compile(
    r"\b(ERROR|CRITICAL|FATAL)\b|^[EF]\d{4} |^(panic: |Traceback \()"
    r"|\b(level|severity)\"?[:=] ?\"?(error|fatal|panic)"
)
_JSON_ERROR = re.compile(r'"(level|severity)": ?"(error|fatal|panic)"', re.IGNORECASE)


class Exits:
    """Records each exit of a controller's process once, however many pod updates show it."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._known: dict[str, int] = {}

    def changed(self, change: Change[Pod]) -> None:
        if not (old := change.old):
            return
        known = self._known.setdefault(old.uid, _exits(old))
        now = _exits(change.new) if change.new else restarts(old) + 1
        excused = bool(change.new and not change.new.deleting and failed_to_start(change.new))
        for _ in range(known + excused, now):
            how = state(change.new) if change.new else "gone"
            self._timeline.note("queue", "exited", f"the controller {old.metadata.name} is {how}")
        self._known[old.uid] = max(known, now)


def restarts(pod: Pod) -> int:
    return sum(status.restart_count for status in pod.status.container_statuses)


def failed_to_start(pod: Pod) -> bool:
    """Whether a container last ended because its runtime could not start it, which is no exit."""
    ends = (
        each.state.terminated or (each.last_state and each.last_state.terminated)
        for each in pod.status.container_statuses
    )
    return any(end and end.reason == "StartError" for end in ends)


def is_running(pod: Pod) -> bool:
    return any(status.state.running for status in pod.status.container_statuses)


def run_of(pod: Pod) -> str:
    """Returns an ID for one run of the pod's first container. A restart begins another run."""
    count = next((status.restart_count for status in pod.status.container_statuses), 0)
    return f"{pod.uid}/{count}" if count else pod.uid


def short_state(pod: Pod | None) -> str:
    """Returns the state of the pod's first container, in a word or two."""
    if pod is None:
        return "gone"
    first = next((status.state for status in pod.status.container_statuses), ContainerState())
    if first.terminated:
        return f"exited {first.terminated.exit_code}"
    if pod.deleting:
        return "terminating"
    return "running" if first.running else "failed" if pod.status.phase == "Failed" else "pending"


def state(pod: Pod) -> str:
    words: list[str] = ["Terminating" if pod.deleting else pod.status.phase]
    for each in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if waiting := each.state.waiting:
            words.append(": ".join(filter(None, [waiting.reason, waiting.message])))
        elif (ended := each.state.terminated) and ended.exit_code:
            words.append(f"exit code {ended.exit_code}")
    if count := restarts(pod):
        words.append(f"restart count {count}")
    return ", ".join(words)


async def read_log(
    cluster: Cluster, pod: Pod, *, previous: bool = False, within: float = _LOG_TIMEOUT
) -> str | None:
    """Returns the pod's log, or None if it cannot be read.

    The pod may not have started yet, or may have just gone.
    """
    with suppress(MidplanError, TimeoutError):
        async with asyncio.timeout(within):
            if previous:
                name = max(pod.status.container_statuses, key=lambda each: each.restart_count).name
                path = PODS.path(*pod.key, "log")
                log = await cluster.kube.read_text(path, container=name, previous="true")
            else:
                log = await cluster.logs(pod)
            return None if log.startswith(_NO_LOG) else log
    return None


async def follow_log(
    kube: Client, pod: Pod, container: str = "", *, skip: int = 0
) -> AsyncGenerator[bytes, None]:
    """Yields a container's log as it is written, less its first `skip` bytes, until it ends."""
    query = {"container": container or pod.status.container_statuses[0].name, "follow": "true"}
    request = Request("GET", PODS.path(*pod.key, "log"), query, accept="*/*")
    async with kube.transport.open(request, _LONGEST_SILENCE) as response:
        async for chunk in response.content.iter_any():
            if chunk.startswith(_NO_LOG.encode()):
                raise MidplanError(f"the log of {pod.key} has been removed")
            yield chunk[skip:]
            skip = max(skip - len(chunk), 0)


async def describe(cluster: Cluster, pods: Iterable[Pod]) -> str:
    """Describes the first few pods by their state and last log lines.

    For a pod that has restarted, the log is that of the crashed container.
    """
    lines = []
    for pod in list(pods)[:_MAX_PODS]:
        log = await read_log(cluster, pod, previous=True) if restarts(pod) else None
        log = log or await read_log(cluster, pod) or ""
        tail = log.strip().splitlines()[-_LOG_LINES:]
        text, error = "\n".join(line[:_LONGEST_LINE] for line in tail), last_error(log)
        if error not in text:  # The error is shown whole, either in place of the tail or after it.
            text = error if error.endswith(tail[-1]) else f"{text}\nIts last error is:\n{error}"
        ending = f". Its log ends:\n{text}" if text else ", with an empty log"
        lines.append(f"{pod.metadata.name} is {state(pod)}{ending}")
    return "\n".join(lines)


async def describe_crash_loops(cluster: Cluster) -> str:
    """Describes the crash-looping pods of every namespace.

    On a cluster that is not ours, it does not read their logs, which are other people's.
    """
    pods = []
    with suppress(MidplanError):  # The user may not be allowed to list every pod.
        pods = list(map(Pod.model_validate, (await cluster.kube.list(PODS, Selection())).items))
    looping = [pod for pod in pods if restarts(pod) and not pod.ready and not pod.deleting]
    if cluster.name != "existing":
        return await describe(cluster, looping)
    return "\n".join(f"{pod.key} is {state(pod)}" for pod in looping[:_MAX_PODS])


def last_error(log: str) -> str:
    """Returns the last error in a log, with its traceback or stack, or "" if there is none.

    An error of over 16,000 characters loses its middle.
    """
    records = _records(log)
    text = next(("\n".join(each) for each in reversed(records) if _is_error(each[0])), "").strip()
    if len(text) > _LONGEST_ERROR:
        return f"{text[: _LONGEST_ERROR // 2]}\n[...]\n{text[-_LONGEST_ERROR // 2 :]}"
    return text


def without_other_trials(log: str, namespace: str) -> str:
    """Drops what a shared operator has logged about the namespace of another trial."""
    texts = ("\n".join(record) for record in _records(log))
    return "\n".join(text for text in texts if namespace in text or not _TRIAL.search(text))


def _records(log: str) -> list[list[str]]:
    records: list[list[str]] = []
    for line in log[-_SEARCHED_CHARACTERS:].splitlines():
        first = records[-1][0] if records else ""
        # A traceback belongs to the error line above it, and otherwise stands by itself.
        if not records or _NEW_RECORD.match(line) or (_is_error(line) and not _is_error(first)):
            records.append([])
        records[-1].append(line)
    return records


def _is_error(line: str) -> bool:
    """A record in JSON may have its level last, after a whole traceback."""
    return bool(_ERROR.search(line[:300]) or (line[:1] == "{" and _JSON_ERROR.search(line)))


def parse_samples(text: str) -> list[Sample]:
    # Histogram buckets are dropped first, because they are most of the text, and parsing is most of
    # the testbed's own CPU time.
    lines = (line for line in text.splitlines() if "_bucket{" not in line and line[:1] != "#")
    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
    except (ValueError, IndexError):
        raise MidplanError("the answer is not in Prometheus's text format") from None
    return [sample for family in families for sample in family.samples]


def parse_metrics(text: str, controller: str) -> dict[str, float]:
    """Returns each metric's sum over its labels, less the series of other controllers."""
    totals: dict[str, float] = defaultdict(float)
    for sample in parse_samples(text):
        if sample.labels.get("controller", controller) == controller:
            totals[sample.name] += sample.value
    return dict(totals)


def _exits(pod: Pod) -> int:
    down = pod.deleting or any(
        each.state.terminated
        or (each.state.waiting and each.state.waiting.reason == "CrashLoopBackOff")
        for each in pod.status.container_statuses
    )
    return restarts(pod) + (1 if down else 0)
