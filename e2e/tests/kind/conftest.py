import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

ZOO = Path(__file__).with_name("zoo")
HANG = {"exec": ["sh", "-c", "kill -USR1 1"]}


@pytest.fixture(scope="session")
def zoo_file(tmp_path_factory):
    """Writes the target file of one of the zoo's operators."""
    folder = tmp_path_factory.mktemp("zoo")

    def write(name, habits=None, seconds=10, declares_metrics=False, **keys):
        values = {"name": name, "habits": habits or name, "declaresMetrics": declares_metrics}
        install = [{"helm": str(ZOO / "chart"), "namespace": f"zoo-{name}", "values": values}]
        task = {"apiVersion": f"{name}.zoo.midplan.dev/v1", "kind": "Task"}
        usual = {
            "version": 2,
            "images": {"midplan-zoo:dev": {"build": str(ZOO)}},
            "install": install,
            "resource": task | {"metadata": {"name": "demo"}, "spec": {"seconds": seconds}},
            "workers": "app=worker",
            "busy": {"log": "working"},
            "done": "jsonpath={.status.phase}=Done",
            "failed": "jsonpath={.status.phase}=Failed",
            "hang": HANG,
            "bound": f"{3 * seconds}s",  # an operator's deadline is twice its work
        }
        if name.startswith("service"):
            worker = ZOO / ("service" if name == "service" else "stateful")
            install.append({"kustomize": str(worker), "namespace": f"zoo-{name}-workers"})
            usual["workers"] = {"selector": "app=worker", "namespace": f"zoo-{name}-workers"}
        (path := folder / f"{name}.yaml").write_text(json.dumps(usual | keys))
        return path

    return write


@pytest.fixture(scope="session")
def midplan(midplan_stage):
    """Starts the command. It shares this run's cluster, which is also its kubeconfig's context."""

    @asynccontextmanager
    async def start(*words, **options):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "midplan.cli", *words),
            env=os.environ | {"KUBECONFIG": str(midplan_stage.cluster.kubeconfig)},
            **options,
        )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()

    return start
