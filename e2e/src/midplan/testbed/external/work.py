"""The work that another operator is given, and the signs of how it is going."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from midplan.chaos.victim import Missed
from midplan.cluster.tools import ToolFailed
from midplan.kube import ApiError, Json, Key, Pod, Resource
from midplan.runtime import Informer
from midplan.testbed.external.file.objects import patched, reverse_patch
from midplan.testbed.external.probes import Probes
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.external.startup import OperatorPods
from midplan.testbed.external.watches import Watch, Watches
from midplan.testbed.verdict.timeline import Timeline


@dataclass
class Work:
    """The work of one trial.

    `subject` watches the resource, or at `idle` the object that a trigger creates.
    """

    sandbox: ExternalSandbox
    watches: Watches
    resource: Resource
    subject: Informer[Json]
    probes: Probes
    at_point: Watch | None
    """Watches the sign that the worker is busy or idle. It is None if that is a log line."""
    done: Watch
    failed: Watch | None
    idle: bool
    _undo_hang: Json | None = None

    @classmethod
    async def prepare(
        cls, sandbox: ExternalSandbox, pods: OperatorPods, timeline: Timeline, *, idle: bool
    ) -> Self:
        file, watches = sandbox.file, Watches(sandbox)
        keys, manifest = file.keys, file.resource
        resource = await pods.await_kind("resource", manifest)
        subject = first = watches.of_one(resource, Key.of(manifest).name)
        at_point, done = None, keys.done
        if idle and keys.trigger:
            at_point = await watches.add("trigger", keys.trigger.after, first)
            done = keys.trigger.done or done
            if file.trigger_object:
                manifest = file.trigger_object
                kind = await pods.await_kind("trigger", manifest)
                subject = watches.of_one(kind, Key.of(manifest).name)
        elif keys.busy and not keys.busy.log:
            at_point = await watches.add("busy", keys.busy, subject)
        return cls(
            sandbox,
            watches,
            resource,
            subject,
            Probes(sandbox, timeline, subject, manifest),
            at_point,
            await watches.add("done", done, subject),
            await watches.add("failed", keys.failed, subject) if keys.failed else None,
            idle,
        )

    def subject_now(self) -> Json | None:
        return next(iter(self.subject.values()), None)

    def status(self) -> str:
        statuses = (each.get("status") for each in (self.at_point or self.done).informer.values())
        return json.dumps(next(statuses, None))[:2000]

    async def begin(self, *, hanging: bool) -> str:
        """Creates the resource, and returns its UID.

        For a hang, the resource has the file's hang patch from the start, except at `idle`.
        """
        manifest, hang = self.sandbox.file.resource, self.sandbox.file.keys.hang
        if hanging and hang and hang.patch and not self.idle:
            manifest, self._undo_hang = (
                patched(manifest, hang.patch),
                reverse_patch(manifest, hang.patch),
            )
        created = await self.sandbox.create("resource", self.resource, manifest)
        return str(created["metadata"]["uid"])

    async def trigger(self) -> None:
        file = self.sandbox.file
        assert file.keys.trigger
        if manifest := file.trigger_object:
            if self._undo_hang and file.keys.hang:
                manifest = patched(manifest, file.keys.hang.patch)
            await self.sandbox.create("trigger", self.subject.resource, manifest)
        else:
            await self._patch("trigger", file.keys.trigger.patch or {})

    async def hang(self, worker: Pod) -> str:
        """Makes the work hang, and returns a sentence that says how."""
        cluster, file = self.sandbox.cluster, self.sandbox.file
        hang = file.keys.hang
        assert hang
        if hang.patch:
            if self.idle:
                self._undo_hang = reverse_patch(
                    file.trigger_object or self.subject_now(), hang.patch
                )
                if not file.trigger_object:
                    await self._patch("hang", hang.patch)
            return "the file's patch for a hang is in force"
        container = worker.status.container_statuses[0].name
        place = "--namespace", worker.key.namespace, worker.key.name, "--container", container
        try:
            command = await cluster.kubectl_command("exec", *place, "--", *hang.exec or ())
            await cluster.tools().run(*command)
        except ToolFailed as error:
            raise Missed(f"the file's command for a hang failed: {error}") from None
        return "the file's command for a hang has run in the pod"

    async def end_hang(self) -> None:
        """Undoes the hang patch, so that a retry can finish."""
        if undo := self._undo_hang:
            self._undo_hang = None
            with suppress(ApiError):  # The field may be immutable.
                await self.probes.patch(undo)

    async def _patch(self, key: str, patch: Json) -> None:
        try:
            await self.probes.patch(patch)
        except ApiError as error:
            if not error.status:
                raise
            raise self.sandbox.file.document.error((key,), f"it was refused: {error}") from None
