"""Rolls a Deployment whenever the ConfigMap that it names changes.

    KUBECONFIG=path/to/kubeconfig python examples/small_operator.py NAMESPACE
    kubectl annotate deployment web example.midplan.dev/config=web-settings

Run it twice: one replica leads, and the other takes over when that one stops.
"""

import hashlib
import json
import sys
from dataclasses import dataclass

from midplan.kube import Json, Key, Selection, connect
from midplan.kube.resources import CONFIG_MAPS, DEPLOYMENTS
from midplan.runtime import Change, Election, Manager, TerminalError, run

CONFIG = "example.midplan.dev/config"
DIGEST = "example.midplan.dev/config-digest"


@dataclass(frozen=True)
class Deployment:
    """All that the cache keeps of one."""

    key: Key
    version: str
    config: str | None
    digest: str | None


def read_deployment(raw: Json) -> Deployment:
    own, template = raw["metadata"], raw["spec"]["template"]["metadata"]
    config = own.get("annotations", {}).get(CONFIG)
    digest = template.get("annotations", {}).get(DIGEST)
    return Deployment(Key.of(raw), own["resourceVersion"], config, digest)


def read_digest(raw: Json) -> str:
    contents = json.dumps([raw.get("data"), raw.get("binaryData")], sort_keys=True)
    return hashlib.sha256(contents.encode()).hexdigest()


async def main() -> None:
    namespace = sys.argv[1] if len(sys.argv) > 1 else "default"
    async with connect() as kube:
        manager = Manager(kube, "reloader", election=Election(Key(namespace, "reloader")))
        deployments = manager.informer(DEPLOYMENTS, read_deployment, Selection(namespace))
        digests = manager.informer(CONFIG_MAPS, read_digest, Selection(namespace))

        async def reconcile(key: Key) -> None:
            deployment = deployments.get(key)
            if deployment is None or deployment.config is None:
                return
            digest = digests.get(Key(namespace, deployment.config))
            if digest is None:  # no need to retry: the ConfigMap's creation is an event
                raise TerminalError(f"there is no ConfigMap {deployment.config}")
            if digest != deployment.digest:
                patch = {
                    "metadata": {"resourceVersion": deployment.version},  # so a late write fails
                    "spec": {"template": {"metadata": {"annotations": {DIGEST: digest}}}},
                }
                await manager.kube.patch(DEPLOYMENTS, key, patch)

        def users(change: Change[str]) -> list[Key]:
            return [each.key for each in deployments.values() if each.config == change.key.name]

        controller = manager.controller("reloader", reconcile, workers=4)
        controller.watch(deployments)
        controller.watch(digests, users)
        await manager.run()


if __name__ == "__main__":
    run(main)
