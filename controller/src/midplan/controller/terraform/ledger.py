"""The one place that writes a Terraform object: its status, and its finalizer."""

import random
import time

from midplan.controller.terraform.api import FINALIZER, TERRAFORMS, CallRecord, Status, Terraform
from midplan.controller.terraform.transitions import Transitions
from midplan.kube import ApiError, Client, Conflict, Json
from midplan.runtime import RetryError

MAX_CONFLICTS = 10
INTERVAL_JITTER = 0.05


class NotWritten(RetryError):
    """Unlike other API errors, this one cannot be reported in status."""


class Ledger:
    """One reconcile's view of one object.

    Assign to `status` to stage a change, and `write` to store it. Every write carries the
    resourceVersion, so one that commits late, or comes from a deposed leader, changes nothing.
    """

    def __init__(self, kube: Client, tf: Terraform) -> None:
        self.tf = tf
        self.status = tf.status
        self._kube = kube
        self._stored = tf

    @property
    def next(self) -> Transitions:
        jitter = 1 + random.uniform(-INTERVAL_JITTER, INTERVAL_JITTER)
        return Transitions(self.tf, self.status, time.time(), jitter)

    def amend(self, record: CallRecord, amended: CallRecord | None) -> None:
        """Stages a change to one record. None drops it."""
        calls = (amended if call == record else call for call in self.status.calls)
        self.status = self.status.replace(calls=tuple(filter(None, calls)))

    async def write(self, status: Status | None = None, *, if_unedited: bool = False) -> None:
        """Returns only once the status is stored. A failure is an error, never just a log line.

        `if_unedited` is for a write that acts on the spec's consent, which an edit may withdraw.
        """
        self.status = status or self.status
        wanted = self.status.wire()
        for _ in range(MAX_CONFLICTS):
            if if_unedited and self._stored.metadata.generation != self.tf.metadata.generation:
                raise RetryError("the object was edited during the run, so it is planned again")
            before = self._stored.status.wire()
            if before == wanted or await self._patch("/status", wanted, "status"):
                return
            if self._stored.status.wire() == wanted:  # a try that seemed to fail did commit
                return
            if self._stored.status.wire() != before:  # an edit is no reason to stop, but this is
                break
        raise RetryError("the object keeps changing, or another controller wrote its status")

    async def set_finalizer(self, present: bool) -> None:
        for _ in range(MAX_CONFLICTS):
            current = self._stored.metadata.finalizers
            if (FINALIZER in current) == present:
                return
            wanted = [name for name in current if name != FINALIZER] + [FINALIZER] * present
            if await self._patch("/metadata/finalizers", wanted):
                return
        raise RetryError("the object keeps changing, so its finalizer could not be set")

    async def _patch(self, path: str, value: object, subresource: str = "") -> bool:
        """False on a conflict, after reading the object again."""
        version = self._stored.metadata.resource_version
        patch: list[Json] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": path, "value": value},
        ]
        try:
            raw, won = await self._kube.patch(TERRAFORMS, self.tf.key, patch, subresource), True
        except Conflict:
            raw, won = await self._kube.get(TERRAFORMS, self.tf.key), False
        except ApiError as error:
            raise NotWritten(f"could not write {path}: {error}") from None
        self._stored = Terraform.model_validate(raw)
        if self._stored.uid != self.tf.uid:
            raise RetryError("the object was deleted and made again")
        return won
