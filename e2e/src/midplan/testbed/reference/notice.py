"""How long a fault would go unnoticed under a policy's own timers, which the testbed shortens."""

from midplan.chaos.faults import ControllerKill, Fault, Hang
from midplan.link import Policy


def time_to_notice(
    written: Policy, in_force: Policy, fault: Fault, limit: float | None, took: float, cause: str
) -> float:
    """The time that it `took`, plus what was cut from each timer that may have had to run out.

    `limit` is the longest that the call may last as written, and `cause` is why it failed.
    """
    if isinstance(fault, ControllerKill) or "(POD_WATCH)" in cause:
        return took
    if isinstance(fault, Hang) or "(DEADLINE_EXCEEDED)" in cause:
        return max(took, limit or 0)
    cut = _ping(written) - _ping(in_force) if fault.silent else 0.0
    if fault.silent or took >= in_force.connect_timeout:  # a retry dials the dead worker again
        cut += written.connect_timeout - in_force.connect_timeout
    return took + cut if limit is None else max(took, min(took + cut, limit))


def slowest_guard(written: Policy, limit: float | None) -> float:
    """A call that is still pending this long after a fault will never be failed."""
    return max(_ping(written) + written.connect_timeout, limit or 0)


def _ping(policy: Policy) -> float:
    return policy.keepalive.time + policy.keepalive.timeout if policy.keepalive else 0.0
