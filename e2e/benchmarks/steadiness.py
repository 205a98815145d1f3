"""Repeats the matrices of a correct and a buggy operator while other work keeps every core busy.

    python e2e/benchmarks/steadiness.py [REPEATS]

It exits 1 if the correct operator is blamed in any cell, or the buggy one passes in any.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from midplan.testbed import Outcome, load_target
from midplan.testbed.experiment.matrix import cells, run_all
from midplan.testbed.settings import TestbedSettings
from midplan.testbed.stage import Stage, together
from midplan.testbed.stage.opening import open_stage

EXAMPLE = Path(__file__).parents[2] / "examples/kopf-operator"
# The buggy operator takes a failed call for a finished one. Its worker logs no end of its work, so
# only the times can show that, which is the evidence that load disturbs most.
SWALLOWS = """
import contextlib, grpc, kopf
from workers import worker

@kopf.on.create("reports.example.midplan.dev", backoff=1)
def render(spec, namespace, **_):
    with worker(namespace) as call, contextlib.suppress(grpc.RpcError):
        call(b"%d" % spec["seconds"], timeout=spec["seconds"] + 5)
    return "42 pages"
"""
FAULTS = ("kill", "vanish", "delete", "force-delete", "evict", "node-loss", "freeze", "partition")
JOBS = 9
AT_ONCE = 2


async def repeat(folder: Path, times: int) -> list[Outcome]:
    outcomes: list[Outcome] = []
    room = asyncio.Semaphore(AT_ONCE)

    async def once(stage: Stage) -> None:
        # Targets that are loaded afresh get unharmed runs of their own.
        correct, buggy = (load_target(folder / f"{name}.yaml") for name in ("fixed", "broken"))
        plan = cells([correct], ["none", *FAULTS, "controller-kill"], ["busy"])
        plan += cells([buggy], FAULTS, ["busy"])
        async with room:
            outcomes.extend(await run_all(stage, plan, JOBS))
        counts = Counter((each.history.policy, each.verdict) for each in outcomes)
        print(f"At a load of {os.getloadavg()[0]:.0f}: {dict(counts)}", flush=True)

    async with open_stage(TestbedSettings.load(cluster="local")) as stage:
        await together(*(once(stage) for _ in range(times)))
    return outcomes


def main() -> int:
    spin = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(spin) for _ in range(os.cpu_count() or 1)]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(EXAMPLE, Path(scratch, "example"))
            (folder / "broken.py").write_text(SWALLOWS)
            outcomes = asyncio.run(repeat(folder, int(sys.argv[1]) if sys.argv[1:] else 10))
    finally:
        for spinner in spinners:
            spinner.kill()
    unsure = [each for each in outcomes if each.verdict == "inconclusive"]
    judged = (each for each in outcomes if each.verdict != "inconclusive")
    wrong = [each for each in judged if each.passed != (each.history.policy == "fixed")]
    print(*unsure, *wrong, sep="\n\n")
    print(f"{len(outcomes)} cells: {len(wrong)} wrong, {len(unsure)} inconclusive")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
