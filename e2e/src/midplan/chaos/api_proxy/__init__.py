"""A proxy in front of the real API server that fails chosen calls in the ways real ones fail.

    async with api_proxy(cluster) as proxy, connect(proxy.kubeconfig) as kube:
        lost = proxy.inject(ApiFault.COMMIT_THEN_FAIL, lambda call: call.method == "POST", times=1)
        await kube.create(...)
        assert lost.hits == 1

A caller's own bearer token is passed on, so RBAC applies to it. `api_proxy` serves a client that is
given its kubeconfig, and `routed_proxy` serves pods that know nothing of it.
"""

import secrets
import socket
import ssl
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from midplan.base.pki import Authority
from midplan.chaos.api_proxy.calls import Call
from midplan.chaos.api_proxy.injections import ApiFault, Injection
from midplan.chaos.api_proxy.server import ApiProxy
from midplan.chaos.api_proxy.upstream import LONGEST_LINE, open_upstream
from midplan.cluster.interface import Cluster

__all__ = ["ApiFault", "ApiProxy", "Call", "Injection", "api_proxy", "routed_proxy"]


@asynccontextmanager
async def api_proxy(cluster: Cluster) -> AsyncIterator[ApiProxy]:
    """The token in `proxy.kubeconfig` stands for the cluster's own credentials.

    A caller with no token is refused.
    """
    authority, token = Authority.create("midplan-api-proxy"), secrets.token_urlsafe()
    hosts = sorted({cluster.host_address, cluster.advertised_address})
    pair = authority.issue("midplan-api-proxy", server=True, hosts=hosts)
    async with _serve(cluster, pair.certificate + pair.key, token) as proxy:
        proxy.authority = authority.certificate
        proxy.kubeconfig.write_text(proxy.kubeconfig_text(token))
        yield proxy


@asynccontextmanager
async def routed_proxy(cluster: Cluster) -> AsyncIterator[ApiProxy]:
    """Takes the API calls of every pod that starts during the block, or raises Unsupported.

    No token stands for the cluster's credentials, so each caller has its own rights alone.
    """
    async with (
        _serve(cluster, await cluster.api_certificate(), None) as proxy,
        cluster.route_api(proxy.port),
    ):
        yield proxy


@asynccontextmanager
async def _serve(cluster: Cluster, pem: bytes, admin_token: str | None) -> AsyncIterator[ApiProxy]:
    """Serves HTTPS on a free port of the one address at which pods reach this machine."""
    with (
        tempfile.TemporaryDirectory(prefix="midplan-proxy-") as folder,
        socket.create_server((cluster.host_address, 0)) as listener,
    ):
        tls, path = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Path(folder, "server.pem")
        path.write_bytes(pem)
        tls.load_cert_chain(path)
        path.unlink()  # A run that is killed must not leave the key behind.
        async with open_upstream(cluster.kubeconfig, admin_token) as upstream:
            proxy = ApiProxy(upstream, listener.getsockname(), Path(folder, "kubeconfig"))
            server = web.Server(
                proxy.handle,
                handler_cancellation=True,
                access_log=None,
                max_line_size=LONGEST_LINE,
                max_field_size=LONGEST_LINE,
            )
            runner = web.ServerRunner(server, shutdown_timeout=0.01)
            await runner.setup()
            try:
                await web.SockSite(runner, listener, ssl_context=tls).start()
                yield proxy
            finally:
                await runner.cleanup()
