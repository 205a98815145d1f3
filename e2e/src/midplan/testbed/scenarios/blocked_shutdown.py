"""Shows controllers that SIGTERM cannot stop, the error that says where they wait, and the cure.

The incident is kubernetes-sigs/controller-runtime#3337. The controllers are in
`known_bad.shutdown`.
"""

import asyncio

from midplan.kube.resources import CONFIG_MAPS
from midplan.testbed.known_bad import shutdown
from midplan.testbed.scenarios import ScenarioResult
from midplan.testbed.stage import Stage, together
from midplan.testbed.stage.launch import launch

GRACE = 3.0

_CASES = {
    "deaf-queue": ("a queue whose shutdown wakes no waiting worker", "overruns"),
    "stubborn": ("a reconcile that swallows its cancellation", "overruns"),
    "idle": ("the reference queue, with its worker waiting", "stops"),
    "busy": ("a reconcile that lets itself be cancelled", "stops"),
}


async def play(stage: Stage) -> list[ScenarioResult]:
    async with stage.namespace("blocked-shutdown") as namespace:
        metadata = {"namespace": namespace, "name": "work", "labels": {"work": "yes"}}
        await stage.cluster.kube.create(CONFIG_MAPS, {"metadata": metadata})
        return await together(*(_terminate(stage, namespace, variant) for variant in _CASES))


async def _terminate(stage: Stage, namespace: str, variant: str) -> ScenarioResult:
    grace, clock = GRACE * stage.scale, asyncio.get_running_loop().time
    async with launch(stage, "-m", shutdown.__name__, variant, namespace, grace) as controller:
        await controller.until_logged("reconciling")
        sent = clock()
        controller.process.terminate()
        code = await controller.exit_code()
        took = clock() - sent
    if code == 1 and any("did not stop within the grace" in line for line in controller.text):
        observed = "overruns"
    else:
        observed = "stops" if code == 0 else f"exits {code}"
    summary = f"exit code {code}, {took:.2f}s after SIGTERM, with a grace period of {grace:g}s"
    return ScenarioResult(*_CASES[variant], observed, (summary, *controller.text))
