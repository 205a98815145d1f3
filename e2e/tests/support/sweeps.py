"""Writes target files for the operators in sweep_zoo/, says what is true of them, and sweeps."""

import json
from pathlib import Path

from midplan.chaos.faults import NO_FAULT
from midplan.testbed.experiment import Experiment
from midplan.testbed.sweep.plan import plan_of
from midplan.testbed.sweep.run import Sweep

ZOO = Path(__file__).with_name("sweep_zoo")
BUGS = {
    "drops-errors": ("api-error", "create:configmaps/part", "A ConfigMap is missing"),
    "half-done": (
        "api-error",
        "update:tasks/demo:-finalizer@delete",
        "delete configmaps/demo-claim",
    ),
    "retries-blindly": ("api-lost-reply", "create:configmaps/part-*", "a ConfigMap too many"),
    "drops-conflicts": ("api-conflict", "update:tasks/demo/status:phase=Done", "(phase=Done)"),
    "records-first": ("controller-kill", "update:tasks/demo/status:phase=Making", "is missing"),
    "trusts-its-cache": ("watch-lag", "create:configmaps/part-*", "a ConfigMap too many"),
    "finalizer-last": ("delete-resource", "create:configmaps/demo-claim", "a ConfigMap too many"),
    "no-deadline": ("api-stall", "create:configmaps/part", "waits for ever"),
}
"""Each bug has the fault that shows it, a write at which it does, and words of the finding."""


def sweep_file(folder, name, back_off=0.1, **more):
    """The twin of every bug is `correct`, which is the same program with that bug taken out."""
    data = {
        "operators.py": (ZOO / "operators.py").read_text(),
        "bug": name,
        "back-off": str(back_off),
    }
    program = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "zoo"}, "data": data}
    (folder / f"{name}-program.json").write_text(json.dumps(program))
    task = {"apiVersion": "sweep.midplan.dev/v1", "kind": "Task", "metadata": {"name": "demo"}}
    keys = {
        "version": 2,
        "images": ["python:3.13-slim"],
        "manifests": [f"{name}-program.json", str(ZOO / "manifests.yaml")],
        "resource": task,
        "done": "jsonpath={.status.phase}=Done",
        "sibling": False,
        "concurrent": True,
    }
    (path := folder / f"{name}.yaml").write_text(json.dumps(keys | more))
    return path


async def sweep(stage, target, faults, at=(), patience=None, jobs=6):
    """The stage must be routed."""
    unharmed = await Experiment(target, NO_FAULT).run_unharmed(stage)
    chosen = plan_of(unharmed).cells(faults, at)
    cells = [Experiment(target, fault, point.name, patience=patience) for fault, point in chosen]
    run = Sweep(stage, cells, unharmed, jobs)
    await run.run(lambda cell, outcome: None)
    return run.outcomes()
