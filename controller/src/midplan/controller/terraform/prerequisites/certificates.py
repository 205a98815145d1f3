"""The certificate authority for mTLS, whose key also keys the digests. A Secret stores it."""

import asyncio
import base64
import hashlib
import hmac
import json
from collections.abc import Callable
from dataclasses import dataclass

from midplan.base.pki import YEAR, Authority, KeyPair
from midplan.kube import Client, Json, Key
from midplan.kube.resources import SECRETS

from ..resource.transitions import Failed

SECRET_NAME = "midplan-ca"
CONTROLLER_NAME = "midplan-controller"
RENEW_MARGIN = YEAR / 4
"""No certificate is used this close to its end, so each outlasts any Apply."""


@dataclass(frozen=True)
class Keys:
    authority: Authority
    controller: KeyPair
    renew_at: float

    def digest(self, *parts: object) -> str:
        """The digest is keyed, so a reader of status cannot use it to guess a secret variable."""
        message = json.dumps(parts, sort_keys=True).encode()
        return hmac.new(self.authority.key, message, hashlib.sha256).hexdigest()


class Certificates:
    """An authority that is missing or near its end is replaced. Runners that the old one
    certified can then no longer be reached, and are treated like any other lost runner."""

    def __init__(self, kube: Client, namespace: str, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._kube = kube
        self._key = Key(namespace, SECRET_NAME)
        self._keys: Keys | None = None
        self._loading = asyncio.Lock()

    async def keys(self) -> Keys:
        async with self._loading:
            if self._keys is None or self._clock() > self._keys.renew_at:
                self._keys = await self._load()
            return self._keys

    async def _load(self) -> Keys:
        secret = await self._kube.find(SECRETS, self._key)
        if secret is None:
            secret = await self._kube.create(
                SECRETS, {"metadata": self._key._asdict()} | _new_authority()
            )
        keys = self._decode(secret)
        if self._clock() > keys.renew_at:
            keys = self._decode(await self._kube.update(SECRETS, secret | _new_authority()))
        return keys

    def _decode(self, secret: Json) -> Keys:
        try:
            certificate, key = secret["data"]["ca.crt"], secret["data"]["ca.key"]
            authority = Authority(base64.b64decode(certificate), base64.b64decode(key))
            own = authority.issue(CONTROLLER_NAME, client=True, hosts=[CONTROLLER_NAME])
            return Keys(authority, own, min(authority.expires, own.expires) - RENEW_MARGIN)
        except (KeyError, TypeError, ValueError):
            message = f"The Secret {self._key} is damaged. Delete it, and a new one will be made."
            raise Failed("CertificateInvalid", message) from None


def secret_data(files: dict[str, bytes]) -> Json:
    return {name: base64.b64encode(body).decode() for name, body in files.items()}


def _new_authority() -> Json:
    authority = Authority.create("midplan")
    return {"data": secret_data({"ca.crt": authority.certificate, "ca.key": authority.key})}
