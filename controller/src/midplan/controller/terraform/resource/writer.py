"""The one place that writes a Terraform object's status, finalizer and Events."""

import random
from collections.abc import Callable
from typing import Any

from midplan.base.durations import parse_duration
from midplan.kube import ApiError, Client, Conflict, Json
from midplan.runtime import RetryError
from midplan.runtime.events import Recorder

from .status import FINALIZER, TERRAFORMS, CallRecord, Goal, Status, Terraform
from .transitions import Transitions

MAX_CONFLICTS = 10
INTERVAL_JITTER = 0.05


class StatusWriter:
    """Holds one object for one reconcile. Changes to `status` are staged until `write` is called.

    Every write carries the resourceVersion, so one that commits late, or that comes from a deposed
    leader, changes nothing.
    """

    def __init__(
        self, kube: Client, events: Recorder, tf: Terraform, clock: Callable[[], float]
    ) -> None:
        self.tf = tf
        self.status = tf.status
        self.goal: Goal | None = None  # This is set once the inputs have been read.
        self.clock = clock
        self._kube = kube
        self._events = events
        self._stored = tf

    @property
    def next(self) -> Transitions:
        """Builds the status that follows the staged one, as in `writer.next.planned(...)`."""
        jitter = 1 + random.uniform(-INTERVAL_JITTER, INTERVAL_JITTER)
        return Transitions(self.tf, self.status, self.clock(), jitter)

    @property
    def run_deadline(self) -> float | None:
        started, timeout = self.status.run_started_at, self.tf.spec.timeout
        return started + parse_duration(timeout) if started and timeout else None

    @property
    def time_left(self) -> float | None:
        return max(self.run_deadline - self.clock(), 0) if self.run_deadline else None

    def stage(self, **changes: Any) -> None:
        self.status = self.status.replace(**changes)

    def replace_record(self, old: CallRecord, new: CallRecord | None) -> None:
        """Stages a change to one call's record. None removes the record."""
        calls = (new if call == old else call for call in self.status.calls)
        self.stage(calls=tuple(filter(None, calls)))

    def event(self, reason: str, message: str) -> None:
        self._events.emit(TERRAFORMS, self.tf, reason, message)

    def warn(self, reason: str, message: str) -> None:
        self._events.emit(TERRAFORMS, self.tf, reason, message, warning=True)

    async def write(self, status: Status | None = None, *, same_spec: bool = False) -> None:
        """Returns only once the status is stored. A failure is an error, never just a log line.

        With `same_spec` the write fails if the spec was edited, as that may withdraw an approval.
        """
        self.status = status or self.status
        wanted = self.status.wire()
        for _ in range(MAX_CONFLICTS):
            if same_spec and self._stored.metadata.generation != self.tf.metadata.generation:
                raise RetryError("the object was edited during the run, so it is planned again")
            before = self._stored.status.wire()
            if before == wanted or await self._patch("/status", wanted, "status"):
                return
            if self._stored.status.wire() == wanted:  # An attempt that seemed to fail did commit.
                return
            if self._stored.status.wire() != before:  # Someone else has written the status.
                break
        raise RetryError("the object keeps changing, or another controller wrote its status")

    async def set_finalizer(self, present: bool) -> None:
        for _ in range(MAX_CONFLICTS):
            current = self._stored.metadata.finalizers
            if (FINALIZER in current) == present:
                return
            others = [name for name in current if name != FINALIZER]
            wanted = [*others, FINALIZER] if present else others
            if await self._patch("/metadata/finalizers", wanted):
                return
        raise RetryError("the object keeps changing, so its finalizer could not be set")

    async def _patch(self, path: str, value: object, subresource: str = "") -> bool:
        """On a conflict this reads the object again, and returns False."""
        version = self._stored.metadata.resource_version
        patch: list[Json] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": path, "value": value},
        ]
        try:
            raw, written = await self._kube.patch(TERRAFORMS, self.tf.key, patch, subresource), True
        except Conflict:
            raw, written = await self._kube.get(TERRAFORMS, self.tf.key), False
        except ApiError as error:  # Unlike other API errors, this one cannot be shown in status.
            raise RetryError(f"could not write {path}: {error}") from None
        self._stored = Terraform.model_validate(raw)
        if self._stored.uid != self.tf.uid:
            raise RetryError("the object was deleted and made again")
        return written
