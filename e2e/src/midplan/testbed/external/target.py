"""A target file as a Target: which faults can be aimed at it, and its timers."""

import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from pathlib import Path

from midplan.chaos.faults import ControllerKill, Delete, Evict, Fault, NoFault, Partition
from midplan.chaos.points import BUSY
from midplan.cluster.existing import ExistingCluster
from midplan.cluster.interface import Cluster, Unsupported
from midplan.cluster.local.cluster import LocalCluster
from midplan.testbed.external.file import ALLOWANCES, TargetFile, read_target_file
from midplan.testbed.external.site import open_site
from midplan.testbed.external.subject import Operator
from midplan.testbed.stage import running
from midplan.testbed.target import Scene, Subject, Target
from midplan.testbed.timers import Timers
from midplan.testbed.untested import HIDDEN_BUGS


def load_target(path: str | PathLike[str]) -> Target:
    """Reads a target file, and the manifests that it names. Raises UsageError."""
    return External(read_target_file(Path(path)))


class External(Target):
    points = (BUSY,)
    default_point = BUSY.name
    not_checked: tuple[str, ...] = (
        "the call and the queue: they are inferred from worker pods, the resource and any metrics",
        "that the worker was still inside its call: only the file's sign of busy shows it",
        "overlapping or repeated side effects, locks and lost state: they need midplan's witness",
        "the form of the resource's conditions",
        f"{HIDDEN_BUGS['hang']}: hang cannot be aimed at another operator",
    )

    def __init__(self, file: TargetFile) -> None:
        self._file = file
        self.not_checked += tuple(
            f"{ALLOWANCES[word]}: its file allows {word}" for word in file.keys.allow
        )
        self.name = self.policy = file.path.stem
        self.command = f"midplan run --target {shlex.quote(str(file.path))}"
        # No quiet before a silent fault, since nothing holds this worker meanwhile; and no
        # allowance for a Lease, so that the file's bound is the whole bound.
        self.timers = Timers(
            bound=file.keys.bound, recovery=file.keys.wait, keepalive_time=0, lease_duration=0
        )

    def timers_in_force(self, fault: Fault, scale: float) -> dict[str, float]:
        return {"wait": self._file.keys.wait * scale}

    def admit(self, fault: Fault, cluster: Cluster) -> None:
        if self._file.keys.command and not isinstance(cluster, LocalCluster):
            problem = "runs only on the local cluster. Start the operator with manifests instead"
            raise self._file.document.error(("command",), problem)
        if fault.needs_runner:
            raise Unsupported(f"{fault.name} works only through midplan's own runner")
        if fault.needs_node:
            raise Unsupported(f"{fault.name} needs the worker placed on a node that can be lost")
        if isinstance(cluster, ExistingCluster) and not isinstance(fault, Delete | Evict | NoFault):
            raise Unsupported(
                f"the API cannot inject {fault.name}. With --context, use --fault delete, "
                "force-delete or evict"
            )
        if isinstance(fault, ControllerKill | Partition) and not self._file.starts_operator:
            raise Unsupported(f"{fault.name} would touch an operator that midplan did not start")

    @asynccontextmanager
    async def deploy(self, scene: Scene) -> AsyncIterator[Subject]:
        async with open_site(scene.stage, self._file, f"midplan-{scene.fault.name}") as site:
            operator = Operator(site, scene)
            await operator.start()
            async with running(operator.resources.run()):
                yield operator
