"""dask-kubernetes as it ships, and `midplan init` on it and on the kopf example."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

pytestmark = [
    pytest.mark.asyncio(loop_scope="session"),
    pytest.mark.alone,
    pytest.mark.timeout(1500),
]

EXAMPLES = Path(__file__).parents[3] / "examples"
DASK, KOPF = EXAMPLES / "targets/dask-kubernetes", EXAMPLES / "kopf-operator"


async def test_dask_gets_the_verdicts_in_its_readme(midplan, tmp_path):
    rows = re.findall(r"^\| (`.+`) \| `([\w-]+)` \|", (DASK / "README.md").read_text(), re.M)
    documented = {
        fault: verdict for faults, verdict in rows for fault in re.findall(r"`(.+?)`", faults)
    }
    words = "--cluster", "kind", "--target", DASK / "target.yaml", "--json", tmp_path / "out.json"
    async with midplan("matrix", *words) as run:
        assert await run.wait() == 1
    cells = json.loads((tmp_path / "out.json").read_text())["cells"]
    assert {c["fault"]: c["verdict"] for c in cells if c["verdict"] != "skipped"} == documented
    assert "inconclusive" not in documented.values()


async def init_and_run(midplan, folder, fault, verdict, *words):
    """Returns the keys that it wrote."""
    async with midplan("init", *words, cwd=folder) as init:
        assert await init.wait() == 0
    words = "--target", "target.yaml", "--cluster", "kind", "--fault", fault, "--expect", verdict
    async with midplan("run", *words, cwd=folder) as run:
        assert await run.wait() == 0
    return yaml.safe_load((folder / "target.yaml").read_text())


@pytest.mark.parametrize(
    "given",
    [
        {},
        {
            "done": "report/demo --for=jsonpath={.status.render}",
            "workers": "app=report-worker,app",
        },
    ],
    ids=["learned", "given"],
)
async def test_init_writes_a_file_that_runs_for_the_kopf_example(midplan, tmp_path, given):
    words = [KOPF / "report.yaml", *(f"--{key}={value}" for key, value in given.items())]
    words += [f"--install={KOPF / name}" for name in ("crd.yaml", "operator.yaml")]
    words += [f"--image={name}={KOPF}#{name}" for name in ("report-operator", "report-worker")]
    keys = await init_and_run(midplan, tmp_path, "vanish", "recovered", *words)
    wanted = {"workers": "app=report-worker", "done": "jsonpath={.status.render}"} | given
    wanted |= {"busy": {"log": "rendering"}, "namespace": "default"}
    assert {key: keys[key] for key in wanted} == wanted


async def test_init_writes_a_file_that_runs_for_dask(midplan, tmp_path):
    example = yaml.safe_load((DASK / "target.yaml").read_text())
    prepare = [sys.executable, *example["prepare"][1:]]
    await asyncio.to_thread(subprocess.run, prepare, cwd=tmp_path, check=True, timeout=300)
    words = [DASK / "job.yaml", "--install", example["install"]["helm"]]
    words += [
        "--values",
        DASK / "values.yaml",
        "--image",
        f"{next(iter(example['images']))}={DASK}",
    ]
    keys = await init_and_run(midplan, tmp_path, "kill", "gave-up", *words)
    learned = "workers", "busy", "done", "failed"
    assert [keys[key] for key in learned] == [example[key] for key in learned]
