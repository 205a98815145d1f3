"""The default back end keeps the state in a Secret and its lock in a Lease. Both outlive pods."""

import base64
import gzip
import io
import json
import zlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from midplan.kube import Client, Conflict, Json, Key
from midplan.kube.models import timestamp
from midplan.kube.resources import LEASES, SECRETS

from ..resource.status import Terraform
from .owners import owner_of, release

_LOCK_INFO = "app.terraform.io/lock-info"
_MAX_CONFLICTS = 5
_MAX_EMPTY_STATE = 4096


def backend_hcl(tf: Terraform) -> str:
    config = tf.spec.backend_config
    if config.disable or config.custom_configuration:
        return "" if config.disable else config.custom_configuration
    labels = ", ".join(f"{_quoted(name)} = {_quoted(text)}" for name, text in config.labels.items())
    return (
        'backend "kubernetes" {\n'
        f"  secret_suffix = {_quoted(_suffix(tf))}\n"
        f"  namespace = {_quoted(tf.metadata.namespace)}\n"
        f"  labels = {{{labels}}}\n"
        "}\n"
    )


@dataclass(frozen=True)
class Lock:
    id: str
    owner: str
    operation: str
    created: float

    def __str__(self) -> str:
        return f"{self.id}, taken by {self.owner} for {self.operation} at {timestamp(self.created)}"


@dataclass(frozen=True)
class KubernetesBackend:
    """The controller can reach this back end by itself, without a runner."""

    kube: Client
    tf: Terraform

    @staticmethod
    def of(kube: Client, tf: Terraform) -> "KubernetesBackend | None":
        config = tf.spec.backend_config
        # A setting in backendConfigsFrom can move the state, so then only tofu knows where it is.
        if config.disable or config.custom_configuration or tf.spec.backend_configs_from:
            return None
        return KubernetesBackend(kube, tf)

    @property
    def secret(self) -> Key:
        return self.tf.sibling(f"tfstate-{self.tf.spec.workspace}-{_suffix(self.tf)}")

    @property
    def lease(self) -> Key:
        return self.tf.sibling(f"lock-{self.secret.name}")

    async def lock(self) -> Lock | None:
        return lock_in(await self.kube.find(LEASES, self.lease))

    async def is_unused(self) -> bool:
        """Returns whether the state is missing or has no resources, no lock and no owner."""
        if await self.lock():
            return False
        if (secret := await self.kube.find(SECRETS, self.secret)) is None:
            return True
        if owner_of(secret) not in (None, self.tf.key.name):
            return False
        try:
            with gzip.open(io.BytesIO(base64.b64decode(secret["data"]["tfstate"]))) as state:
                return bool(json.loads(state.read(_MAX_EMPTY_STATE))["resources"] == [])
        except (EOFError, KeyError, OSError, TypeError, ValueError, zlib.error):
            return False  # It is too long to be empty, or it is encrypted.

    async def unlock(self, lock_id: str) -> bool:
        """Returns False if that lock was no longer held."""
        # Whatever the workspace, the first init locks the default one.
        keys = {self.lease, self.tf.sibling(f"lock-tfstate-default-{_suffix(self.tf)}")}
        return any([await self._release(key, lock_id) for key in keys])

    async def _release(self, key: Key, lock_id: str) -> bool:
        for _ in range(_MAX_CONFLICTS):
            lease = await self.kube.find(LEASES, key)
            if not lease or lease["spec"].get("holderIdentity") != lock_id:
                return False
            del lease["spec"]["holderIdentity"]
            lease["metadata"].get("annotations", {}).pop(_LOCK_INFO, None)
            with suppress(Conflict):  # The next round shows whether the holder has changed.
                await self.kube.update(LEASES, lease)
                return True
        raise Conflict(409, f"the Lease {key} keeps changing, so its lock could not be released")

    async def delete(self) -> None:
        await release(self.kube, self.secret, self.tf.key.name)
        await self.kube.delete(SECRETS, self.secret)
        await self.kube.delete(LEASES, self.lease)


def lock_in(lease: Json | None) -> Lock | None:
    if not lease or not (holder := lease["spec"].get("holderIdentity")):
        return None
    try:
        info = json.loads(lease["metadata"]["annotations"][_LOCK_INFO])
        created = datetime.fromisoformat(info["Created"]).timestamp()
        return Lock(holder, info["Who"], info["Operation"], created)
    except (KeyError, TypeError, ValueError):
        return Lock(holder, "someone unknown", "an unknown operation", 0)


def _suffix(tf: Terraform) -> str:
    return tf.spec.backend_config.secret_suffix or tf.metadata.name


def _quoted(text: str) -> str:
    """Quotes text for HCL, in which `${` and `%{` would otherwise start a template."""
    quoted = json.dumps(text, ensure_ascii=False)
    return quoted.replace("${", "$${").replace("%{", "%%{")
