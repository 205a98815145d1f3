"""The ways in which a reconcile falls short of Ready. Each names its reason, and the way out."""

from dataclasses import dataclass


@dataclass
class Setback(Exception):
    reason: str
    message: str


class Failed(Setback):
    """It is counted, and tried again after `retryInterval`."""


class Stalled(Setback):
    """Only a change to the object, or to what it refers to, can help."""


@dataclass
class Waiting(Setback):
    """Nothing has failed. A watch ends the wait, with a timer in case none does."""

    look_again: float | None = None
    """By default, `retryInterval`."""
    in_run: bool = False
    """The wait counts towards `spec.timeout`."""
