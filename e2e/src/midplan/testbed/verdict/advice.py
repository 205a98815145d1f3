"""What to fix when an operator fails. It says nothing of a cause that the history lacks."""

from collections.abc import Sequence

from midplan.chaos.faults import FAULTS, WRITE_FAULTS, Harm
from midplan.testbed.check.reactions import reactions
from midplan.testbed.check.wedge import retried_call
from midplan.testbed.history import History, StepSeen
from midplan.testbed.history.entries import ApiCalled, CallSampled, Finished, latest, select
from midplan.testbed.history.steps import KEEP_PODS_RUNNING

_NO_CONNECTION = (
    "The call is waiting in gRPC's picker for a connection that will not come. Turn waitForReady "
    "off, and give the call a deadline."
)
_NO_REPLY = (
    "The call was sent, and nothing has ended the wait for its reply. Give the call a deadline, "
    "and the connection keepalive."
)
_FIX_FOR_FRAME = {
    "grpc.(*pickerWrapper).pick": _NO_CONNECTION,
    "waitOnHeader": _NO_REPLY,
    "transport.(*recvBufferReader).read": _NO_REPLY,
    "http.(*persistConn).roundTrip": "An HTTP request is waiting for its reply. Give the client a "
    "Timeout, or the request's context a deadline.",
}
_FIX_FOR_CHANNEL = {"TRANSIENT_FAILURE": _NO_CONNECTION, "READY": _NO_REPLY}


def could_hide(run: History) -> str:
    """Returns a sentence on the bug that the fault looks for, or "" for an unknown fault."""
    fault = (WRITE_FAULTS if run.at_write else FAULTS).get(run.fault)
    return f"This bug could hide there: {fault.bug}." if fault else ""


def what_to_fix(verdict: str, run: History, unharmed: Sequence[History]) -> str:
    last = latest(run.timeline, Finished) or Finished(text="")
    if verdict == "wedged":
        return _for_a_wedge(run, last.stack)
    if verdict == "gave-up":
        return "Try again. If giving up is meant, add `allow: gave-up` to the file."
    if verdict not in ("stuck", "late") or not (step := run.halted_step):
        return ""
    if call := retried_call(step, unharmed):
        return _for_a_refusal(call)
    if run.at_write:
        return _for_a_write(step) if step.first("landed") else ""
    if verdict == "late":
        return "If a wait this long is meant, raise the file's bound."
    # An operator that has logged an error or reacted has noticed, and its trouble is another one.
    if last.error or reactions(step, unharmed):
        return ""
    return _for_an_unnoticed_worker(step, run.harm)


def _for_a_wedge(run: History, stack: str) -> str:
    if run.harm is Harm.STALL:
        return "Give every call to the API server a deadline."
    call = latest(run.timeline, CallSampled)
    by_channel = _FIX_FOR_CHANNEL.get(call.channel or "") if call and call.call else None
    by_frame = next((fix for frame, fix in _FIX_FOR_FRAME.items() if frame in stack), None)
    unseen = "The reconcile is in a wait that outlasts the bound. Give that wait a deadline."
    return by_frame or by_channel or unseen


def _for_a_refusal(call: ApiCalled) -> str:
    if (call.verb, call.status) == ("create", 409):
        return f"{call.write.path} is there already. Take AlreadyExists to mean that it is made."
    if call.status == 404:
        return f"{call.write.path} is gone. Let the retry go on without it."
    return ""


def _for_a_write(step: StepSeen) -> str:
    waited = [e for e in step.since("injected") if not step.follows(e, "overdue")]
    hit = next((call for call in select(waited, ApiCalled) if call.failed), None)
    if not hit or not hit.status or hit.applied:
        return ""
    # A write that gets through later is a retry. One that fails at once is the client library's.
    if any(
        call.changed and call.write.path == hit.write.path for call in select(waited, ApiCalled)
    ):
        return ""
    return f"It did not come back to {hit.write}. Requeue when a write fails."


def _for_an_unnoticed_worker(step: StepSeen, harm: Harm) -> str:
    if not step.victim or step.victim.owner in KEEP_PODS_RUNNING:
        return ""
    if step.victim.state == "gone":
        return (
            "It did not react when the worker's pod went. Act on a deleted pod as on a failed one."
        )
    if harm.silent:
        return "Nothing ended the silent worker. Give its work a deadline."
    return "It did not react when the worker ended. Watch its pod." if harm is Harm.DEATH else ""
