"""The protocol of a runner's Lease, as two small state machines with no I/O.

The runner is the `Holder`. It stops writing state when it has gone too long without a renewal.
The controller is the `Observer`. It takes the Lease to have run out once the Lease has not changed
for its whole duration. Each side reads only its own clock, so the clocks need not agree.

The holder counts from when it sent a renewal, and the observer from when it saw the result. The
holder's count therefore starts first, and it also ends sooner. The observer then deletes the Lease
on condition that it is still unchanged, so that no late renewal can let the holder work again.
"""

from dataclasses import dataclass
from typing import Literal

# These two are fractions of the Lease's duration. Between them tofu can save its state, if it can
# reach the back end. The time left after KILL_AFTER is a margin for a busy machine and for clock
# drift. To kill is to stop all work: an Apply's tofu is paused, and whatever it started is killed.
INTERRUPT_AFTER = 0.8
KILL_AFTER = 0.9

Duty = Literal["work", "interrupt", "kill"]


@dataclass(frozen=True)
class Holder:
    duration: float
    renewed_at: float
    """The time at which the holder sent its latest successful renewal."""

    def renewed(self, sent_at: float) -> "Holder":
        return Holder(self.duration, max(self.renewed_at, sent_at))

    def duty(self, now: float) -> Duty:
        age = now - self.renewed_at
        if age >= KILL_AFTER * self.duration:
            return "kill"
        return "interrupt" if age >= INTERRUPT_AFTER * self.duration else "work"


@dataclass(frozen=True)
class Observer:
    duration: float
    version: str | None
    """The Lease's resourceVersion, or None if there was no Lease."""
    since: float
    """The time at which the observer first saw this version."""

    def saw(self, version: str | None, now: float) -> "Observer":
        return self if version == self.version else Observer(self.duration, version, now)

    def has_run_out(self, now: float) -> bool:
        return now - self.since >= self.duration
