"""The controllers of the lost-requeue scenario: one reconciler, two queues and two event filters.

A ConfigMap stands for a Helm release. Before another version can be installed, the old one must
be cleaned up, and the reconcile that does so ends in a terminal error.

    python -m midplan.testbed.known_bad.releases NAMESPACE INTERVAL_SECONDS
"""

import sys
from collections.abc import Callable
from itertools import product

from midplan.kube import Key, Selection, connect
from midplan.kube.resources import CONFIG_MAPS
from midplan.runtime import Change, Manager, Result, TerminalError, run
from midplan.runtime.queue import QUEUES

Release = dict[str, str]

TRIGGERS = {
    # This is the bug. A clean-up makes another attempt worthwhile, but it triggers no reconcile.
    "silent": ("wanted",),
    "eventful": ("wanted", "cleaned"),
}


def on_change_of(fields: tuple[str, ...]) -> Callable[[Change[Release]], list[Key]]:
    def keys(change: Change[Release]) -> list[Key]:
        old, new = change.old or {}, change.new or {}
        return [change.key] if any(old.get(field) != new.get(field) for field in fields) else []

    return keys


def add_controller(manager: Manager, key: Key, queue: str, triggers: str, interval: float) -> None:
    only_ours = Selection(key.namespace, fields=f"metadata.name={key.name}")
    releases = manager.informer(CONFIG_MAPS, lambda raw: Release(raw["data"]), only_ours)

    async def reconcile(key: Key) -> Result | None:
        # This reads the API server, because the cache may not show a clean-up that has only just
        # happened.
        release = (await manager.kube.get(CONFIG_MAPS, key))["data"]
        wanted = release["wanted"]
        if release["installed"] != wanted:
            if release.get("cleaned") != wanted:
                await manager.kube.patch(CONFIG_MAPS, key, {"data": {"cleaned": wanted}})
                raise TerminalError("the upgrade failed, and the old release was cleaned up")
            await manager.kube.patch(CONFIG_MAPS, key, {"data": {"installed": wanted}})
        return Result(requeue_after=interval)

    controller = manager.controller(key.name, reconcile, queue=QUEUES[queue], trace=True)
    controller.watch(releases, on_change_of(TRIGGERS[triggers]))


async def main() -> None:
    namespace, interval = sys.argv[1], float(sys.argv[2])
    async with connect() as kube:
        manager = Manager(kube, "releases")
        for queue, triggers in product(QUEUES, TRIGGERS):
            key = Key(namespace, f"{queue}-{triggers}")
            add_controller(manager, key, queue, triggers, interval)
        await manager.run()


if __name__ == "__main__":
    run(main)
