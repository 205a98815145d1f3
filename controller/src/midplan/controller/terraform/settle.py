"""What an earlier reconcile left open, whether it lost its runner or was itself killed.

Every reconcile starts here, so recovering from a death is not a special path.
"""

import time

from midplan.base.durations import format_duration
from midplan.controller.terraform.api import CallRecord
from midplan.controller.terraform.apply import report_unanswered, see_through
from midplan.controller.terraform.backend import ClusterState
from midplan.controller.terraform.ledger import Ledger
from midplan.controller.terraform.locks import Lock, forced, took
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.pod_state import why_exited, why_gone_or_deleting
from midplan.controller.terraform.setbacks import Waiting
from midplan.kube import Pod
from midplan.kube.models import OUT_OF_SERVICE
from midplan.link import WorkerLost

LOOK_AGAIN = 1.0


async def settle(parts: Parts, ledger: Ledger) -> None:
    """On return no Apply is open, and the deletion of every other call's pod has been requested."""
    for record in ledger.status.calls:
        if record.stopped:
            continue
        record = _with_unsaved_cause(ledger, record)
        pod = await parts.runners.find(ledger.tf, record)
        vouched = await _vouched_for(parts, ledger, record)
        if proof := await parts.fencing.proof(
            ledger.tf.key.namespace, record, pod, vouched=vouched
        ):
            ledger.amend(record, record.proven_stopped(time.time(), proof.at))
            if record.call == "Apply":
                report_unanswered(parts, ledger, record, proof)
        elif record.call == "Apply":
            await _reattach(parts, ledger, record, pod)
        else:
            ledger.amend(record, record.ended(time.time()))
            if pod and not pod.deleting:
                await parts.runners.delete(pod.key, pod.uid)
    await ledger.write()
    await parts.runners.sweep(ledger.tf, ledger.status)
    # Any other back end can be asked only by a runner, so its lock waits for the next run.
    state = ClusterState.of(parts.kube, ledger.tf)
    lock = await state.lock() if state and ledger.status.calls else None
    if not (state and lock) or forced(ledger.tf, lock):
        return
    if may_release(parts, ledger, lock) and await state.unlock(lock.id):
        released(parts, ledger, lock, "its runner was lost")


def may_release(parts: Parts, ledger: Ledger, lock: Lock) -> bool:
    """False if the lock is not ours. Raises Waiting if it is, but its holder may still live."""
    ruling = parts.judge_lock(lock, ledger.status.calls)
    if ruling == "await-proof":
        unproven = (call for call in ledger.status.calls if took(call, lock) and not call.stopped)
        raise awaiting_proof(parts, next(unproven))
    return ruling == "release"


def released(parts: Parts, ledger: Ledger, lock: Lock, why: str) -> None:
    others = tuple(c for c in ledger.status.conditions if c.type != "StateLocked")
    ledger.status = ledger.status.replace(conditions=others)
    parts.event(ledger.tf, "LockReleased", f"Released the lock {lock}: {why}.")


def awaiting_proof(parts: Parts, record: CallRecord) -> Waiting:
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
            f"The runner held no Lease ({record.why_no_lease or 'its image predates them'}), so "
            "nothing else counts but your word. If you are sure that it has stopped, set "
            f'spec.tfstate.forceUnlock: "yes" and spec.tfstate.lockIdentifier: "{record.run_id}".'
        )
    return Waiting("WaitingForRunnerToStop", message, parts.fencing.look_every, in_run=True)


def _with_unsaved_cause(ledger: Ledger, record: CallRecord) -> CallRecord:
    """The first release noted unsaved state in Ready alone, which the next wait would replace."""
    ready = ledger.status.condition("Ready")
    if record.call != "Apply" or record.unsaved or not ready or ready.reason != "StateNotSaved":
        return record
    noted = record.model_copy(update={"unsaved": ready.message})
    ledger.amend(record, noted)
    return noted


async def _vouched_for(parts: Parts, ledger: Ledger, record: CallRecord) -> bool:
    """Whether a person has named this call's lock in `forceUnlock`. The run's ID serves too, since
    the call may hold no lock, or one that only a runner could read."""
    asked = ledger.tf.spec.tfstate
    if asked.force_unlock != "yes":
        return False
    if asked.lock_identifier == record.run_id:
        return True
    state = ClusterState.of(parts.kube, ledger.tf)
    lock = await state.lock() if state else None
    return bool(lock and forced(ledger.tf, lock) and took(record.ended(time.time()), lock))


async def _reattach(parts: Parts, ledger: Ledger, record: CallRecord, pod: Pod | None) -> None:
    if pod is None or why_exited(pod):
        raise awaiting_proof(parts, record)
    try:
        async with parts.dialer.connect(pod, new=False) as runner:
            await see_through(parts, ledger, runner, record)
    except WorkerLost as lost:
        if ledger.status.open_apply is None:  # it did answer: the Apply was stopped
            raise
        if why_gone_or_deleting(pod):
            raise awaiting_proof(parts, record) from None
        if record.unsaved:
            message = (
                f"The Apply's state exists only in the pod {record.pod}, which does not answer: "
                f"{lost.cause}. Do not delete it. It could not be saved at first: {record.unsaved}"
            )
            raise Waiting("StateNotSaved", message, in_run=True) from None
        if record.overdue(time.time()):
            await parts.runners.delete(pod.key, pod.uid)
            raise awaiting_proof(parts, record) from None
        message = (
            f"No answer from the Apply in {record.pod}, which may still be running: {lost.cause}. "
            "Trying to re-attach. To stop it instead, delete the pod."
        )
        raise Waiting("RunnerLost", message, LOOK_AGAIN, in_run=True) from None
