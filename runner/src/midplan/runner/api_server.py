"""Just enough of a Kubernetes client to renew a Lease. The real one takes a second to import."""

import http.client
import json
import ssl
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class ApiError(Exception):
    """`status` is the HTTP status, or 0 if no answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ApiServer:
    host: str
    port: int
    authority: Path
    token: Path

    def request(self, method: str, path: str, body: Json | None, timeout: float) -> Json:
        """Makes one blocking request, with no proxy. It rereads the token, which is rotated."""
        try:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.load_verify_locations(self.authority)
            headers = {
                "Authorization": f"Bearer {self.token.read_text().strip()}",
                "Content-Type": "application/json",
                "User-Agent": "midplan-runner",
            }
            connection = http.client.HTTPSConnection(
                self.host, self.port, timeout=timeout, context=tls
            )
            with closing(connection):
                connection.request(method, path, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                if response.status >= 300:
                    cause = f"the API server answered {response.status} {response.reason}"
                    raise ApiError(response.status, cause)
                reply: Json = json.load(response)
                return reply
        except OSError as error:
            raise ApiError(0, f"the API server is out of reach: {error}") from None
        except (http.client.HTTPException, ValueError) as error:  # Its text may quote the token.
            raise ApiError(0, f"the request failed with {type(error).__name__}") from None


def find_api_server(env: Mapping[str, str]) -> ApiServer | None:
    """Returns the API server of the pod's own cluster, or None if the pod has no token for it."""
    try:
        if host := env.get("KUBERNETES_SERVICE_HOST"):
            port = int(env.get("KUBERNETES_SERVICE_PORT", "443"))
            server = ApiServer(host, port, _ACCOUNT / "ca.crt", _ACCOUNT / "token")
        else:
            server = _from_kubeconfig(Path(env["KUBECONFIG"]))
        return server if server.token.is_file() else None
    except (LookupError, OSError, TypeError, ValueError):
        return None


def _from_kubeconfig(path: Path) -> ApiServer:
    """The local cluster cannot mount a token at the usual path, so it names it in a kubeconfig.

    Under a real kubelet this is never read: there, KUBECONFIG may be for some other cluster.
    """
    config = json.loads(path.read_text())  # The node agent writes it as JSON.
    ((cluster,), (user,)) = config["clusters"], config["users"]
    url = urlsplit(cluster["cluster"]["server"])
    authority, token = cluster["cluster"]["certificate-authority"], user["user"]["tokenFile"]
    return ApiServer(
        url.hostname or "", url.port or 443, path.parent / authority, path.parent / token
    )
