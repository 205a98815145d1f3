"""Lets go of the state's Secret and deletes the copies, once their object no longer needs them.

This is a controller of its own, because it has work to do when the Terraform object is gone, even
if someone removed that object's finalizer by hand.
"""

from collections.abc import Iterator
from typing import NamedTuple

from midplan.kube import Client, Json, Key, Object, Resource
from midplan.runtime import Change, Informer
from midplan.runtime.index import Index

from .deletion import is_terminating
from .prerequisites.copies import COPY_LABEL
from .prerequisites.owners import release
from .resource.status import OWNER_LABEL, TERRAFORMS, Terraform


class Listed(NamedTuple):
    """All that the controller caches of a ConfigMap or a Secret. It never caches the contents."""

    key: Key
    version: str
    owner: str | None
    copy_for: str | None
    """The UID of the object whose copy this is. If it is None, an owned Secret is a state."""
    deleting: bool

    @classmethod
    def decode(cls, raw: Json) -> "Listed":
        metadata = Object.model_validate(raw).metadata
        copy_for, owner = metadata.labels.get(COPY_LABEL), metadata.labels.get(OWNER_LABEL)
        if copy_for and metadata.owner_references:  # A copy stored by 0.1.0 has no such label.
            owner = metadata.owner_references[0].name
        deleting = metadata.deletion_timestamp is not None
        return cls(Key.of(raw), metadata.resource_version, owner, copy_for, deleting)

    def owners(self) -> list[Key]:
        return [Key(self.key.namespace, self.owner)] if self.owner else []


class Leftovers:
    def __init__(
        self, kube: Client, terraforms: Informer[Terraform], caches: list[Informer[Listed]]
    ) -> None:
        self._kube = kube
        self._terraforms = terraforms
        self._by_owner = {cache.resource: Index(cache, Listed.owners) for cache in caches}

    async def reconcile(self, key: Key) -> None:
        if not any(self._unneeded(key, self._terraforms.get(key))):
            return
        # The cache can lag, and lacks the objects of other shards.
        raw = await self._kube.find(TERRAFORMS, key)
        tf = Terraform.model_validate(raw) if raw else None
        for resource, item in list(self._unneeded(key, tf)):
            if item.copy_for:
                await self._kube.delete(resource, item.key)
            # Someone who deletes a state by name means it. One who deletes a namespace may not.
            elif tf is None or not await is_terminating(self._kube, key.namespace):
                await release(self._kube, item.key, key.name)

    def _unneeded(self, key: Key, tf: Terraform | None) -> Iterator[tuple[Resource, Listed]]:
        for resource, index in self._by_owner.items():
            for item in index.get(key):
                if tf and item.copy_for:
                    needed = item.copy_for == tf.uid and tf.spec.destroy_resources_on_deletion
                else:
                    needed = tf is not None and not item.deleting
                if not needed:
                    yield resource, item


def owner_of(change: Change[Listed]) -> list[Key]:
    return change.new.owners() if change.new else []
