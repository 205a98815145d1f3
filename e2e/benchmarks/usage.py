"""What a process has used so far."""

import re
from pathlib import Path
from typing import NamedTuple

import psutil

from midplan.kube import Pod


class Cost(NamedTuple):
    cpu: float
    memory: float
    """The peak resident size, in MiB."""
    time: float


def cost_of(pid: int, took: float) -> Cost:
    times = psutil.Process(pid).cpu_times()
    peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return Cost(times.user + times.system, int(peak[0]) / 1024, took)


def pid_of(pod: Pod) -> int:
    """Returns the main process of a pod on the local cluster."""
    return int(pod.status.container_statuses[0].container_id.removeprefix("process://"))
