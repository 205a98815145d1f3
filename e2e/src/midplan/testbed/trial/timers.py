"""The testbed's timers. They reach the controller through the settings that any user has."""

from dataclasses import asdict, dataclass, replace
from typing import Self

from midplan.link import Keepalive, Policy


@dataclass(frozen=True)
class Timers:
    keepalive_time: float = 1.0  # gRPC does not ping more often than this.
    keepalive_timeout: float = 3.0
    connect_timeout: float = 2.0
    deadline: float = 20.0
    grace_period: float = 5.0
    fencing_delay: float = 2.0
    retry_interval: float = 2.0
    lease_duration: float = 9.0
    bound: float = 12.0
    """How long a death may go unnoticed, beyond any deadline or Lease that has to run out."""
    nudge: float = 3.0
    fault_duration: float = 5.0
    """How long a lasting fault goes on once it has been noticed."""
    recovery: float = 60.0
    cleanup: float = 20.0
    """How long the operator may take to clean up after a run."""
    stay_ready: float = 1.0
    """How long a step's sign must hold before its objects are looked at."""

    def scaled(self, scale: float) -> Self:
        return replace(self, **{name: seconds * scale for name, seconds in asdict(self).items()})

    def shorten(self, policy: Policy) -> Policy:
        """Shortens the timers that the policy has, and adds none."""
        keepalive = policy.keepalive and Keepalive(
            time=min(policy.keepalive.time, self.keepalive_time),
            timeout=min(policy.keepalive.timeout, self.keepalive_timeout),
        )
        changes = {
            "keepalive": keepalive,
            "connect_timeout": min(policy.connect_timeout, self.connect_timeout),
            "deadlines": {call: min(s, self.deadline) for call, s in policy.deadlines.items()},
        }
        if policy.default_deadline:
            changes["default_deadline"] = min(policy.default_deadline, self.deadline)
        return policy.model_copy(update=changes)


class AsWritten(Timers):
    """Timers for `--timers-as-written`, which do not shorten the policy's own."""

    def shorten(self, policy: Policy) -> Policy:
        return policy
