"""Status conditions under Flux's rules, as pure functions.

Ready is always present. Reconciling and Stalled appear only while True, and never together.
"""

from dataclasses import dataclass, replace
from typing import Literal, Self

from midplan.kube import Model
from midplan.kube.models import timestamp

REQUESTED_AT = "reconcile.fluxcd.io/requestedAt"
MAX_MESSAGE = 32768

Truth = Literal["True", "False", "Unknown"]


def shorten(message: str, limit: int) -> str:
    """Cuts out the middle of a long message, because an error often ends with its cause."""
    if len(message) <= limit:
        return message
    gap = " [...] "
    end = message[-(limit // 2) :]
    return message[: limit - len(gap) - len(end)] + gap + end


class Condition(Model):
    type: str
    status: Truth
    reason: str
    message: str
    observed_generation: int
    last_transition_time: str


@dataclass(frozen=True)
class Conditions:
    """Holds an object's conditions, and the generation and time to record on any that change."""

    items: tuple[Condition, ...]
    generation: int
    now: float

    def get(self, kind: str) -> Condition | None:
        return next((item for item in self.items if item.type == kind), None)

    def set(self, kind: str, status: Truth, reason: str, message: str) -> Self:
        old = self.get(kind)
        new = Condition(
            type=kind,
            status=status,
            reason=reason,
            message=shorten(message, MAX_MESSAGE),
            observed_generation=self.generation,
            last_transition_time=old.last_transition_time
            if old and old.status == status
            else timestamp(self.now),
        )
        items = tuple(new if item is old else item for item in self.items)
        return replace(self, items=items if old else (*items, new))

    def without(self, *kinds: str) -> Self:
        return replace(self, items=tuple(item for item in self.items if item.type not in kinds))

    def progressing(self, message: str) -> Self:
        working = self.without("Stalled").set("Ready", "Unknown", "Progressing", message)
        return working.set("Reconciling", "True", "Progressing", message)

    def retrying(self, reason: str, message: str) -> Self:
        failed = self.without("Stalled").set("Ready", "False", reason, message)
        return failed.set("Reconciling", "True", "ProgressingWithRetry", message)

    def stalled(self, reason: str, message: str) -> Self:
        failed = self.without("Reconciling").set("Ready", "False", reason, message)
        return failed.set("Stalled", "True", reason, message)

    def ready(self, reason: str, message: str) -> Self:
        return self.without("Reconciling", "Stalled").set("Ready", "True", reason, message)
