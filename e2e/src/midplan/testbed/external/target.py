"""A target file as a Target: its points, its timers, and what it gives faults to work with."""

import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path

from midplan.chaos.faults import FAULTS, Fault, Need
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.interface import Cluster
from midplan.cluster.local.cluster import LocalCluster
from midplan.testbed.check.wedge import is_stuck_whole
from midplan.testbed.experiment.target import Target
from midplan.testbed.external.file import TargetFile, read_target_file
from midplan.testbed.external.file.keys import ALLOWANCES
from midplan.testbed.external.file.steps import points_of
from midplan.testbed.external.operator import ExternalOperator
from midplan.testbed.external.sandbox import open_sandbox
from midplan.testbed.trial.operator import Operator, Trial
from midplan.testbed.trial.timers import Timers


def load_target(path: str | PathLike[str]) -> Target:
    """Reads a target file and the manifests that it names, or raises UsageError."""
    return External(read_target_file(Path(path)))


class External(Target):
    """The Target that a target file describes."""

    not_checked: tuple[str, ...] = (
        "the call and the queue: only worker pods, objects and any metrics are seen",
        "overlapping or repeated side effects, locks and lost state: they need midplan's witness",
        "the form of the resource's conditions",
    )

    def __init__(self, file: TargetFile) -> None:
        self._file, keys = file, file.keys
        self.name = self.label = file.name
        self.command = f"midplan run --target {shlex.quote(str(file.path))}"
        self.points = tuple(points_of(keys, file.workload))
        self.default_point, self.default_fault = self.points[0].name, file.default_fault
        self.one_at_a_time, self.has_workers = not keys.concurrent, bool(keys.workers)
        self.steps = tuple(step.name for step in file.workload.steps)
        self.shares_operator = file.shares_operator
        self.allow, self.mask = tuple(keys.allow), tuple(keys.mask)
        if keys.workers and not keys.hang:
            self.not_checked += (f"{FAULTS['hang'].bug}: the file does not say how to hang",)
        self.not_checked += tuple(f"{ALLOWANCES[w]}: its file allows {w}" for w in keys.allow)
        self.not_checked += tuple(f"the end state of {m}: its file masks that" for m in keys.mask)
        # midplan cannot shorten this operator's timers, so the file's bound is the whole bound.
        self.timers = Timers(
            bound=keys.bound,
            recovery=keys.wait,
            cleanup=keys.bound,
            nudge=10,
            stay_ready=2,
            keepalive_time=0,
        )

    def timers_in_force(self, fault: Fault, scale: float) -> dict[str, float]:
        return {"wait": self._file.keys.wait * scale}

    def lacks(self, cluster: Cluster) -> dict[Need, str]:
        keys, local = self._file.keys, isinstance(cluster, LocalCluster)
        lacks: dict[Need, str] = {"runner": "works only through midplan's own runner"}
        if not keys.workers:
            lacks["worker"] = "needs a worker, and the file has no key workers"
        if not keys.hang:
            lacks["hang"] = "needs the file's key hang, which says how to cause one"
        elif keys.hang.exec and local:
            lacks["hang"] = "runs a command in the pod, which needs --cluster kind"
        if not self._file.starts_operator:
            lacks["operator"] = lacks["proxy"] = (
                "would touch an operator that midplan did not start"
            )
        if isinstance(cluster, ExistingCluster):
            lacks["proxy"] = "would reroute the API calls of your cluster. Use kind"
            lacks["node"] = "would take down a node of your cluster. Use kind"
            if not cluster.helper_image:
                lacks["process"] = "cannot be injected by the API. Add --helper-pods, or use kind"
        return lacks

    @asynccontextmanager
    async def deploy(self, trial: Trial) -> AsyncIterator[Operator]:
        if self._file.keys.command and not isinstance(trial.stage.cluster, LocalCluster):
            problem = "runs only on the local cluster. Start the operator with manifests instead"
            raise self._file.document.error(("command",), problem)
        async with open_sandbox(trial.stage, self._file, trial.fault) as sandbox:
            operator = ExternalOperator(sandbox, trial.timeline)
            await operator.start()
            yield operator
            if self._file.starts_operator and trial.timeline.last("overdue"):
                sandbox.finalizer_timeout = 1
            if sandbox.installation and is_stuck_whole(trial.timeline.entries, trial.unharmed):
                sandbox.installation.spoiled = True
