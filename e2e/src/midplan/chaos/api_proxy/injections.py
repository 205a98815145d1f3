"""The ways in which the proxy can fail any call that a test picks."""

from collections.abc import Awaitable, Callable
from enum import StrEnum

from midplan.chaos.api_proxy.calls import RESET, Call, Reply, failure, status_object


class ApiFault(StrEnum):
    NONE = "none"
    """Nothing fails, and the calls are only counted."""
    THROTTLE = "throttle"
    """The call is answered with 429 and `Retry-After: 1`."""
    PLAIN_503 = "plain-503"
    RPC_UNAVAILABLE = "rpc-unavailable"
    ETCD_TIMEOUT = "etcd-timeout"
    RESET = "reset"
    SILENCE = "silence"
    COMMIT_THEN_FAIL = "commit-then-fail"
    """A call that the server refuses gets the server's answer, and is no hit."""
    FAIL_THEN_COMMIT = "fail-then-commit"
    """The call is held back until `Injection.commit`."""
    GONE_STATUS = "gone-status"
    """A new watch is answered with 410. This fault and GONE_EVENT affect no other call."""
    GONE_EVENT = "gone-event"
    CLOSE_WATCHES = "close-watches"
    """This fault and SILENCE_WATCHES affect only the watches that are open at the injection."""
    SILENCE_WATCHES = "silence-watches"


_EXPIRED = 410, "Expired", "too old resource version"
_ETCD_TIMEOUT = failure(500, "", "etcdserver: request timed out")
REPLIES = {
    ApiFault.THROTTLE: failure(429, "TooManyRequests", "Try again later.", **{"Retry-After": "1"}),
    ApiFault.PLAIN_503: Reply(503, b"no healthy upstream\n", {"Content-Type": "text/plain"}),
    ApiFault.RPC_UNAVAILABLE: failure(
        500, "", "rpc error: code = Unavailable desc = error reading from server: EOF"
    ),
    ApiFault.ETCD_TIMEOUT: _ETCD_TIMEOUT,
    ApiFault.RESET: RESET,
    ApiFault.COMMIT_THEN_FAIL: _ETCD_TIMEOUT,
    ApiFault.FAIL_THEN_COMMIT: _ETCD_TIMEOUT,
    ApiFault.GONE_STATUS: failure(*_EXPIRED),
    ApiFault.GONE_EVENT: Reply.of(200, {"type": "ERROR", "object": status_object(*_EXPIRED)}),
}


class Injection:
    def __init__(self, fault: ApiFault, when: Callable[[Call], object], times: int | None) -> None:
        self.fault = fault
        self.hits = 0
        self.held: list[Callable[[], Awaitable[Reply]]] = []
        self._when, self._times = when, times

    def clear(self) -> None:
        """Lets later calls pass. A call that has already been silenced stays silent."""
        self._times = 0

    async def commit(self) -> list[int]:
        """Forwards the calls that FAIL_THEN_COMMIT held back, and returns their HTTP statuses."""
        held, self.held = self.held, []
        return [(await send()).status for send in held]

    def try_hit(self, call: Call) -> bool:
        used_up = self._times is not None and self.hits >= self._times
        needs_watch = self.fault in (ApiFault.GONE_STATUS, ApiFault.GONE_EVENT)
        if used_up or (needs_watch and not call.watch) or not self._when(call):
            return False
        self.hits += 1
        return True
