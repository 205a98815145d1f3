"""What processes have used so far."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from midplan.kube import Pod

PARTS = {
    "etcd": "etcd",
    "kube-apiserver": "the API server",
    "kube-controller-manager": "the controller manager and the scheduler",
    "kube-scheduler": "the controller manager and the scheduler",
    "midplan.cluster.agent": "the node agents",
}
"""The parts of the local cluster, by a word of their command lines."""


class Cost(NamedTuple):
    cpu: float
    memory: float
    """The peak resident size, in MiB."""
    time: float


def cost_of(pid: int, took: float) -> Cost:
    peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return Cost(_cpu(psutil.Process(pid)), int(peak[0]) / 1024, took)


def pid_of(pod: Pod) -> int:
    """Returns the main process of a pod on the local cluster."""
    return int(pod.status.container_statuses[0].container_id.removeprefix("process://"))


@contextmanager
def cpu_by_part(controller: int | None = None) -> Iterator[dict[str, float]]:
    """Yields a dict, and fills it with each part's CPU seconds when the block ends."""
    before, used = _cpu_so_far(controller), dict[str, float]()
    yield used
    used |= {part: seconds - before[part] for part, seconds in _cpu_so_far(controller).items()}


def _cpu_so_far(controller: int | None) -> dict[str, float]:
    """Pods come and go, so their CPU is what the other parts leave of the machine's."""
    testbed, machine = psutil.Process(), psutil.cpu_times()
    used: dict[str, float] = defaultdict(float)
    if controller:
        used["the controller"] = _cpu(psutil.Process(controller))
    used["the testbed"] = _cpu(testbed)
    for child in testbed.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for word in PARTS.keys() & {Path(word).name for word in child.cmdline()}:
                used[PARTS[word]] += _cpu(child)
    busy = machine.user + machine.nice + machine.system + machine.irq + machine.softirq
    used["pods and all else"] = busy - sum(used.values())
    used["idle, or taken by the host"] = machine.idle + machine.iowait + machine.steal
    return used


def _cpu(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)
