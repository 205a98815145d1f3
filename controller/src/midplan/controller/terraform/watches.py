"""Which changes queue which Terraform objects. Our own status writes never queue their object."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any

from midplan.kube import Json, Key, Pod, Resource, Selection
from midplan.kube.resources import CONFIG_MAPS, CRDS
from midplan.runtime import Change, Controller, Informer, Manager
from midplan.runtime.index import Index

from .leftovers import Listed
from .prerequisites.inputs import referred_to
from .prerequisites.owners import NOT_OWNED
from .prerequisites.sources import FLUX_SOURCES, artifact_of
from .resource.status import FINALIZER, RUNNER_LABEL, Terraform
from .run.pod_status import why_gone
from .run.pods import RunnerPods
from .run.publish import plan_name


class Watches:
    def __init__(
        self, manager: Manager, controller: Controller, cache: Informer[Terraform], namespace: str
    ) -> None:
        self._manager = manager
        self._controller = controller
        self._cache = cache
        self._namespace = namespace
        self._referrers = Index(cache, _watched_objects)
        self._sharing = Index(cache, _namespace_if_sharing)

    def install(
        self, pod_cache: Informer[Pod], pods: RunnerPods, references: list[Informer[Listed]]
    ) -> None:
        manager, controller = self._manager, self._controller
        controller.watch(self._cache, self._terraform_changed)
        controller.watch(pod_cache, partial(self._pod_changed, pods))
        for informer in references:
            self._watch_references(informer)
        for resource in FLUX_SOURCES.values():
            crd = f"{resource.plural}.{resource.api_version.partition('/')[0]}"
            served = manager.informer(CRDS, _serves_v1, Selection(fields=f"metadata.name={crd}"))
            manager.job(crd, partial(self._watch_while_served, served, Key("", crd), resource))

    async def _watch_while_served(self, crds: Informer[bool], crd: Key, resource: Resource) -> None:
        """Flux can be installed or removed at any time, so its CRDs say when to watch its kinds."""
        while True:
            await crds.until(crd, bool)
            sources = self._manager.informer(resource, artifact_of, Selection(self._namespace))
            self._watch_references(sources, initial=True)
            try:
                async with asyncio.TaskGroup() as tasks:
                    watching = tasks.create_task(sources.run())
                    await crds.until(crd, lambda served: not served)
                    watching.cancel()
            finally:
                self._manager.informers.remove(sources)

    def _watch_references(self, informer: Informer[Any], *, initial: bool = False) -> None:
        def referrers(change: Change[Any]) -> list[Key]:
            if change.old == change.new or (change.initial and not initial):
                return []
            return [tf.key for tf in self._referrers.get((informer.resource.kind, change.key))]

        self._controller.watch(informer, referrers)

    def _terraform_changed(self, change: Change[Terraform]) -> Iterator[Key]:
        old, new = change.old, change.new
        if new and (old is None or _request(old) != _request(new) or _tampered_with(old, new)):
            yield change.key
        if _readiness(old) != _readiness(new) and not change.initial:
            dependants = self._referrers.get(("Terraform", change.key))
            yield from (dependant.key for dependant in dependants if not dependant.ready)
        if old and new is None:
            yield from (other.key for other in self._sharing.get(old.key.namespace))
        if old and (new is None or old.spec.depends_on != new.spec.depends_on):
            for ref in old.spec.depends_on:
                dependency = self._cache.get(old.sibling(ref.name))
                if dependency and dependency.deleting:
                    yield dependency.key

    def _pod_changed(self, pods: RunnerPods, change: Change[Pod]) -> Iterator[Key]:
        pod = change.new or change.old
        assert pod
        tf = self._cache.get(Key(pod.key.namespace, pod.metadata.labels[RUNNER_LABEL]))
        if tf is None or change.key in pods.in_use:
            return
        stray = change.old is None  # A create that was reported as failed can still commit.
        awaited = any(c.pod_uid == pod.uid and c.call != "Plan" for c in tf.status.calls)
        if stray or (awaited and why_gone(change.new)):
            yield tf.key


def _watched_objects(tf: Terraform) -> list[tuple[str, Key]]:
    named = [*referred_to(tf.spec), (CONFIG_MAPS.kind, plan_name(tf))]
    return [(kind, tf.sibling(name)) for kind, name in named]


def _namespace_if_sharing(tf: Terraform) -> list[str]:
    """An object that shares its state with another one waits for that one to go."""
    ready = tf.status.condition("Ready")
    return [tf.key.namespace] if ready and ready.reason in (NOT_OWNED, "StateShared") else []


def _tampered_with(old: Terraform, new: Terraform) -> bool:
    """Returns whether someone else has just edited the status, or removed our finalizer."""
    edited = old.status != new.status and not new.status.unedited
    unguarded = FINALIZER in old.metadata.finalizers and FINALIZER not in new.metadata.finalizers
    return edited or (unguarded and not new.deleting)


def _serves_v1(crd: Json) -> bool:
    return any(v["name"] == "v1" and v["served"] for v in crd["spec"]["versions"])


def _request(tf: Terraform) -> object:
    return tf.metadata.generation, tf.requested_at, tf.deleting


def _readiness(tf: Terraform | None) -> object:
    stalled = tf and tf.status.condition("Stalled")
    return tf and (tf.ready, tf.metadata.generation, bool(stalled))
