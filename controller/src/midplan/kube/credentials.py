"""Where the API server is and who we are, read by the official client and kept fresh by us."""

import asyncio
import os
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path

import structlog
import yaml
from kubernetes.aio import config
from kubernetes.aio.client import Configuration

from midplan.base.errors import UsageError

log = structlog.get_logger()

_RELOAD_AFTER = 60.0  # as client-go rereads a token file
_LOAD_TIMEOUT = 60.0  # an exec plugin may have to log in
_ROUTINE_WAIT = 1.0  # after which a call goes ahead with what we hold


@dataclass(frozen=True)
class Credentials:
    server: str
    server_name: str | None
    proxy: str | None
    tls: ssl.SSLContext
    authorization: str | None = field(repr=False)


class CredentialSource:
    """Loads again each minute, and after a 401: the official client refreshes neither a
    `tokenFile` nor an exec plugin's token."""

    def __init__(self, kubeconfig: Path | None, context: str | None) -> None:
        # With no kubeconfig named anywhere we are in a pod. ~/.kube/config is never a default.
        self._kubeconfig = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
        self._context = context
        self._current: Credentials | None = None
        self._fresh_until = 0.0
        self._task: asyncio.Task[Credentials] | None = None
        self._tls: dict[tuple[bytes, ...], ssl.SSLContext] = {}

    def expire(self) -> None:
        """The server has refused what we hold."""
        self._current = None

    async def get(self) -> Credentials:
        if self._current and time.monotonic() >= self._fresh_until:
            await asyncio.wait([self._loading()], timeout=_ROUTINE_WAIT)
        return self._current or await asyncio.shield(self._loading())

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    def _loading(self) -> asyncio.Task[Credentials]:
        """One load for all callers, which outlasts the deadline of any."""
        self._fresh_until = time.monotonic() + _RELOAD_AFTER
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._reload())
        return self._task

    async def _reload(self) -> Credentials:
        try:
            self._current = await self._load_or_explain()
        except UsageError as error:
            if self._current is None:
                raise
            log.warning("credentials.not_reloaded", error=str(error))
        return self._current

    async def _load_or_explain(self) -> Credentials:
        try:
            async with asyncio.timeout(_LOAD_TIMEOUT):
                return await self._load()
        except (config.ConfigException, OSError) as error:
            cause = str(error) or "it timed out"
        except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError):
            cause = "it is not a valid kubeconfig"  # the error may quote a line that holds a key
        where = self._kubeconfig or "the pod's service account"
        raise UsageError(
            f"cannot load Kubernetes credentials from {where}: {cause}. "
            "Run in a pod, or set KUBECONFIG to a working kubeconfig."
        )

    async def _load(self) -> Credentials:
        loaded = Configuration()
        loaded.proxy = None  # only the kubeconfig may name a proxy, not the environment
        if self._kubeconfig:
            await config.load_kube_config(  # type: ignore[no-untyped-call]
                self._kubeconfig, self._context, loaded, persist_config=False
            )
        else:
            config.load_incluster_config(loaded, False)  # type: ignore[no-untyped-call]
        token = loaded.api_key.get("BearerToken")
        if not token and not loaded.cert_file:
            # A failed exec plugin ends here, and the official client would go on as anonymous.
            raise config.ConfigException("it gave neither a token nor a client certificate")
        return Credentials(
            loaded.host,
            loaded.tls_server_name,
            loaded.proxy,
            self._tls_context(loaded),
            token.strip() if token else None,
        )

    def _tls_context(self, loaded: Configuration) -> ssl.SSLContext:
        """The same object for the same files, since pooled connections are keyed by it."""
        files = (loaded.ssl_ca_cert, loaded.cert_file, loaded.key_file)
        contents = tuple(Path(name).read_bytes() for name in files if name)
        if contents not in self._tls:
            tls = ssl.create_default_context(cafile=loaded.ssl_ca_cert)
            tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # older cluster CAs lack key identifiers
            if loaded.cert_file:
                tls.load_cert_chain(loaded.cert_file, loaded.key_file)
            if not loaded.verify_ssl:
                tls.check_hostname = False
                tls.verify_mode = ssl.CERT_NONE
            self._tls = {contents: tls}
        return self._tls[contents]
