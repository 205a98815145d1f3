"""Watches one run of a resource, before its workers and its signs are known."""

import asyncio
from contextlib import suppress

from midplan.base.errors import MidplanError
from midplan.chaos.faults import NO_FAULT
from midplan.kube import ApiError, Json, Key, Pod, Resource, Selection
from midplan.kube.resources import CRDS, PODS
from midplan.runtime import Informer
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.init.infer import Observation, SeenPod
from midplan.testbed.external.operator import ExternalOperator
from midplan.testbed.external.sandbox import ExternalSandbox, open_sandbox
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage import Stage, watching
from midplan.testbed.stage.pods import describe, is_running, read_log

_PERIOD = 0.3
_QUIET = 4.0
"""The run is over once it looks done, and the status has not changed for this long."""


async def observe(stage: Stage, file: TargetFile) -> Observation:
    """Runs the resource once and records it. The file's `workers`, `busy` and `done` are unused."""
    async with open_sandbox(stage, file, NO_FAULT) as sandbox:
        operator = ExternalOperator(sandbox, Timeline())
        await operator.start()
        resource = await operator.resource_of(file.workload.steps[0], file.resource)
        seen = Observation(sandbox.namespace, operator.pods(), await _schema(sandbox, resource))
        # On --context, only our own namespace is watched, because other pods are other people's.
        everywhere = Selection(sandbox.namespace if stage.cluster.name == "existing" else "")
        pods = Informer(sandbox.kube, PODS, Pod.model_validate, everywhere)
        async with watching(stage, [pods]):
            earlier = {pod.uid for pod in pods.values()}
            await sandbox.set_up()
            try:
                await sandbox.create_work(resource, file.resource)
            except ApiError as error:
                raise sandbox.refusal("resource", file.resource, error) from None
            stage.say(f"Watching {resource.kind} {Key.of(file.resource).name}")
            if not await _watch(sandbox, resource, pods, earlier, seen):
                workers = [each.pod for each in seen.pods.values()]
                shown = await describe(stage.cluster, [*operator.pods(), *workers])
                raise MidplanError(f"{seen.what_is_missing()}\n{shown}".strip())
        return seen


async def _watch(
    sandbox: ExternalSandbox,
    resource: Resource,
    pods: Informer[Pod],
    earlier: set[str],
    seen: Observation,
) -> bool:
    """Returns whether the run finished within the file's `wait`."""
    clock, scale = asyncio.get_running_loop().time, sandbox.stage.scale
    began, key = clock(), sandbox.key(Key.of(sandbox.file.resource).name)
    while (now := clock() - began) < sandbox.file.keys.wait * scale:
        status = (await sandbox.kube.find(resource, key) or {}).get("status") or {}
        if not seen.statuses or status != seen.statuses[-1][1]:
            seen.statuses.append((now, status))
        new = {pod.uid: pod for pod in pods.values() if pod.uid not in earlier}
        for pod in filter(is_running, new.values()):
            seen.pods.setdefault(pod.uid, SeenPod(pod, now))
        for uid, each in seen.pods.items():
            each.pod = new.get(uid, each.pod)
            if each.ended is None:
                if uid not in new or each.pod.deleting or not is_running(each.pod):
                    each.ended = now
                elif log := await read_log(sandbox.cluster, each.pod):
                    each.lines += [(now, line) for line in log.splitlines()[len(each.lines) :]]
        if seen.looks_done() and now - seen.statuses[-1][0] > _QUIET * scale:
            return True
        await asyncio.sleep(_PERIOD)
    return False


async def _schema(sandbox: ExternalSandbox, resource: Resource) -> Json:
    """Returns the schema of the resource's kind, or {} if it has no CRD that may be read."""
    group, _, version = resource.api_version.rpartition("/")
    with suppress(ApiError):
        crd = await sandbox.kube.get(CRDS, Key("", f"{resource.plural}.{group}"))
        for each in crd["spec"]["versions"]:
            if each["name"] == version:
                return dict(each["schema"]["openAPIV3Schema"])
    return {}
