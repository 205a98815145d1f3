"""Waits until what an install has made is ready: its pods, its webhooks and its APIs."""

import time
from collections.abc import Collection

from midplan.kube import Client, Json, Key, Pod, Resource, Selection
from midplan.kube.resources import PODS
from midplan.testbed.external.startup import why_cannot_start
from midplan.testbed.external.webhook_probe import why_unavailable, why_unreachable
from midplan.testbed.external.webhooks import API_SERVICES, Webhook, find_registrations
from midplan.testbed.stage import Stage, WaitTimeout
from midplan.testbed.stage.pods import describe
from midplan.testbed.workload.objects import WORKLOADS, is_rolled_out, runs_pods, title

_SAY_EVERY = 30.0


def makes_pod(manifest: Json, pod: Pod) -> bool:
    if manifest["kind"] in WORKLOADS and Key.of(manifest).namespace == pod.key.namespace:
        labels = manifest["spec"]["template"].get("metadata", {}).get("labels") or {}
        return bool(labels) and labels.items() <= pod.metadata.labels.items()
    return bool(manifest["kind"] == "Pod" and Key.of(manifest) == pod.key)


class Readiness:
    """`owner` refers to the install's own namespace, in which webhooks are probed."""

    def __init__(self, stage: Stage, kube: Client, owner: Json, within: float) -> None:
        self._stage, self._kube, self._owner, self._within = stage, kube, owner, within
        self._awaits_optional = True

    async def wait(self, objects: Collection[Json]) -> None:
        """Raises WaitTimeout with the cause: at once if waiting cannot help, or else in the end."""
        lack, optional, said_at = "", False, time.monotonic()

        async def ready() -> bool:
            nonlocal lack, optional, said_at
            if time.monotonic() > said_at + _SAY_EVERY:
                said_at = time.monotonic()
                self._stage.say(f"Still waiting, as {lack}")
            if required := await self._lacking_pods(objects) or await self._lacking_api(objects):
                lack, optional = required, False
                return False
            webhooks = await self._webhooks(objects)
            for kind in (False, True) if self._awaits_optional else (False,):
                chosen = [each for each in webhooks if each.optional == kind]
                if why := await why_unreachable(self._kube, chosen, self._owner):
                    lack, optional = why, kind
                    return False
            return True

        try:
            await self._stage.eventually("it", ready, self._within, every=0.5)
        except WaitTimeout as error:
            if not optional:
                pods = await self._pods(objects)
                unready = [pod for pod in pods if not pod.ready]
                seen = await describe(self._stage.cluster, unready or pods)
                cause = ". ".join(filter(None, [str(error), lack, seen]))
                raise WaitTimeout(f"the installed operator is not ready: {cause}") from None
            self._stage.say(f"Going on, as its failurePolicy is Ignore, though {lack}")
            self._awaits_optional = False
        except _CannotStart as error:
            raise WaitTimeout(f"the installed operator is not ready: {error}") from None

    async def _lacking_pods(self, objects: Collection[Json]) -> str | None:
        pods = await self._pods(objects)
        workloads = [each for each in objects if each["kind"] in WORKLOADS]
        waiting = [each for each in workloads if not await self._is_rolled_out(each)]
        if why := await why_cannot_start(self._stage, pods, waiting):
            raise _CannotStart(why)
        if waiting:
            return f"{title(waiting[0])} lacks ready pods"
        for pod in pods:
            if not pod.controller and not pod.ready and pod.status.phase in ("Pending", "Running"):
                return f"Pod {pod.key.name} is not ready"
        return None

    async def _lacking_api(self, objects: Collection[Json]) -> str | None:
        if self._routes_services:
            for each in await find_registrations(self._kube, objects):
                if each.resource == API_SERVICES and (
                    why := await why_unavailable(self._kube, each)
                ):
                    return why
        return None

    async def _webhooks(self, objects: Collection[Json]) -> list[Webhook]:
        found = await find_registrations(self._kube, objects)
        webhooks = [webhook for each in found for webhook in each.webhooks]
        return [each for each in webhooks if self._routes_services or "url" in each.client_config]

    @property
    def _routes_services(self) -> bool:
        """The local cluster has no kube-proxy, so what is behind a Service never answers there."""
        return self._stage.cluster.name != "local"

    async def _pods(self, objects: Collection[Json]) -> list[Pod]:
        namespaces = {Key.of(each).namespace for each in objects if runs_pods(each)}
        listings = [await self._kube.list(PODS, Selection(name)) for name in namespaces]
        pods = (Pod.model_validate(raw) for listing in listings for raw in listing.items)
        return [pod for pod in pods if not pod.deleting and any(makes_pod(o, pod) for o in objects)]

    async def _is_rolled_out(self, manifest: Json) -> bool:
        kind = manifest["kind"]
        resource = Resource(manifest["apiVersion"], kind, f"{kind.lower()}s")
        return is_rolled_out(await self._kube.find(resource, Key.of(manifest)))


class _CannotStart(Exception):
    pass
