"""What to fix when an operator fails."""

from midplan.chaos.faults import FAULTS, WRITE_FAULTS, Fault
from midplan.testbed.history import History

_FIX_FOR_VERDICT = {
    "late": "Shorten the operator's back-off or deadline. If it is meant, raise the file's bound.",
    "stuck": "Make every end of a worker lead to another try or to a reported failure. Watch the "
    "worker pods, and act when one is deleted as well as when one fails.",
    "gave-up": "Retry on a new worker. If giving up is meant, add `allow: gave-up` to the file.",
    "unsafe": "Keep the invariant that broke: report only finished work as done, delete the "
    "workers that were given up on, and handle the error without exiting.",
}
_FIX_FOR_FRAME = {
    "grpc.(*pickerWrapper).pick": "The call is waiting in gRPC's picker for a connection that "
    "will not come. Turn waitForReady off, and give the context a deadline.",
    "waitOnHeader": "The call was sent, and no deadline has ended the wait for its reply. Give "
    "the context a deadline, and the connection keepalive.",
    "transport.(*recvBufferReader).read": "The call is waiting for a message, and no deadline has "
    "ended it. Give the context a deadline, and the connection keepalive.",
    "http.(*persistConn).roundTrip": "An HTTP request is waiting for its reply. Give the client a "
    "Timeout, or the request's context a deadline.",
}


def could_hide(run: History) -> str:
    """Returns a sentence on the bug that the fault looks for, or "" for an unknown fault."""
    fault = _fault_of(run)
    return f"This bug could hide there: {fault.bug}." if fault else ""


def what_to_fix(verdict: str, run: History, stack: str) -> str:
    if not run.harmed and verdict == "stuck":
        return "Make the finalizer end, and remove it from the object once its work is done."
    fault = _fault_of(run)
    sentences = [
        "" if run.at_write else _FIX_FOR_VERDICT.get(verdict, ""),
        f"The guard that {fault.name} tests: {fault.guard}." if fault else "",
        next((fix for frame, fix in _FIX_FOR_FRAME.items() if frame in stack), ""),
    ]
    return " ".join(filter(None, sentences))


def _fault_of(run: History) -> Fault | None:
    return (WRITE_FAULTS if run.at_write else FAULTS).get(run.fault)
