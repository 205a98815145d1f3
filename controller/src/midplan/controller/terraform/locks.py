"""Whose a state lock is, and whether it may be released. Pure.

The lock does not fence writes: released under a live Apply, it lets two Applies overwrite each
other's state. So its age counts for nothing, and only a record of ours can vouch for it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from midplan.controller.terraform.api import CallRecord, Terraform
from midplan.kube.models import timestamp

_OPERATIONS = {
    "Init": ("init", "workspace-new"),
    "Plan": ("OperationTypePlan",),
    "Apply": ("OperationTypeApply", "state-push"),
}
_TRANSIT = 0.5  # the runner's clock was read this much, at most, before we noted our own


@dataclass(frozen=True)
class Lock:
    id: str
    owner: str
    operation: str
    created: float

    def __str__(self) -> str:
        return f"{self.id}, taken by {self.owner} for {self.operation} at {timestamp(self.created)}"


Ruling = Literal["release", "await-proof", "foreign"]


def judge(lock: Lock, records: Iterable[CallRecord]) -> Ruling:
    """The deletion of each record's pod must already have been requested."""
    ours = [record for record in records if took(record, lock)]
    if not ours:
        return "foreign"
    # A Plan writes no state, so it is harmless even if it lives on. Init and Apply do write.
    harmless = all(record.stopped or record.call == "Plan" for record in ours)
    return "release" if harmless else "await-proof"


def forced(tf: Terraform, lock: Lock) -> bool:
    return (tf.spec.tfstate.force_unlock, tf.spec.tfstate.lock_identifier) == ("yes", lock.id)


def took(record: CallRecord, lock: Lock) -> bool:
    """A lost runner lives on for a while, and its tofu may reach the lock only then."""
    return (
        record.until is not None
        and lock.owner == record.lock_owner
        and lock.operation in _OPERATIONS[record.call]
        and record.since <= lock.created
        and (not record.stopped or lock.created <= record.until + _TRANSIT)
    )
