"""An operator in the shape of kubebuilder's scaffold goes from `init` to verdicts, with no edit."""

import json
from pathlib import Path

import pytest
import yaml

pytestmark = [
    pytest.mark.asyncio(loop_scope="session"),
    pytest.mark.alone,
    pytest.mark.timeout(1500),
]

SCAFFOLD = Path(__file__).with_name("scaffold")
READY = "update:backups/nightly/status:Ready=True"
TRUTHS = {
    "default": ("recovered", set()),
    "flawed": ("wedged", {("api-error", READY), ("api-conflict", READY)}),
}
"""Each variant has its verdict when a worker is lost, and the cells of a sweep that it fails."""


@pytest.mark.parametrize("variant", TRUTHS)
async def test_from_init_to_true_verdicts(midplan, tmp_path, variant):
    lost_worker, failing = TRUTHS[variant]

    async def cells(*words):
        words += "--cluster", "kind", "--target", "target.yaml", "--json", "cells.json"
        async with midplan(*words, cwd=tmp_path) as run:
            assert await run.wait() == (1 if failing else 0)
        return json.loads((tmp_path / "cells.json").read_text())["cells"]

    words = [SCAFFOLD / "backup.yaml", f"--image=midplan-scaffold:dev={SCAFFOLD}"]
    words += [f"--install={SCAFFOLD / step}" for step in ("certificates.yaml", f"config/{variant}")]
    async with midplan("init", *words, cwd=tmp_path) as init:
        assert await init.wait() == 0
    keys = yaml.safe_load((tmp_path / "target.yaml").read_text())
    assert keys["operator"] == "control-plane=controller-manager"
    assert keys["metrics"] == {"port": 8443, "scheme": "https"}

    truths = {"kill": lost_worker, "freeze": lost_worker, "controller-kill": "survived"}
    matrix = await cells("matrix", *(f"--fault={fault}" for fault in truths))
    assert {cell["fault"]: cell["verdict"] for cell in matrix} == truths
    swept = await cells("sweep", "--patience=20s", "--at=Ready=True")
    assert {(c["fault"], c["at"]) for c in swept if c["verdict"] != "survived"} == failing
