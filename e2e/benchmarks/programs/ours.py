"""Writes each Widget's status once, with midplan.runtime."""

import logging
import sys

from midplan.base.logs import configure_logs
from midplan.kube import Json, Key, Resource, Selection, connect
from midplan.runtime import Manager, run

WIDGETS = Resource("bench.midplan.dev/v1", "Widget", "widgets")
namespace, token = sys.argv[1:]


def status_of(raw: Json) -> Json:
    return dict(raw.get("status", {}))


async def main() -> None:
    configure_logs(logging.ERROR)
    async with connect() as kube:
        manager = Manager(kube, "bench")
        statuses = manager.informer(WIDGETS, status_of, Selection(namespace))

        async def reconcile(key: Key) -> None:
            if (status := statuses.get(key)) is not None and status.get("token") != token:
                await manager.kube.patch(WIDGETS, key, {"status": {"token": token}}, "status")

        manager.controller("widgets", reconcile, workers=16).watch(statuses)
        await manager.run()


run(main)
