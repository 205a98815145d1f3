"""Loads the API server's address and the client's credentials, and keeps them fresh."""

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
from yarl import URL

from midplan.base.errors import UsageError
from midplan.kube.exec_plugin import Login, log_in, needs_plugin
from midplan.kube.kubeconfig import Context, impersonation_headers, read_context
from midplan.kube.resources import Json

log = structlog.get_logger()

_RELOAD_AFTER = 60.0  # client-go reads a token file again as often.
_LOAD_TIMEOUT = 300.0  # An exec plugin may wait for a person to log in.
_ROUTINE_WAIT = 1.0  # If a routine reload takes longer, the call uses the old credentials.


@dataclass(frozen=True)
class Credentials:
    server: str
    server_name: str | None
    proxy: str | None
    tls: ssl.SSLContext
    authorization: str | None = field(repr=False)
    impersonation: tuple[tuple[str, str], ...]
    """The headers that every request must carry, if the kubeconfig's user has `as`."""


class CredentialSource:
    """Reloads the credentials each minute, and after a 401.

    The official client does not refresh a `tokenFile`. An exec plugin runs again only when its
    answer has expired or was refused, or when the kubeconfig's cluster or user has changed.
    """

    def __init__(self, kubeconfig: Path | None, context: str | None) -> None:
        # With no kubeconfig, the pod's service account is used. ~/.kube/config is never a default.
        self._kubeconfig = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
        self._context = context
        self._current: Credentials | None = None
        self._fresh_until = 0.0
        self._login: tuple[Context, Login] | None = None
        self._task: asyncio.Task[Credentials] | None = None
        self._tls: dict[tuple[bytes, ...], ssl.SSLContext] = {}

    def expire(self, refused: Credentials) -> None:
        """Drops credentials that the server has refused, unless they are already replaced."""
        if refused == self._current:
            self._current = self._login = None

    async def get(self) -> Credentials:
        if self._login and time.time() >= self._login[1].expires_at:
            self._current = self._login = None
        if self._current and time.monotonic() >= self._fresh_until:
            await asyncio.wait([self._loading()], timeout=_ROUTINE_WAIT)
        return self._current or await asyncio.shield(self._loading())

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    def _loading(self) -> asyncio.Task[Credentials]:
        """Returns the reload that all callers share. One caller's deadline does not cancel it."""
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
            # The parser's error is left out, because it may quote a line that holds a private key.
            cause = "it is not a valid kubeconfig"
        where = self._kubeconfig or "the pod's service account"
        raise UsageError(
            f"cannot load Kubernetes credentials from {where}: {cause}. "
            "Run in a pod, or set KUBECONFIG to a working kubeconfig."
        )

    async def _load(self) -> Credentials:
        loaded = Configuration()
        loaded.proxy = None  # Only the kubeconfig may name a proxy. HTTPS_PROXY is ignored.
        impersonation: tuple[tuple[str, str], ...] = ()
        if self._kubeconfig:
            context = read_context(self._kubeconfig, self._context)
            impersonation = impersonation_headers(context.user)
            alone = {
                "clusters": [{"name": "it", "cluster": context.cluster}],
                "users": [{"name": "it", "user": await self._logged_in(context)}],
                "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            }
            await config.load_kube_config_from_dict(  # type: ignore[no-untyped-call]
                alone, "it", loaded
            )
        else:
            config.load_incluster_config(loaded, False)  # type: ignore[no-untyped-call]
        token = loaded.api_key.get("BearerToken")
        if not token and not loaded.cert_file:
            raise config.ConfigException("it gave neither a token nor a client certificate")
        return Credentials(
            loaded.host,
            loaded.tls_server_name,
            self._checked_proxy(loaded.proxy) if loaded.proxy else None,
            self._tls_context(loaded),
            token.strip() if token else None,
            impersonation,
        )

    async def _logged_in(self, context: Context) -> Json:
        """Returns the context's user, with its exec plugin's answer in place of the plugin."""
        user = {key: value for key, value in context.user.items() if key != "exec"}
        if not needs_plugin(context.user):
            self._login = None
            return user
        if self._login is None or self._login[0] != context:
            self._login = context, await log_in(context)
        return user | self._login[1].as_user()

    def _checked_proxy(self, proxy: str) -> str:
        """aiohttp would speak HTTP to any proxy. Errors omit the URL, which may hold a password."""
        url = URL(proxy)
        if url.scheme.startswith("socks"):
            raise UsageError(
                f"the proxy-url in {self._kubeconfig} is a {url.scheme} proxy, which midplan does "
                "not support. Use an http:// or https:// proxy. Or remove proxy-url, forward a "
                "local port to the API server (ssh -L), and set server and tls-server-name to match"
            )
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError(
                f"the proxy-url in {self._kubeconfig} is not valid. "
                "Write it as http://HOST:PORT or https://HOST:PORT"
            )
        return proxy

    def _tls_context(self, loaded: Configuration) -> ssl.SSLContext:
        """Reuses the context while the files are unchanged, so that aiohttp reuses connections."""
        files = (loaded.ssl_ca_cert, loaded.cert_file, loaded.key_file)
        contents = tuple(Path(name).read_bytes() for name in files if name)
        if contents not in self._tls:
            tls = ssl.create_default_context(cafile=loaded.ssl_ca_cert)
            tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Older clusters' CAs lack key IDs.
            if loaded.cert_file:
                tls.load_cert_chain(loaded.cert_file, loaded.key_file)
            if not loaded.verify_ssl:
                tls.check_hostname = False
                tls.verify_mode = ssl.CERT_NONE
            self._tls = {contents: tls}
        return self._tls[contents]
