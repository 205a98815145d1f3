"""Reading the ConfigMaps and Secrets that a spec refers to.

`kubectl delete -f` deletes them together with the Terraform object, whose destroy still needs them.
So an object that destroys on deletion keeps a copy of each, as it was last applied.
"""

import base64
import hashlib

from midplan.kube import ApiError, Client, Json, Key, Resource, Selection, Unavailable
from midplan.kube.resources import CONFIG_MAPS, SECRETS

from ..resource.status import TERRAFORMS, Terraform
from ..resource.writer import StatusWriter

COPY_LABEL = "midplan.dev/inputs-of"
_CONTENTS = ("data", "binaryData")


class References:
    def __init__(self, kube: Client, tf: Terraform) -> None:
        self._kube = kube
        self._tf = tf
        self._found: dict[Resource, dict[str, Json]] = {CONFIG_MAPS: {}, SECRETS: {}}

    async def read(self, kind: str, name: str) -> dict[str, bytes] | None:
        """Returns the object's `data`, or None if there is no such object."""
        raw = await self.find(SECRETS if kind == "Secret" else CONFIG_MAPS, name)
        if raw is None:
            return None
        decode = base64.b64decode if kind == "Secret" else str.encode
        return {key: decode(value) for key, value in raw.get("data", {}).items()}

    async def find(self, resource: Resource, name: str) -> Json | None:
        raw = await self._kube.find(resource, self._tf.sibling(name))
        if raw is None and self._tf.deleting:
            raw = await self._kube.find(resource, self._copy_of(name))
        if raw is not None:
            self._found[resource][name] = raw
        return raw

    async def save_copies(self, writer: StatusWriter, *, applied: bool) -> None:
        """Copies what has been read. Only inputs that are applied replace the earlier copies."""
        if self._tf.deleting or not self._tf.spec.destroy_resources_on_deletion:
            return
        try:
            await self._save_copies(applied)
        except Unavailable:
            raise
        except ApiError as error:  # A quota, for one, is no reason to hold up an Apply.
            message = f"Delete this object before its inputs, which could not be copied: {error}"
            writer.warn("InputsNotCopied", message)

    async def _save_copies(self, applied: bool) -> None:
        tf = self._tf
        ours = {"labels": {COPY_LABEL: tf.uid}, "ownerReferences": [tf.as_owner(TERRAFORMS)]}
        selection = Selection(tf.metadata.namespace, f"{COPY_LABEL}={tf.uid}")
        for resource, found in self._found.items():
            copies = {
                Key.of(raw): raw for raw in (await self._kube.list(resource, selection)).items
            }
            for name, raw in found.items():
                key, contents = self._copy_of(name), _contents(raw)
                old = copies.pop(key, None)
                if old is None:
                    await self._kube.create(resource, {"metadata": key._asdict() | ours} | contents)
                elif applied and _contents(old) != contents:
                    await self._kube.update(resource, {"metadata": old["metadata"]} | contents)
            for key in copies if applied else ():
                await self._kube.delete(resource, key)

    def _copy_of(self, name: str) -> Key:
        digest = hashlib.sha256(f"{self._tf.uid} {name}".encode()).hexdigest()
        return self._tf.sibling(f"{self._tf.metadata.name}-input-{digest[:10]}")


def _contents(raw: Json) -> Json:
    return {field: raw[field] for field in _CONTENTS if raw.get(field)}
