"""Closing the calls that an earlier reconcile left open, because its runner died or it did.

Every reconcile starts here, so recovery from a death is not a special path.
"""

from dataclasses import dataclass

from midplan.kube import Client, Pod
from midplan.link import WorkerLost
from midplan.proto.v1.runner_pb2 import EXIT_CODE_CLEAN, EXIT_CODE_STATE_LOST

from ..prerequisites.backend import KubernetesBackend
from ..resource.status import CallRecord
from ..resource.transitions import Waiting
from ..resource.writer import StatusWriter
from ..run import locks
from ..run.apply import apply_until_done, report_interrupted, report_state_lost
from ..run.pod_status import why_exited, why_gone_or_deleting
from ..run.pods import RunnerPods
from ..run.publish import Publisher
from .fencing import Fencing, Proof
from .runner_log import read_created

REATTACH_AFTER = 1.0


@dataclass(frozen=True)
class Recovery:
    kube: Client
    pods: RunnerPods
    fencing: Fencing
    publisher: Publisher

    async def close_open_calls(self, writer: StatusWriter) -> None:
        """When this returns no Apply is open, and the pod of every other call is being deleted."""
        tf = writer.tf
        for record in writer.status.calls:
            if record.stopped:
                continue
            pod = await self.pods.find(tf, record)
            asked = await self._is_force_unlocked(writer, record)
            if proof := await self.fencing.proof(tf.key.namespace, record, pod, force_unlock=asked):
                writer.replace_record(record, record.proven_stopped(writer.clock(), proof.at))
                if record.call == "Apply":
                    exited = proof.exit_code is not None
                    created = await read_created(self.kube, pod) if pod and exited else ""
                    _report_unanswered_apply(writer, record, proof, created)
            elif record.call == "Apply":
                await self._reattach(writer, record, pod)
            else:
                writer.replace_record(record, record.ended(writer.clock()))
                if pod and not pod.deleting:
                    await self.pods.delete(pod)
        await writer.write()
        await self.pods.delete_unused(tf, writer.status)
        await self._release_abandoned_lock(writer)

    async def _release_abandoned_lock(self, writer: StatusWriter) -> None:
        # Only a runner can reach any other back end, so a lock there waits for the next run.
        backend = KubernetesBackend.of(self.kube, writer.tf)
        if backend is None or not writer.status.calls:
            return
        lock = await backend.lock()
        if lock is None or locks.is_force_unlocked(writer.tf, lock):
            return
        ours = locks.may_release(lock, writer.status.calls, self.fencing.poll_interval)
        if ours and await backend.unlock(lock.id):
            locks.report_released(writer, lock, "its runner was lost")

    async def _is_force_unlocked(self, writer: StatusWriter, record: CallRecord) -> bool:
        """Returns whether `forceUnlock` names this call's lock. The run's ID counts as well,
        because the call may hold no lock, or one that only a runner could read."""
        tf = writer.tf
        if tf.spec.tfstate.force_unlock != "yes":
            return False
        if tf.spec.tfstate.lock_identifier == record.run_id:
            return True
        backend = KubernetesBackend.of(self.kube, tf)
        lock = await backend.lock() if backend else None
        ended = record.ended(writer.clock())
        return lock is not None and locks.is_force_unlocked(tf, lock) and locks.took(ended, lock)

    async def _reattach(self, writer: StatusWriter, record: CallRecord, pod: Pod | None) -> None:
        waiting_for_proof = locks.waiting_for_proof(record, self.fencing.poll_interval)
        if pod is None or why_exited(pod):
            raise waiting_for_proof
        try:
            async with self.pods.connect(pod, new=False) as runner:
                await apply_until_done(self.pods, self.publisher, writer, runner, record)
        except WorkerLost as lost:
            if writer.status.open_apply is None:  # The runner answered that the Apply was stopped.
                raise
            if why_gone_or_deleting(pod):
                raise waiting_for_proof from None
            if record.unsaved:
                message = (
                    f"The Apply's state exists only in the pod {record.pod}, which does not "
                    f"answer: {lost.cause}. Do not delete it. It could not be saved at first: "
                )
                raise Waiting("StateNotSaved", message + record.unsaved, in_run=True) from None
            if record.overdue(writer.clock()):
                await self.pods.delete(pod)
                raise waiting_for_proof from None
            message = (
                f"No answer from the Apply in {record.pod}, which may still be running: "
                f"{lost.cause}. Trying to re-attach. To stop it instead, delete the pod."
            )
            raise Waiting("RunnerLost", message, REATTACH_AFTER, in_run=True) from None


def _report_unanswered_apply(
    writer: StatusWriter, record: CallRecord, proof: Proof, created: str
) -> None:
    why = f"{proof.why}.{created}"
    # A runner tries once more to save the state as it stops, and its exit code gives the result.
    saved_at_last = proof.exit_code == EXIT_CODE_CLEAN
    if proof.exit_code == EXIT_CODE_STATE_LOST or (record.unsaved and not saved_at_last):
        cause = record.unsaved or "The back end did not take it"
        report_state_lost(writer, record, f"{cause}. The only copy was in the pod, and {why}")
    else:
        report_interrupted(writer, record, why)
