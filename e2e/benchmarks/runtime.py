"""Compares `midplan.runtime` with kopf and a bare loop, and measures how it scales with keys."""

import asyncio
import os
import secrets
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import mean, median

from figure import Figure
from usage import Cost, cost_of

from midplan.kube import Json, Key, Resource, Selection
from midplan.runtime import Change, Informer
from midplan.runtime.queue import QUEUES, Queue
from midplan.testbed.stage import Stage, running

WIDGETS = Resource("bench.midplan.dev/v1", "Widget", "widgets")
PROGRAMS = Path(__file__).parent / "programs"


async def queue_operations(_: Stage, rounds: int) -> list[Figure]:
    figures = []
    for name, kind in QUEUES.items():
        figure = Figure(f"{name} queue operation, 100,000 keys", "1,000 keys", "µs", 2.0)
        for _round in range(3 * rounds):
            large = await _operate(kind(), 100_000)
            figure.add(large, mean([await _operate(kind(), 1_000) for _ in range(100)]))
        figures.append(figure)
    return figures


async def _operate(queue: Queue, size: int) -> float:
    """Returns the microseconds of CPU that one operation takes on a queue of this size.

    Half the keys are ready, and half wait on timers. No key is visited twice, at any size, because
    a second visit would merge into the timer that the first one left, which is cheaper.
    """
    keys = [Key("bench", str(number)) for number in range(size)]
    for key in keys[::2]:
        queue.add(key, "event")
    for number, key in enumerate(keys[1::2]):
        queue.add_after(key, 3600 + number * 7919 % 1000, "interval")
    cycles, began = size // 5, time.process_time()
    for number in range(cycles):
        item = await queue.get()
        queue.add_after(item.key, 3600 + number * 7919 % 1000, "interval")
        queue.done(item.key)
        queue.add(keys[2 * number + 1], "event")
    took = time.process_time() - began
    queue.shutdown()
    return took / cycles / 4 * 1e6


async def against_kopf(stage: Stage, rounds: int) -> list[Figure]:
    await stage.install_stub_crd(WIDGETS)
    job = "1,000 status writes"
    kinds = [("CPU", "s", 1 / 3), ("peak RSS", "MiB", 1 / 2), ("time", "s", 0.7)]
    to_kopf = [Figure(f"{job}: {what}", "kopf", unit, target) for what, unit, target in kinds]
    to_bare = [Figure(f"{job}: {what}", "bare loop", unit, None) for what, unit, _ in kinds]
    to_bare[0].target = 1.4
    large = Figure("10,000 status writes: CPU", "bare loop", "s", 1.4)
    # The namespaces stay until the end, since deleting them would load the API server.
    async with AsyncExitStack() as stack:
        for _ in range(rounds):
            namespace = await stack.enter_async_context(stage.namespace("widgets"))
            await _populate(stage, namespace, 1_000)
            ours, bare, kopf = [
                await _run(stage, p, namespace) for p in ("ours", "bare", "with_kopf")
            ]
            for figures, theirs in (to_kopf, kopf), (to_bare, bare):
                for figure, mine, other in zip(figures, ours, theirs, strict=True):
                    figure.add(mine, other)
        namespace = await stack.enter_async_context(stage.namespace("widgets"))
        await _populate(stage, namespace, 10_000)
        for _ in range(rounds):
            large.add(*[(await _run(stage, p, namespace)).cpu for p in ("ours", "bare")])
    # Two sizes are enough to tell the cost of starting from the cost of a write.
    small = to_bare[0]
    sizes = {"midplan": (small.ours, large.ours), "bare loop": (small.baseline, large.baseline)}
    for who, (few, many) in sizes.items():
        writes = (median(many) - median(few)) / 9
        small.profile[f"{who}: starting"].append(1000 * (median(few) - writes))
        small.profile[f"{who}: the writes"].append(1000 * writes)
    return [*to_kopf, *to_bare, large]


async def _populate(stage: Stage, namespace: str, count: int) -> None:
    numbers = iter(range(count))

    async def create() -> None:
        for number in numbers:
            metadata = {"namespace": namespace, "name": f"w{number}"}
            await stage.cluster.kube.create(WIDGETS, {"metadata": metadata, "spec": {"n": number}})

    await asyncio.gather(*(create() for _ in range(8)))


async def _run(stage: Stage, program: str, namespace: str) -> Cost:
    """Measures a program from its start until every object's status has this run's token."""
    token, converged = secrets.token_hex(4), asyncio.Event()

    def has_token(raw: Json) -> bool:
        return bool(raw.get("status", {}).get("token") == token)

    def tally(change: Change[bool]) -> None:
        (waiting.discard if change.new else waiting.add)(change.key)
        if not waiting:
            converged.set()

    waiting: set[Key] = set()
    widgets = Informer(stage.cluster.kube, WIDGETS, has_token, Selection(namespace))
    widgets.on_change(tally)
    async with running(widgets.run()), asyncio.timeout(600):
        await widgets.synced.wait()
        began = time.monotonic()
        env = os.environ | {"KUBECONFIG": str(stage.cluster.kubeconfig)}
        command = sys.executable, PROGRAMS / f"{program}.py", namespace, token
        process = await asyncio.create_subprocess_exec(*command, env=env)
        try:
            await converged.wait()
            return cost_of(process.pid, time.monotonic() - began)
        finally:
            process.terminate()
            await process.wait()
