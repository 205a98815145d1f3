"""Watches the objects that a workload's signs are about, and records what they show."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from midplan.base.errors import suggest
from midplan.chaos.faults.writes import TOUCHED
from midplan.cluster.discovery import APIResource, all_served
from midplan.kube import Json, Key, Pod, Resource, Selection
from midplan.kube.resources import PODS
from midplan.runtime import Change, Informer
from midplan.runtime.conditions import REQUESTED_AT
from midplan.testbed.history.entries import Kind
from midplan.testbed.history.timeline import Timeline
from midplan.testbed.stage import watching
from midplan.testbed.trial.operator import Operator
from midplan.testbed.workload import Step
from midplan.testbed.workload.signs import Objects, Sign


class Signs:
    def __init__(self, operator: Operator, timeline: Timeline) -> None:
        self.step = operator.workload.steps[0]
        self.our_annotations = {REQUESTED_AT, TOUCHED}
        """A change to one of these is the testbed's own, and not the operator's."""
        self._operator, self._sandbox, self._timeline = operator, operator.sandbox, timeline
        self._served: list[APIResource] = []
        self._informers: dict[tuple[Resource, Selection], Informer[Json]] = {}
        self._found: dict[tuple[str, Objects], Informer[Json]] = {}
        self._armed = False
        self._stale: list[Sign] = []
        self._shown: dict[Kind, bool] = {}

    @asynccontextmanager
    async def recording(self, on_change: Callable[[], None]) -> AsyncIterator[list[APIResource]]:
        """Starts the watches, and waits for the first list of each, before any sign is tried.

        It yields the kinds that the cluster serves, once the workload's own are among them.
        """
        operator, steps, busy = (
            self._operator,
            self._operator.workload.steps,
            self._operator.workload.busy,
        )
        own = {
            s.name: await operator.resource_of(s, s.subject)
            for s in steps
            if isinstance(s.subject, dict)
        }
        self._served = await all_served(self._sandbox.kube)
        for step in steps:
            named = step.subject
            named = named if isinstance(named, Objects) else Objects(name=Key.of(named).name)
            subject = self._found[step.name, Objects()] = self._watch(
                step, named, own.get(step.name)
            )
            for sign in step.done, step.at_rest, step.failed, step.check, busy and busy.sign:
                if isinstance(sign, Sign):
                    watch = self._watch(step, sign.objects) if sign.objects.kind else subject
                    self._found[step.name, sign.objects] = watch
        informers = list(self._informers.values())
        async with watching(self._sandbox.stage, informers):
            for informer in informers:
                informer.on_change(self._changed)
                informer.on_change(lambda change: on_change())
            yield self._served

    def subject(self, step: Step | None = None) -> Informer[Json]:
        """Returns the watch of the object that a step acts on."""
        return self._found[(step or self.step).name, Objects()]

    def arm(self) -> None:
        """Begins to record the step's signs. Call it just before the step's action."""
        self._stale = [s for s in (self.step.done, self.step.failed) if s and self.holds(s)]
        self._shown, self._armed = {}, True

    def accept_what_holds(self) -> None:
        """Lets a sign count although it held before the action."""
        self._stale = []

    def disarm(self) -> None:
        self._armed = False

    def holds(self, sign: Sign, found: list[Json] | None = None) -> bool:
        try:
            return sign.holds(found or self._found[self.step.name, sign.objects].values())
        except ValueError as error:
            problem = f"the sign {sign.text} cannot be tried: {error}"
            self._timeline.fail(self._operator.mistake(self.step.key, problem))
            return False

    def shows_busy(self, sign: Sign, worker: Pod) -> tuple[bool, bool]:
        """Returns whether the sign holds, and whether it is about this very worker."""
        informer = self._found[self.step.name, sign.objects]
        if informer.resource == PODS and (own := informer.get(worker.key)):
            return self.holds(sign, [own]), True
        return informer.resource != PODS and self.holds(sign), False

    def look(self) -> None:
        step = self.step
        self._stale = list(filter(self.holds, self._stale))
        if not self._armed:
            return
        signs = list(filter(None, (step.done, step.at_rest)))
        done = step.done not in self._stale and all(map(self.holds, signs))
        self._show("ready", "not-ready", done, f"done: {step.sign}")
        if step.failed:
            failed = step.failed not in self._stale and self.holds(step.failed)
            self._show("gave-up", "tried-again", failed, step.failed.text)

    def written_by_operator(self, resource: Json | None) -> object:
        metadata = (resource or {}).get("metadata", {})
        annotations = (metadata.get("annotations") or {}).items()
        theirs = {name: text for name, text in annotations if name not in self.our_annotations}
        return (resource or {}).get("status"), theirs, metadata.get("finalizers")

    def _show(self, begins: Kind, ends: Kind, holds: bool, text: str) -> None:
        if holds != self._shown.get(begins, False):
            self._shown[begins] = holds
            self._timeline.note(
                "conditions", begins if holds else ends, text if holds else f"no longer {text}"
            )

    def _changed(self, change: Change[Json]) -> None:
        if change.old and change.new and change.new is self.subject().get(change.key):
            before, now = map(self.written_by_operator, (change.old, change.new))
            if before != now:
                self._timeline.note("conditions", "wrote", f"it wrote to {change.key.name}")
        self.look()

    def _watch(
        self, step: Step, objects: Objects, resource: Resource | None = None
    ) -> Informer[Json]:
        namespaced = True
        if not resource:
            every = self._served
            if not (served := next((each for each in every if each.has_name(objects.kind)), None)):
                hint = suggest(objects.kind, sorted({each.resource.kind.lower() for each in every}))
                raise self._operator.mistake(step.key, f"the cluster has no {objects.kind}. {hint}")
            resource, namespaced = served.resource, served.namespaced
        selection = objects.selection(self._sandbox.namespace, namespaced=namespaced)
        new: Informer[Json] = Informer(self._sandbox.kube, resource, dict, selection)
        return self._informers.setdefault((resource, selection), new)
