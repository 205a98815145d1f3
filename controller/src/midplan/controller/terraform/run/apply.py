"""Waiting for the answer to a recorded Apply, after asking for it or after re-attaching to it."""

import asyncio
from contextlib import suppress

from midplan.kube import Unavailable
from midplan.link import WorkerLost
from midplan.proto.v1.runner_pb2 import ApplyReply, Failure

from ..resource.status import CallRecord
from ..resource.transitions import Failed, Waiting
from ..resource.writer import StatusWriter
from .connection import Connection, RunnerError
from .pods import RunnerPods
from .publish import Publisher
from .requests import apply_request, state_mark

ANSWER_MARGIN = 5.0


async def apply_until_done(
    pods: RunnerPods,
    publisher: Publisher,
    writer: StatusWriter,
    runner: Connection,
    record: CallRecord,
) -> None:
    """Stages the result. The record and the pod both stay until that result is stored."""
    assert record.goal
    try:
        with runner.calling("Apply"):
            reply = await _call_apply(pods, writer, runner, record)
    except RunnerError as error:
        raise _record_failure(writer, record, error.failure) from None
    known, left = writer.status.state, state_mark(reply.state)
    if known and left.lineage and known.lineage in ("", left.lineage):
        writer.stage(state=left)
    try:
        destroyed = record.goal.destroy
        outputs = await publisher.write_outputs(writer, reply.outputs, destroyed=destroyed)
    except Failed:  # An API error keeps the record, so that the outputs are asked for again.
        writer.status = writer.next.applied(record, reply.summary)
        raise
    writer.status = writer.next.applied(record, reply.summary)
    message = f"Applied {record.goal.revision}: {reply.summary}"
    writer.status = writer.next.converged(record.goal, "TerraformAppliedSucceed", message, outputs)
    writer.event("TerraformAppliedSucceed", message)


async def _call_apply(
    pods: RunnerPods, writer: StatusWriter, runner: Connection, record: CallRecord
) -> ApplyReply:
    # The record is written before the call, so the Apply may not have begun. It may begin now, but
    # only for the spec that asked for it, and not in a pod that is about to be stopped.
    edited = record.goal is None or record.goal.generation != writer.tf.metadata.generation
    overdue = record.overdue(writer.clock())
    request = apply_request(writer.tf.spec, record.run_id, edited or overdue or runner.pod.deleting)
    if record.deadline is None:
        return await runner.apply_stub.Apply(request)

    async def delete_pod_at_deadline() -> None:
        await asyncio.sleep(left)
        with suppress(Unavailable):  # The call then times out, and the next reconcile tries again.
            await pods.delete(runner.pod)

    # Cancelling the call would not stop the Apply. Deleting the pod does, and the answer follows.
    # An Apply that is overdue when we re-attach may have ended long ago, so it gets time to say so.
    left = ANSWER_MARGIN if overdue else record.deadline - writer.clock()
    timer = asyncio.create_task(delete_pod_at_deadline())
    try:
        timeout = left + record.grace_seconds + ANSWER_MARGIN
        return await runner.apply_stub.Apply(request, timeout=timeout)
    finally:
        timer.cancel()
        await asyncio.gather(timer, return_exceptions=True)


def _record_failure(writer: StatusWriter, record: CallRecord, failure: Failure) -> Exception:
    """Stages what the runner reported, and returns the error that ends the reconcile."""
    if failure.kind == Failure.STATE_UNSAVED:
        # The deadline is removed, because the pod holds the only copy of the state.
        cause = record.unsaved or failure.first_cause or failure.message
        writer.replace_record(record, record.replace(deadline=None, unsaved=cause))
        message = (
            f"The Apply's state could not be saved, and exists only in the pod {record.pod}: "
            f"{failure.message} Saving is being retried. Copy it before you delete the pod."
        )
        writer.warn("StateNotSaved", message)
        return Waiting("StateNotSaved", message, in_run=True)
    ended = record.ended(writer.clock(), stopped=True)
    writer.replace_record(record, ended if failure.may_hold_lock else None)
    if failure.kind == Failure.OUT_OF_ORDER:
        return WorkerLost("Apply", "ABORTED", "the Apply never began, and its plan is out of date")
    if failure.kind == Failure.STATE_LOST:
        report_state_lost(writer, record, failure.message)
        return Failed("StateLost", f"Apply failed: {failure.message}")
    headline = failure.message.partition("\n")[0]
    if failure.kind == Failure.TOFU_KILLED:
        report_interrupted(writer, record, headline)
        return WorkerLost("Apply", "ABORTED", headline)
    writer.status = writer.next.condition("Apply", "False", "TFExecApplyFailed", failure.message)
    if failure.kind == Failure.LEASE_LAPSED:
        return WorkerLost("Apply", "ABORTED", headline)
    if failure.kind == Failure.INTERRUPTED:
        return WorkerLost("Apply", "ABORTED", "it was told to stop, and saved its state")
    return Failed("TFExecApplyFailed", f"Apply failed: {failure.message}")


def report_state_lost(writer: StatusWriter, record: CallRecord, why: str) -> None:
    message = f"The state of the Apply in {record.pod} is lost. {why.rstrip('.')}."
    writer.status = writer.next.state_lost(record, "StateLost", message)
    writer.warn("StateLost", message)


def report_interrupted(writer: StatusWriter, record: CallRecord, why: str) -> None:
    message = (
        f"The Apply in {record.pod} was cut short, so resources that it made may be missing from "
        f"state: {why.rstrip('.')}."
    )
    writer.status = writer.next.state_lost(record, "ApplyInterrupted", message)
    writer.warn("ApplyInterrupted", message)
