"""Reading the ConfigMaps and Secrets that a spec refers to, and noting which keys were read."""

import base64
from collections.abc import Callable

from midplan.kube import Client, Json, Resource
from midplan.kube.resources import CONFIG_MAPS, SECRETS

from ..resource.status import Terraform
from .copies import Contents, copy_key


class References:
    def __init__(self, kube: Client, tf: Terraform) -> None:
        self.used: Contents = {CONFIG_MAPS: {}, SECRETS: {}}
        self._kube = kube
        self._tf = tf

    async def read(
        self, kind: str, name: str, wanted: Callable[[str], bool] = lambda key: True
    ) -> dict[str, bytes] | None:
        """Returns the wanted keys of the object's `data`, or None if there is no such object."""
        resource = SECRETS if kind == "Secret" else CONFIG_MAPS
        if (raw := await self._find(resource, name)) is None:
            return None
        decode = base64.b64decode if kind == "Secret" else str.encode
        data = self._use(resource, name, raw, "data", wanted)
        return {key: decode(value) for key, value in data.items()}

    async def read_files(self, name: str) -> dict[str, bytes] | None:
        """Returns all of a ConfigMap, including its binary keys."""
        if (raw := await self._find(CONFIG_MAPS, name)) is None:
            return None
        text = self._use(CONFIG_MAPS, name, raw, "data")
        binary = self._use(CONFIG_MAPS, name, raw, "binaryData")
        files = {key: value.encode() for key, value in text.items()}
        return files | {key: base64.b64decode(value) for key, value in binary.items()}

    async def _find(self, resource: Resource, name: str) -> Json | None:
        """A deletion prefers the copy, unless `spec.destroy` asks for things as they are now."""
        tf, keys = self._tf, [self._tf.sibling(name)]
        if tf.deleting:
            keys.insert(1 if tf.spec.destroy else 0, copy_key(tf, name))
        for key in keys:
            if (raw := await self._kube.find(resource, key)) is not None:
                return raw
        return None

    def _use(
        self,
        resource: Resource,
        name: str,
        raw: Json,
        field: str,
        wanted: Callable[[str], bool] = lambda key: True,
    ) -> dict[str, str]:
        data = {key: value for key, value in raw.get(field, {}).items() if wanted(key)}
        used = self.used[resource].setdefault(name, {})
        if data:
            used[field] = used.get(field, {}) | data
        return data
