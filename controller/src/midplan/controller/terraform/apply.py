"""Seeing a recorded Apply through to its answer, whether we have just asked or are re-attaching."""

import asyncio
import time
from contextlib import suppress

from midplan.controller.terraform.api import CallRecord
from midplan.controller.terraform.fencing import Proof
from midplan.controller.terraform.ledger import Ledger
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.publish import write_outputs
from midplan.controller.terraform.runner import Refused, Runner
from midplan.controller.terraform.setbacks import Failed, Waiting
from midplan.kube import Unavailable
from midplan.link import WorkerLost
from midplan.proto.v1.runner_pb2 import (
    EXIT_CODE_CLEAN,
    EXIT_CODE_STATE_LOST,
    ApplyReply,
    ApplyRequest,
    Failure,
)

ANSWER_MARGIN = 5.0


async def see_through(parts: Parts, ledger: Ledger, runner: Runner, record: CallRecord) -> None:
    """Stages the result. Until that is stored the record stays, and so does the pod."""
    assert record.goal
    tf, revision = ledger.tf, record.goal.revision
    try:
        reply = await _answer(parts, ledger, runner, record)
    except Refused as refused:
        raise _explain(parts, ledger, record, refused.failure) from None
    try:
        outputs = await write_outputs(parts, ledger, reply.outputs)
    except Failed:  # any other error keeps the record, so that the outputs are asked for again
        ledger.status = ledger.next.applied(record, reply.summary)
        raise
    ledger.status = ledger.next.applied(record, reply.summary)
    message = f"Applied {revision}: {reply.summary}"
    ledger.status = ledger.next.converged(record.goal, "TerraformAppliedSucceed", message, outputs)
    parts.event(tf, "TerraformAppliedSucceed", message)


def report_unanswered(parts: Parts, ledger: Ledger, record: CallRecord, proof: Proof) -> None:
    """Says what became of the state of an Apply that has stopped with no final answer."""
    cause = record.unsaved
    # A runner has one more push as it stops. One that predates Leases exits with 0 regardless.
    exit_code_tells = bool(record.lease_seconds or record.why_no_lease)
    saved_at_last = exit_code_tells and proof.exit_code == EXIT_CODE_CLEAN
    if proof.exit_code == EXIT_CODE_STATE_LOST or (cause and not saved_at_last):
        why = f"{cause or 'The back end did not take it'}. The only copy was in the pod, and "
        _report_lost(parts, ledger, record, why + proof.why)
    else:
        _warn_interrupted(parts, ledger, record, proof.why)


def _report_lost(parts: Parts, ledger: Ledger, record: CallRecord, why: str) -> None:
    message = (
        f"The state of the Apply in {record.pod} is lost, so nothing more is applied without "
        f"approval. {why}."
    )
    ledger.status = ledger.next.state_lost(record, message)
    parts.event(ledger.tf, "StateLost", message, warning=True)


def _warn_interrupted(parts: Parts, ledger: Ledger, record: CallRecord, why: str) -> None:
    message = (
        f"The Apply in {record.pod} ended with no answer: {why}. Resources that it made may be "
        "missing from state. A fresh plan follows: check it for duplicates."
    )
    ledger.status = ledger.next.noted("Apply", False, "ApplyInterrupted", message)
    parts.event(ledger.tf, "ApplyInterrupted", message, warning=True)


async def _answer(parts: Parts, ledger: Ledger, runner: Runner, record: CallRecord) -> ApplyReply:
    wanted = ledger.tf.spec.write_outputs_to_secret is not None
    # The record is written first, so the call may never have arrived. It may still begin, but
    # only for the spec that asked for it, and not in a pod that is about to be stopped.
    edited = record.goal is None or record.goal.generation != ledger.tf.metadata.generation
    overdue = record.overdue(time.time())
    attach_only = edited or overdue or runner.pod.deleting
    request = ApplyRequest(run_id=record.run_id, want_outputs=wanted, attach_only=attach_only)
    if record.deadline is None:
        return await runner.apply(request, None)

    async def interrupt_when_overdue() -> None:
        await asyncio.sleep(left)
        with suppress(Unavailable):  # the call then runs out, and the next reconcile deletes it
            await parts.runners.delete(runner.pod.key, runner.pod.uid)

    # Hanging up would not stop an Apply. Deleting its pod does, and we stay for the answer.
    # One that is overdue when we re-attach may have ended long ago, so it gets time to say so.
    left = ANSWER_MARGIN if overdue else record.deadline - time.time()
    alarm = asyncio.create_task(interrupt_when_overdue())
    try:
        return await runner.apply(request, left + record.grace_seconds + ANSWER_MARGIN)
    finally:
        alarm.cancel()
        await asyncio.gather(alarm, return_exceptions=True)


def _explain(parts: Parts, ledger: Ledger, record: CallRecord, failure: Failure) -> Exception:
    if failure.kind == Failure.STATE_UNSAVED:
        # tofu has ended, so no deadline may take the only copy of the state away.
        cause = record.unsaved or failure.first_cause or failure.message
        ledger.amend(record, record.model_copy(update={"deadline": None, "unsaved": cause}))
        message = (
            f"The Apply's state could not be saved, and exists only in the pod {record.pod}: "
            f"{failure.message} Saving is being retried. Copy it before you delete the pod."
        )
        parts.event(ledger.tf, "StateNotSaved", message, warning=True)
        return Waiting("StateNotSaved", message, in_run=True)
    ledger.amend(record, record.ended(time.time(), stopped=True) if failure.may_hold_lock else None)
    if failure.kind == Failure.OUT_OF_ORDER:
        return WorkerLost("Apply", "ABORTED", "the Apply never began, and its plan is out of date")
    if failure.kind == Failure.STATE_LOST:
        _report_lost(parts, ledger, record, failure.message)
        return Failed("StateLost", f"Apply failed: {failure.message}")
    headline = failure.message.partition("\n")[0]
    if failure.kind == Failure.TOFU_KILLED:
        why = headline if headline.startswith("tofu was killed") else "tofu was killed"
        _warn_interrupted(parts, ledger, record, why)
        return WorkerLost("Apply", "ABORTED", why)
    ledger.status = ledger.next.noted("Apply", False, "TFExecApplyFailed", failure.message)
    if failure.kind == Failure.LEASE_LAPSED:
        return WorkerLost("Apply", "ABORTED", headline)
    if failure.kind == Failure.INTERRUPTED:
        return WorkerLost("Apply", "ABORTED", "it was told to stop, and saved its state")
    return Failed("TFExecApplyFailed", f"Apply failed: {failure.message}")
