"""Writes the target files of the zoo's operators, and runs their experiments."""

import json
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from midplan.testbed.experiment.matrix import run_all

ZOO = Path(__file__).parents[1] / "kind/zoo"
DONE = "jsonpath={.status.phase}=Done"


def task(operator, gate, name="demo", seconds=0, deadline=20, until=""):
    """Its work lasts for `seconds` once the gate has let it go, and its call for `deadline`.

    `until` is the kind of entry that lets a victim go, if that is not the gate's usual one.
    """
    url = f"{gate.url}?until={until}"
    return {
        "apiVersion": f"{operator}.zoo.midplan.dev/v1",
        "kind": "Task",
        "metadata": {"name": name},
        "spec": {"gate": url, "seconds": seconds, "deadline": deadline},
    }


def zoo_file(folder, gate, name, habits=None, work=None, declares_metrics=False, **keys):
    resource = task(name, gate, **work or {})
    values = {"name": name, "habits": habits or name, "declaresMetrics": declares_metrics}
    install = [{"helm": str(ZOO / "chart"), "namespace": f"zoo-{name}", "values": values}]
    usual = {
        "version": 2,
        "images": {"midplan-zoo:dev": {"build": str(ZOO)}},
        "install": install,
        "resource": resource,
        "workers": "app=worker",
        "busy": {"log": "working", "until": "finished"},
        "done": DONE,
        "failed": "jsonpath={.status.phase}=Failed",
        "hang": {"exec": ["sh", "-c", "kill -USR1 1"]},
        "bound": f"{1.5 * resource['spec']['deadline']:g}s",
    }
    if name.startswith("service"):
        worker = ZOO / ("stateful" if name == "service-no-deadline" else "service")
        install.append({"kustomize": str(worker), "namespace": f"zoo-{name}-workers"})
        usual["workers"] = {"selector": "app=worker", "namespace": f"zoo-{name}-workers"}
    (path := folder / f"{name}.yaml").write_text(json.dumps(usual | keys))
    return path


async def run_and_uninstall(stage, experiments, jobs):
    async with AsyncExitStack() as cleanup:
        return await run_all(replace(stage, cleanup=cleanup, diagnostics=None), experiments, jobs)
