"""Which failures mean that the worker is lost, and how to say so in one line."""

import re

from grpc import StatusCode
from grpc.aio import AioRpcError

LOST = frozenset(
    {
        StatusCode.UNAVAILABLE,
        StatusCode.DEADLINE_EXCEEDED,
        StatusCode.CANCELLED,
        # An upload that is cut short sometimes ends as INTERNAL.
        StatusCode.INTERNAL,
    }
)

# gRPC reports most of these as UNAVAILABLE, so their text tells them apart. The first match wins.
_CAUSES = (
    (r"^deadline exceeded$", "no answer by the deadline"),
    (r"hostname verification", "TLS: the worker's certificate is for another name"),
    (r"certificate has expired", "TLS: a certificate has expired"),
    (r"certificate_verify_failed", "TLS: the worker's certificate is not from our authority"),
    (r"ssl_error_ssl|tsi_protocol_failure", "TLS: the handshake failed"),
    (r"too.many.pings", "the worker refuses keepalive pings this frequent"),
    (r"(ping|keepalive).*timeout", "the worker stopped answering keepalive pings"),
    (r"connection refused", "connection refused"),
    (
        r"failed to connect.*(timed out|timeout|endpoint closing|handshaker shutdown)",
        "the worker is silent: connecting timed out",
    ),
    (r"socket closed|connection reset|broken pipe", "the worker closed the connection"),
)


class WorkerLost(Exception):
    """The call got no answer, so whether the worker acted on it is unknown.

    `code` is the name of a status in LOST, or "POD_WATCH".
    """

    def __init__(self, call: str, code: str, cause: str) -> None:
        super().__init__(call, code, cause)
        self.call = call
        self.code = code
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.call} ended with {self.code}: {self.cause}"


def cause_of(error: AioRpcError) -> str:
    details = " ".join((error.details() or error.code().name).split())
    for pattern, cause in _CAUSES:
        if re.search(pattern, details, re.IGNORECASE):
            return cause
    return details[:200]
