"""Shows a reconciler that converges only by luck, and stalls when a queue merges its timer away.

The incident is fluxcd/helm-controller#1393. The reconciler is in `known_bad.releases`.
"""

import asyncio
from datetime import datetime

from midplan.kube import Json, Key
from midplan.kube.resources import CONFIG_MAPS
from midplan.testbed.known_bad import releases
from midplan.testbed.scenarios import ScenarioResult
from midplan.testbed.stage import Stage, together
from midplan.testbed.stage.launch import Launched, launch

INTERVAL = 6.0
"""The edit must reach the controller while this timer is still pending."""

_CASES = {
    "priority-silent": ("priority queue: the edit swallows the timer", "stalls"),
    "classic-silent": ("classic queue, same code: the old timer hides the bug", "converges"),
    "priority-eventful": ("priority queue: the clean-up emits an event", "converges"),
    "classic-eventful": ("classic queue: the clean-up emits an event", "converges"),
}


async def play(stage: Stage) -> list[ScenarioResult]:
    async with stage.namespace("lost-requeue") as namespace:
        keys = [Key(namespace, name) for name in _CASES]
        for key in keys:
            release = {"metadata": key._asdict(), "data": {"wanted": "v1", "installed": "v1"}}
            await stage.cluster.kube.create(CONFIG_MAPS, release)
        interval = INTERVAL * stage.scale
        async with launch(stage, "-m", releases.__name__, namespace, interval) as controllers:
            await controllers.until_logged("manager.started")
            return await together(*(_upgrade(stage, controllers, key) for key in keys))


async def _upgrade(stage: Stage, controllers: Launched, key: Key) -> ScenarioResult:
    kube, clock = stage.cluster.kube, asyncio.get_running_loop().time
    await controllers.until_logged("queue.add-after", key=str(key))
    await kube.patch(CONFIG_MAPS, key, {"data": {"wanted": "v2"}})
    failure = await controllers.until_logged("reconcile.failed", key=str(key), terminal=True)
    overdue = clock() + 1.5 * INTERVAL * stage.scale

    def trace() -> list[Json]:
        return [line for line in controllers.log if line.get("key") == str(key)]

    async def outcome() -> str | None:
        steps = [line["event"] for line in trace()[trace().index(failure) :]]
        if "queue.get" not in steps:
            return "stalls" if clock() > overdue else None
        installed = (await kube.get(CONFIG_MAPS, key))["data"]["installed"]
        return "converges" if installed == "v2" else None

    observed = await stage.eventually(f"{key} to converge or stall", outcome)
    data = (await kube.get(CONFIG_MAPS, key))["data"]
    state = f"wanted {data['wanted']}, installed {data['installed']}"
    if observed == "stalls":
        state += f", and no reconcile for {1.5 * INTERVAL * stage.scale:g}s, well past the timer"
    lines = [_describe(line, trace()[0]) for line in trace() if line["event"] != "queue.ready"]
    return ScenarioResult(*_CASES[key.name], observed, (*lines, state))


def _describe(line: Json, first: Json) -> str:
    elapsed = datetime.fromisoformat(line["time"]) - datetime.fromisoformat(first["time"])
    detail = line.get("reason") or line.get("error", "")
    if "absorbed" in line:
        detail = f'"{line["absorbed"]}" is absorbed by "{detail}"'
    return f"{elapsed.total_seconds():5.2f}s {line['event']:<16} {detail}".rstrip()
