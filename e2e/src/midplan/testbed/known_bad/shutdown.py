"""The controllers of the blocked-shutdown scenario: two that cannot stop, and two that can.

python -m midplan.testbed.known_bad.shutdown VARIANT NAMESPACE GRACE_SECONDS
"""

import asyncio
import sys
from contextlib import suppress

import structlog

from midplan.kube import Key, Selection, connect
from midplan.kube.resources import CONFIG_MAPS
from midplan.runtime import Manager, Reconciler, run
from midplan.runtime.queue import PriorityQueue, Queue

log = structlog.get_logger()


class NonWakingQueue(PriorityQueue):
    def shutdown(self) -> None:
        # This is the bug: the workers that wait in `get` are not woken to see the flag.
        self._closed = True


async def finish_at_once(key: Key) -> None:
    log.info("reconciling")


async def work_until_cancelled(key: Key) -> None:
    log.info("reconciling")
    await asyncio.sleep(3600)


async def refuse_to_stop(key: Key) -> None:
    while True:
        with suppress(asyncio.CancelledError):  # This is the bug.
            await work_until_cancelled(key)


VARIANTS: dict[str, tuple[type[Queue], Reconciler]] = {
    "deaf-queue": (NonWakingQueue, finish_at_once),
    "stubborn": (PriorityQueue, refuse_to_stop),
    "idle": (PriorityQueue, finish_at_once),
    "busy": (PriorityQueue, work_until_cancelled),
}


async def main() -> None:
    (queue, reconcile), namespace, grace = VARIANTS[sys.argv[1]], sys.argv[2], float(sys.argv[3])
    async with connect() as kube:
        manager = Manager(kube, "stopper", grace=grace)
        work = manager.informer(CONFIG_MAPS, Key.of, Selection(namespace, "work"))
        manager.controller("stopper", reconcile, queue=queue).watch(work)
        await manager.run()


if __name__ == "__main__":
    run(main)
