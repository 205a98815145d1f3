"""Watches one run of a resource, before its workers and its signs are known."""

import asyncio
import re
from contextlib import suppress
from fnmatch import fnmatchcase

from midplan.cluster.discovery import all_served, find_kind
from midplan.kube import ApiError, Json, Key, Pod, Resource, Selection
from midplan.kube.resources import PODS
from midplan.kube.transport import Request
from midplan.runtime import Informer
from midplan.testbed.external.containers import likely_main, with_main_first
from midplan.testbed.external.init.calls import Onlooker
from midplan.testbed.external.init.infer import QUIET_AFTER_SUCCESS, Observation, SeenPod
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.stage import watching
from midplan.testbed.stage.pods import read_log, short_state
from midplan.testbed.workload.objects import NAMESPACE
from midplan.testbed.workload.signs import Objects, Sign

_PERIOD = 0.3
_GENERATED = re.compile(r"-(?=[a-z]*\d)[a-z0-9]{5,}\b|-[bcdfghj-np-tv-xz]{5,}\b")


class Watcher:
    def __init__(
        self, sandbox: ExternalSandbox, resource: Resource, calls: Onlooker, seen: Observation
    ) -> None:
        self._sandbox, self._kube, self._file = sandbox, sandbox.kube, sandbox.file
        self._resource, self._calls, self._seen = resource, calls, seen
        self._key = sandbox.key(Key.of(self._file.resource).name.replace(NAMESPACE, seen.namespace))
        self._given: set[tuple[str, str]] = set()
        """The objects of `setup`, as Onlooker.made has them. The operator may change them."""

    async def run(self, done: Sign | None) -> None:
        """Creates the resource, and records until the run is over or the file's `wait` is."""
        sandbox, seen, stage = self._sandbox, self._seen, self._sandbox.stage
        # On --context, only our own namespace is watched, because other pods are other people's.
        everywhere = Selection(sandbox.namespace if stage.cluster.name == "existing" else "")
        pods = Informer(self._kube, PODS, self._decode, everywhere)
        await sandbox.set_up()
        place = await self._locate(done.objects if done else Objects())
        async with watching(stage, [pods]):
            earlier = {pod.uid for pod in pods.values()}
            await self._note_what_is_given(pods.values())
            before, self._calls.namespace = await self._objects(), sandbox.namespace
            try:
                created = await sandbox.create_work(self._resource, self._file.resource)
            except ApiError as error:
                raise sandbox.refusal("resource", self._file.resource, error) from None
            seen.facts.record(0, before | {"": created})
            stage.say(f"Watching {self._resource.kind} {self._key.name}")
            clock = asyncio.get_running_loop().time
            began = clock()
            while not seen.ended and clock() - began < self._file.keys.wait * stage.scale:
                await asyncio.sleep(_PERIOD)
                now = (clock() - began) / stage.scale
                for pod in pods.values():
                    if pod.uid not in earlier:
                        seen.pods.setdefault(pod.uid, SeenPod(pod))
                await self._look_at_pods(now, pods)
                seen.facts.record(now, await self._objects())
                seen.wrote_at = (self._calls.wrote_at - began) / stage.scale
                seen.ended = await self._has_held(done, place, now) if done else seen.is_over(now)

    def _decode(self, raw: Json) -> Pod:
        pod = Pod.model_validate(raw)
        return with_main_first(pod, likely_main(pod))

    async def _note_what_is_given(self, pods: list[Pod]) -> None:
        """A pod that never calls the API server, such as a database, may be the worker."""
        sandbox, seen = self._sandbox, self._seen
        installed = {pod.uid for pod in seen.installed}
        homes = {sandbox.namespace, *(Key.of(each).namespace for each in self._file.setup)}
        for pod in (pod for pod in pods if pod.ready and not pod.deleting):
            silent = bool(sandbox.stage.proxy) and pod.uid not in self._calls.callers
            offered = silent if pod.uid in installed else pod.key.namespace in homes
            if offered:
                log = await read_log(sandbox.cluster, pod) or ""
                lines = [(0.0, line) for line in log.splitlines()]
                seen.pods[pod.uid] = SeenPod(pod, 0.0, lines=lines, earlier=True)
        for each in self._file.setup:
            served = await find_kind(self._kube, each["apiVersion"], each["kind"])
            if served and served.namespaced:
                self._given.add((served.resource.path(sandbox.namespace), Key.of(each).name))

    async def _look_at_pods(self, now: float, pods: Informer[Pod]) -> None:
        for each in (each for each in self._seen.pods.values() if each.ended is None):
            found = pods.get(each.pod.key)
            found = found if found and found.uid == each.pod.uid else None
            each.pod, state = found or each.pod, short_state(found)
            if state == "running" or state.startswith("exited"):
                each.started = now if each.started is None else each.started
            if state == "running":
                log = await read_log(self._sandbox.cluster, each.pod) or ""
                each.lines += [(now, line) for line in log.splitlines()[len(each.lines) :]]
            elif state != "pending":
                each.ended = now

    async def _objects(self) -> dict[str, Json]:
        """Returns the resource and what the operator wrote to, by the names that a sign uses."""
        wanted, found = self._given | self._calls.made, {}
        own = self._resource.path(self._key.namespace)
        for path in {own, *(path for path, _ in wanted)}:
            listing = await self._kube.request(Request("GET", path))
            for each in listing.get("items") or ():
                name = Key.of(each).name
                if (path, name) == (own, self._key.name):
                    found[""] = each
                elif any(p == path and fnmatchcase(name, pattern) for p, pattern in wanted):
                    found[self._name_of(path, each)] = each
        return {name: each for name, each in found.items() if name != "?"}

    def _name_of(self, path: str, one: Json) -> str:
        """An object with a generated name goes by its labels. With none, its name is "?"."""
        parts, metadata = path.split("/"), one["metadata"]
        plural = f"{parts[-1]}.{parts[2]}" if parts[1] == "apis" else parts[-1]
        name = metadata["name"].replace(self._key.namespace, NAMESPACE)
        generated = _GENERATED.search(name.replace(self._key.name, ""))
        if not (generated or metadata.get("generateName")):
            return f"{plural}/{name}"
        labels = (metadata.get("labels") or {}).items()
        steady = ",".join(f"{k}={v}" for k, v in labels if not _GENERATED.search(f"-{v}"))
        return f"{plural} -l {steady}" if steady else "?"

    async def _locate(self, objects: Objects) -> tuple[Resource, Selection]:
        home = self._seen.namespace
        if not objects.kind:
            return self._resource, Objects(name=self._key.name).selection(home)
        for served in await all_served(self._kube):
            if served.has_name(objects.kind):
                return served.resource, objects.selection(home, namespaced=served.namespaced)
        raise self._file.document.error(("done",), f"the cluster has no {objects.kind}")

    async def _has_held(self, done: Sign, place: tuple[Resource, Selection], now: float) -> bool:
        seen, holds = self._seen, False
        with suppress(ValueError):  # A trial reports a sign that cannot be tried, with its line.
            holds = done.holds((await self._kube.list(*place)).items)
        seen.done_at = (seen.done_at or now) if holds else None
        return now - (seen.done_at or now) > QUIET_AFTER_SUCCESS
