"""A target file as a Target: which faults can be aimed at it, and its timers."""

import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path

from midplan.chaos.faults import Fault, Hang
from midplan.chaos.points import BUSY, IDLE, Point
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.interface import Cluster, Unsupported
from midplan.cluster.local.cluster import LocalCluster
from midplan.testbed.experiment.target import Operator, Target, Trial
from midplan.testbed.experiment.timers import Timers
from midplan.testbed.external.file import TargetFile, read_target_file
from midplan.testbed.external.file.keys import ALLOWANCES
from midplan.testbed.external.operator import ExternalOperator
from midplan.testbed.external.sandbox import open_sandbox
from midplan.testbed.verdict.advice import ADVICE

_TIME_TO_ANSWER = 10.0


def load_target(path: str | PathLike[str]) -> Target:
    """Reads a target file and the manifests that it names, or raises UsageError."""
    return External(read_target_file(Path(path)))


class External(Target):
    """The Target that a target file describes."""

    not_checked: tuple[str, ...] = (
        "the call and the queue: they are inferred from worker pods, the resource and any metrics",
        "that the worker was still inside its call: only the file's sign of busy shows it",
        "overlapping or repeated side effects, locks and lost state: they need midplan's witness",
        "the form of the resource's conditions",
    )

    def __init__(self, file: TargetFile) -> None:
        self._file, keys = file, file.keys
        self.points = tuple(
            point for point, key in [(BUSY, keys.busy), (IDLE, keys.trigger)] if key
        )
        self.default_point = self.points[0].name
        self.one_at_a_time = not keys.concurrent
        if not keys.hang:
            self.not_checked += (f"{ADVICE['hang'].bug}: the file does not say how to hang",)
        self.not_checked += tuple(
            f"{ALLOWANCES[word]}: its file allows {word}" for word in keys.allow
        )
        self.also_passes = ("gave-up",) if "gave-up" in keys.allow else ()
        self.name = self.policy = file.path.stem
        self.command = f"midplan run --target {shlex.quote(str(file.path))}"
        # midplan cannot shorten this operator's timers, so the file's bound is the whole bound.
        self.timers = Timers(
            bound=keys.bound,
            recovery=keys.wait,
            nudge=Timers.nudge if keys.version == 1 else _TIME_TO_ANSWER,
            keepalive_time=0,
            deadline=0,
            lease_duration=0,
        )
        if keys.version > 1:
            self.default_fault, self.unharmed_first, self.needs_our_images = "vanish", True, False
            if self.name == "target":
                self.name = self.policy = file.folder.name

    def unharmed_point(self, point: Point) -> str:
        return point.name

    def timers_in_force(self, fault: Fault, scale: float) -> dict[str, float]:
        return {"wait": self._file.keys.wait * scale}

    def check_supported(self, fault: Fault, cluster: Cluster) -> None:
        keys, name = self._file.keys, fault.name
        if keys.command and not isinstance(cluster, LocalCluster):
            problem = "runs only on the local cluster. Start the operator with manifests instead"
            raise self._file.document.error(("command",), problem)
        if fault.needs_runner:
            raise Unsupported(f"{name} works only through midplan's own runner")
        if isinstance(fault, Hang):
            if not keys.hang:
                raise Unsupported("hang needs the file's key hang, which says how to cause one")
            if keys.hang.exec and isinstance(cluster, LocalCluster):
                raise Unsupported("hang runs a command in the pod, which needs --cluster kind")
        if isinstance(cluster, ExistingCluster):
            if fault.needs_node:
                raise Unsupported(f"{name} would take down a node of your cluster. Use kind")
            if fault.reaches and not cluster.helper_image:
                raise Unsupported(f"the API cannot inject {name}. Add --helper-pods, or use kind")
        if fault.reaches in ("controller", "network") and not self._file.starts_operator:
            raise Unsupported(f"{name} would touch an operator that midplan did not start")

    @asynccontextmanager
    async def deploy(self, trial: Trial) -> AsyncIterator[Operator]:
        async with open_sandbox(trial.stage, self._file, trial.fault) as sandbox:
            operator = ExternalOperator(sandbox, trial, self.timers)
            async with operator.started():
                yield operator
