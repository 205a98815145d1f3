"""Which changes queue which Terraform objects. Our own status writes never queue their object."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from midplan.controller.terraform.api import FINALIZER, RUNNER_LABEL, Terraform
from midplan.controller.terraform.inputs import references
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.pod_state import why_gone
from midplan.controller.terraform.publish import plan_name
from midplan.controller.terraform.sources import FLUX_SOURCES, artifact_of
from midplan.kube import Json, Key, Pod, Resource, Selection
from midplan.kube.resources import CONFIG_MAPS, CRDS, SECRETS
from midplan.runtime import Change, Controller, Informer, Manager


class Triggers:
    def __init__(
        self, manager: Manager, controller: Controller, parts: Parts, namespace: str
    ) -> None:
        self._manager = manager
        self._controller = controller
        self._parts = parts
        self._namespace = namespace
        self._users: dict[tuple[str, Key], set[Key]] = defaultdict(set)

    def install(self) -> None:
        manager, controller = self._manager, self._controller
        self._parts.terraforms.on_change(self._index)
        controller.watch(self._parts.terraforms, self._terraform_changed)
        controller.watch(self._parts.pods, self._pod_changed)
        # Names and versions only: no Secret's or ConfigMap's contents is ever cached.
        names = Selection(self._namespace, metadata_only=True)
        for resource in CONFIG_MAPS, SECRETS:
            self._watch_references(manager.informer(resource, _version, names))
        for resource in FLUX_SOURCES.values():
            crd = f"{resource.plural}.{resource.api_version.partition('/')[0]}"
            served = manager.informer(CRDS, _serves_v1, Selection(fields=f"metadata.name={crd}"))
            manager.job(crd, partial(self._watch_while_served, served, Key("", crd), resource))

    async def _watch_while_served(self, crds: Informer[bool], crd: Key, resource: Resource) -> None:
        """Flux may be installed after us, be too old, or go. A missing kind is not polled for."""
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
        def users(change: Change[Any]) -> Iterable[Key]:
            news = change.old != change.new and (initial or not change.initial)
            return self._users.get((informer.resource.kind, change.key), ()) if news else ()

        self._controller.watch(informer, users)

    def _terraform_changed(self, change: Change[Terraform]) -> Iterator[Key]:
        old, new = change.old, change.new
        if new and (old is None or _request(old) != _request(new) or _damaged(old, new)):
            yield change.key
        if _readiness(old) != _readiness(new) and not change.initial:
            for key in self._users.get(("Terraform", change.key), ()):
                if (dependant := self._parts.terraforms.get(key)) and not dependant.ready:
                    yield key
        if old and (new is None or old.spec.depends_on != new.spec.depends_on):
            for ref in old.spec.depends_on:
                dependency = self._parts.terraforms.get(old.sibling(ref.name))
                if dependency and dependency.deleting:
                    yield dependency.key

    def _pod_changed(self, change: Change[Pod]) -> Iterator[Key]:
        pod = change.new or change.old
        assert pod
        tf = self._parts.terraforms.get(Key(pod.key.namespace, pod.metadata.labels[RUNNER_LABEL]))
        if tf is None or change.key in self._parts.runners.in_use:
            return
        stray = change.old is None  # as from a create that was reported as failed, yet committed
        awaited = any(c.pod_uid == pod.uid and c.call != "Plan" for c in tf.status.calls)
        if stray or (awaited and why_gone(change.new)):
            yield tf.key

    def _index(self, change: Change[Terraform]) -> None:
        if change.old and change.new and _request(change.old) == _request(change.new):
            return
        for kind, name in _watched_by(change.old) if change.old else ():
            entry = kind, Key(change.key.namespace, name)
            self._users[entry].discard(change.key)
            if not self._users[entry]:
                del self._users[entry]
        for kind, name in _watched_by(change.new) if change.new else ():
            self._users[kind, Key(change.key.namespace, name)].add(change.key)


def _watched_by(tf: Terraform) -> Iterator[tuple[str, str]]:
    yield from references(tf.spec)
    yield CONFIG_MAPS.kind, plan_name(tf)


def _damaged(old: Terraform, new: Terraform) -> bool:
    """Whether someone else has just edited the status, or taken our finalizer away."""
    edited = old.status != new.status and not new.status.intact
    unguarded = FINALIZER in old.metadata.finalizers and FINALIZER not in new.metadata.finalizers
    return edited or (unguarded and not new.deleting)


def _version(raw: Json) -> str:
    return str(raw["metadata"]["resourceVersion"])


def _serves_v1(crd: Json) -> bool:
    return any(v["name"] == "v1" and v["served"] for v in crd["spec"]["versions"])


def _request(tf: Terraform) -> object:
    return tf.metadata.generation, tf.requested_at, tf.deleting


def _readiness(tf: Terraform | None) -> object:
    stalled = tf and tf.status.condition("Stalled")
    return tf and (tf.ready, tf.metadata.generation, bool(stalled))
