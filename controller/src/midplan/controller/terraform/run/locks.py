"""Whose a state lock is, and whether it may be released.

The lock does not fence writes. If it is released under a live Apply, two Applies can overwrite each
other's state. So a lock is never released for its age, but only if one of our call records took it.
"""

from collections.abc import Iterable

from midplan.base.durations import format_duration
from midplan.kube.models import OUT_OF_SERVICE

from ..prerequisites.backend import Lock
from ..resource.status import CallRecord, Terraform
from ..resource.transitions import Waiting
from ..resource.writer import StatusWriter

PROOF_POLL = 2.0
_OPERATIONS = {
    "Init": ("init", "workspace-new"),
    "Plan": ("OperationTypePlan",),
    "Apply": ("OperationTypeApply", "state-push"),
}
_TRANSIT = 0.5  # The runner read its clock at most this long before the controller read its own.


def may_release(lock: Lock, records: Iterable[CallRecord], poll: float = PROOF_POLL) -> bool:
    """Returns False if the lock is not ours, and raises Waiting if its holder may still write.

    The deletion of each record's pod must already have been requested.
    """
    ours = [record for record in records if took(record, lock)]
    for record in ours:
        # A Plan writes no state, so it is harmless even if it still runs. Init and Apply do write.
        if record.call != "Plan" and not record.stopped:
            raise waiting_for_proof(record, poll)
    return bool(ours)


def took(record: CallRecord, lock: Lock) -> bool:
    """Only a proven stop ends the window, since a lost runner's tofu can reach the lock late."""
    return (
        record.until is not None
        and lock.owner == record.lock_owner
        and lock.operation in _OPERATIONS[record.call]
        and record.since <= lock.created
        and (not record.stopped or lock.created <= record.until + _TRANSIT)
    )


def is_force_unlocked(tf: Terraform, lock: Lock) -> bool:
    return (tf.spec.tfstate.force_unlock, tf.spec.tfstate.lock_identifier) == ("yes", lock.id)


def report_released(writer: StatusWriter, lock: Lock, why: str) -> None:
    writer.status = writer.next.without_condition("StateLocked")
    writer.event("LockReleased", f"Released the lock {lock}: {why}.")


def waiting_for_proof(record: CallRecord, poll: float) -> Waiting:
    message = (
        f"The {record.call} in {record.pod} may still be running, so its lock stays and nothing "
        f"else is applied. Waiting for its node {record.node} to confirm that it stopped. "
    )
    if record.lease_seconds:
        message += (
            f"If that machine is off, delete the Node or taint it {OUT_OF_SERVICE}. The lock is "
            f"then released once the runner's Lease ({format_duration(record.lease_seconds)}) has "
            "run out."
        )
    else:
        message += (
            f"The runner held no Lease ({record.why_no_lease}), so "
            "only you can say that it stopped. If you are sure that it has, set "
            f'spec.tfstate.forceUnlock: "yes" and spec.tfstate.lockIdentifier: "{record.run_id}".'
        )
    return Waiting("WaitingForRunnerToStop", message, poll, in_run=True)
