"""The authority behind mTLS, and the key behind plan IDs. They persist in one Secret."""

import asyncio
import base64
import hashlib
import hmac
import json
import time
from dataclasses import dataclass

from midplan.base.pki import YEAR, Authority, KeyPair
from midplan.controller.terraform.setbacks import Failed
from midplan.kube import Client, Json, Key
from midplan.kube.resources import SECRETS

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
        """Keyed, so that a status reader cannot test guesses at a secret variable against it."""
        return hmac.new(self.authority.key, json.dumps(parts).encode(), hashlib.sha256).hexdigest()


class Trust:
    """An authority that is missing or near its end is replaced. Runners certified by the old
    one can then not be reached, and go the way of any lost runner."""

    def __init__(self, kube: Client, namespace: str) -> None:
        self._kube = kube
        self._key = Key(namespace, SECRET_NAME)
        self._keys: Keys | None = None
        self._loading = asyncio.Lock()

    async def keys(self) -> Keys:
        async with self._loading:
            if self._keys is None or time.time() > self._keys.renew_at:
                self._keys = await self._load()
            return self._keys

    async def _load(self) -> Keys:
        secret = await self._kube.find(SECRETS, self._key)
        if secret is None:
            secret = await self._kube.create(SECRETS, {"metadata": self._key._asdict()} | _fresh())
        keys = self._decode(secret)
        if time.time() > keys.renew_at:
            keys = self._decode(await self._kube.update(SECRETS, secret | _fresh()))
        return keys

    def _decode(self, secret: Json) -> Keys:
        try:
            authority = Authority(
                *(base64.b64decode(secret["data"][k]) for k in ("ca.crt", "ca.key"))
            )
            own = authority.issue(CONTROLLER_NAME, client=True, hosts=[CONTROLLER_NAME])
            return Keys(authority, own, min(authority.expires, own.expires) - RENEW_MARGIN)
        except (KeyError, TypeError, ValueError):
            message = f"The Secret {self._key} is damaged. Delete it, and a new one will be made."
            raise Failed("CertificateInvalid", message) from None


def encoded(**files: bytes) -> Json:
    """A Secret's data. `ca_crt` names the key `ca.crt`."""
    return {name.replace("_", "."): base64.b64encode(body).decode() for name, body in files.items()}


def _fresh() -> Json:
    authority = Authority.create("midplan")
    return {"data": encoded(ca_crt=authority.certificate, ca_key=authority.key)}
