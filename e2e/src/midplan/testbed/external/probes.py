"""Tests whether a silent operator is alive, by changing its object and by creating a sibling.

The run with no fault gets the same probes, because some healthy operators answer neither.
"""

import secrets
from contextlib import suppress

from midplan.kube import ApiError, Json, Key
from midplan.runtime import Change, Informer
from midplan.runtime.conditions import REQUESTED_AT
from midplan.testbed.external.file.objects import filled_in, patched
from midplan.testbed.external.sandbox import ExternalSandbox
from midplan.testbed.stage import WaitTimeout
from midplan.testbed.verdict.entries import Sibling
from midplan.testbed.verdict.timeline import Timeline


class Probes:
    def __init__(
        self, sandbox: ExternalSandbox, timeline: Timeline, subject: Informer[Json], manifest: Json
    ) -> None:
        """`subject` watches the object that the operator works on, made from `manifest`."""
        self.wrote = False
        """True if the operator wrote to the object between the fault and the nudge."""
        self._sandbox, self._timeline = sandbox, timeline
        self._subject, self._manifest = subject, manifest
        self._our_annotations = {REQUESTED_AT}
        self._nudged = False
        self._last_write = 0.0
        subject.on_change(self._changed)

    async def patch(self, patch: Json) -> None:
        """Patches the object, in such a way that the change is not taken for the operator's."""
        sandbox = self._sandbox
        self._our_annotations |= set((patch.get("metadata") or {}).get("annotations") or ())
        key = sandbox.key(Key.of(self._manifest).name)
        await sandbox.kube.patch(self._subject.resource, key, filled_in(patch, sandbox.namespace))

    async def nudge(self) -> None:
        usual = {"metadata": {"annotations": {REQUESTED_AT: secrets.token_hex(4)}}}
        self._nudged = True
        if self._subject.values():
            try:
                await self.patch(self._sandbox.file.keys.nudge or usual)
            except ApiError as error:
                raise WaitTimeout(f"the cluster refused the nudge: {error}") from None

    async def nudge_at_rest(self, within: float) -> bool:
        """Nudges an operator that has finished, and returns whether it answers.

        It first waits for the operator to stop writing, so that no other write passes for an
        answer.
        """
        stage = self._sandbox.stage

        def quiet() -> bool:
            return self._timeline.now() - self._last_write > within * stage.scale

        try:
            await stage.eventually("quiet", quiet, 2 * within)
        except WaitTimeout:
            return False
        await self.nudge()
        return await self._timeline.wait_for("nudge-handled", within=within * stage.scale)

    async def try_sibling(self, within: float) -> Sibling:
        """Creates a copy of the object.

        The operator has answered if it writes to the copy, or starts a worker.
        """
        sandbox, resource = self._sandbox, self._subject.resource
        name = f"{Key.of(self._manifest).name[:40]}-sibling"
        workers = {pod.uid for pod in sandbox.workers()}
        copy = patched(self._manifest, {"metadata": {"name": name}})
        created = await sandbox.create("sibling", resource, copy)

        async def answered() -> bool:
            now = await sandbox.kube.find(resource, sandbox.key(name))
            started = any(pod.uid not in workers for pod in sandbox.workers())
            return started or self._operator_fields(now) != self._operator_fields(created)

        with suppress(WaitTimeout):
            await sandbox.stage.eventually("an answer", answered, within, every=0.3)
            return Sibling(text="a sibling object was taken up", answered=True)
        return Sibling(text="a sibling object was ignored", answered=False)

    def _changed(self, change: Change[Json]) -> None:
        if not change.old or self._operator_fields(change.old) == self._operator_fields(change.new):
            return
        self._last_write = self._timeline.now()
        if not self._nudged:
            self.wrote = self._timeline.seen("injected")
        elif not self._timeline.seen("nudge-handled"):
            self._timeline.note("queue", "nudge-handled", "the change was answered")

    def _operator_fields(self, resource: Json | None) -> object:
        metadata = (resource or {}).get("metadata", {})
        annotations = (metadata.get("annotations") or {}).items()
        theirs = {name: text for name, text in annotations if name not in self._our_annotations}
        return (resource or {}).get("status"), theirs, metadata.get("finalizers")
