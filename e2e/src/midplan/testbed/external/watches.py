"""Follows the objects that a target file's signs are about."""

import asyncio
from collections.abc import Callable

from midplan.base.errors import suggest
from midplan.cluster.discovery import all_served
from midplan.kube import Json, Resource, Selection
from midplan.runtime import Change, Informer
from midplan.testbed.external.file.kubectl_wait import Objects
from midplan.testbed.external.file.objects import NAMESPACE
from midplan.testbed.external.file.signs import Sign
from midplan.testbed.external.sandbox import ExternalSandbox


class Watch:
    """One sign, and the objects that it is about."""

    def __init__(self, sign: Sign, informer: Informer[Json]) -> None:
        self.sign, self.informer = sign, informer
        self._ever_there = self._stale = False
        self._clock = asyncio.get_running_loop().time
        self._held, self._changed_at = False, self._clock()
        informer.on_change(self._seen)

    def holds(self) -> bool:
        """Returns whether the sign holds.

        A wait for a deletion does not hold before its object has been seen.
        """
        return self._ever_there and not self._stale and self.sign.holds(self.informer.values())

    def unchanged_for(self) -> float:
        """Returns the seconds since the sign last began or ceased to hold."""
        return self._clock() - self._changed_at

    def ignore_until_it_lapses(self) -> None:
        self._stale = self.holds()

    def _seen(self, change: Change[Json]) -> None:
        self._ever_there = True
        self._stale = self._stale and self.sign.holds(self.informer.values())
        if self.holds() != self._held:
            self._held, self._changed_at = not self._held, self._clock()


class Watches:
    """The informers behind a trial's signs. Add every watch, and only then run `informers`."""

    def __init__(self, sandbox: ExternalSandbox) -> None:
        self._sandbox = sandbox
        self._informers: dict[tuple[Resource, Selection], Informer[Json]] = {}

    @property
    def informers(self) -> list[Informer[Json]]:
        return list(self._informers.values())

    def of_one(self, resource: Resource, name: str) -> Informer[Json]:
        return self._of(
            resource, Selection(self._sandbox.namespace, fields=f"metadata.name={name}")
        )

    async def add(self, key: str, sign: Sign, by_default: Informer[Json]) -> Watch:
        """Watches a sign, whose key in the target file is `key`.

        It raises UsageError if the cluster lacks the sign's kind.
        """
        return Watch(sign, await self._find(key, sign.objects) if sign.objects.kind else by_default)

    def on_change(self, handler: Callable[[], None]) -> None:
        for informer in self.informers:
            informer.on_change(lambda change: handler())

    async def _find(self, key: str, objects: Objects) -> Informer[Json]:
        sandbox = self._sandbox
        every = await all_served(sandbox.kube)
        if not (served := next((each for each in every if each.has_name(objects.kind)), None)):
            hint = suggest(objects.kind, sorted({each.resource.kind.lower() for each in every}))
            raise sandbox.file.document.error((key,), f"the cluster has no {objects.kind}. {hint}")
        namespace, labels, name = (
            text.replace(NAMESPACE, sandbox.namespace)
            for text in (objects.namespace or NAMESPACE, objects.labels, objects.name)
        )
        fields = f"metadata.name={name}" if name else ""
        return self._of(
            served.resource, Selection(namespace if served.namespaced else "", labels, fields)
        )

    def _of(self, resource: Resource, selection: Selection) -> Informer[Json]:
        new: Informer[Json] = Informer(self._sandbox.kube, resource, dict, selection)
        return self._informers.setdefault((resource, selection), new)
