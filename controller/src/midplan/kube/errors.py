"""The API server's errors as types, so that no caller has to branch on an error's text."""

from midplan.base.errors import MidplanError
from midplan.kube.resources import Json


class ApiError(MidplanError):
    """`status` is the HTTP status, or 0 if no answer came."""

    def __init__(self, status: int, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class NotFound(ApiError):
    pass


class AlreadyExists(ApiError):
    pass


class Conflict(ApiError):
    """The resourceVersion or UID that the write named is no longer the object's."""


class Expired(ApiError):
    """The server cannot serve that resourceVersion, so the caller has to list again."""


class OverBudget(ApiError):
    """A PodDisruptionBudget refused an eviction. The message names the budget."""


class Unavailable(ApiError):
    """The failure is transient. A write that fails so may still commit, even a minute later."""


class Unreachable(Unavailable):
    """No connection could be made, so this attempt had no effect."""


def error_from(status: int, body: Json, retry_after: float = 0.0) -> ApiError:
    """Makes the error for a Status object, whether it came as a response or as a watch event."""
    details = body.get("details")  # A gateway's own error may put any type here.
    causes = (details.get("causes") or []) if isinstance(details, dict) else []
    for cause in causes:
        if cause.get("reason") == "DisruptionBudget":  # Only the cause has the budget's name.
            return OverBudget(status, str(cause.get("message")), retry_after)
    kind = ApiError
    if status == 404:
        kind = NotFound
    elif status == 409:
        kind = AlreadyExists if body.get("reason") == "AlreadyExists" else Conflict
    elif status == 410 or any(c.get("reason") == "ResourceVersionTooLarge" for c in causes):
        kind = Expired
    elif status in (408, 429) or status >= 500:
        # etcd's errors ("rpc error: code = Unavailable", "request timed out") arrive as 500s.
        kind = Unavailable
    return kind(status, str(body.get("message") or f"HTTP {status}"), retry_after)
