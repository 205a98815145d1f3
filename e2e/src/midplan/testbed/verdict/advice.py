"""What each fault looks for, and what to fix when an operator fails it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FaultAdvice:
    bug: str
    """The bug that the fault looks for. It can go unseen if the fault is not run."""
    guard: str


_FAIL_FAST = "requeue when a worker dies, and turn waitForReady off so that a call to it fails"
_KEEPALIVE = "turn on keepalive, and give the call or the worker pod a deadline"
_POD_GONE = "fail the call when the worker's pod is gone, and requeue with a new worker"

ADVICE = {
    "kill": FaultAdvice(
        "a retry that waits for ever for a dead worker, or killed work that is called done",
        _FAIL_FAST,
    ),
    "vanish": FaultAdvice("a retry that waits for ever for an address that is gone", _FAIL_FAST),
    "delete": FaultAdvice(
        "a call that is never failed once its worker has shut down in good order", _POD_GONE
    ),
    "force-delete": FaultAdvice(
        "a second worker that starts while the first one's process still runs", _POD_GONE
    ),
    "evict": FaultAdvice("work that is never taken up again after a node is drained", _POD_GONE),
    "node-loss": FaultAdvice(
        "a wait for a pod that stays Terminating, since no kubelet confirms its end",
        f"treat a pod that is being deleted as lost, {_KEEPALIVE}",
    ),
    "freeze": FaultAdvice(
        "a call with no keepalive or deadline, which waits for ever on a silent worker", _KEEPALIVE
    ),
    "partition": FaultAdvice(
        "a call that waits for ever on dropped packets, or work that is done twice", _KEEPALIVE
    ),
    "hang": FaultAdvice(
        "a call with no deadline, which waits for ever on a stuck handler that answers pings",
        "give the call or the worker pod a deadline, since keepalive cannot see a stuck handler",
    ),
    "controller-kill": FaultAdvice(
        "work that is forgotten or repeated when the operator restarts",
        "keep what is under way in the resource's status, and look for its worker after a restart",
    ),
    "blip": FaultAdvice("a run that is thrown away over one passing error", "retry UNAVAILABLE"),
    "slow-start": FaultAdvice(
        "a call that fails because it raced its worker's start",
        "wait, with a deadline, until the worker is healthy before the first call",
    ),
    "slow-plan": FaultAdvice(
        "a keepalive or a deadline that ends a healthy, quiet call",
        "let the worker accept the client's pings, and keep the deadline above the longest run",
    ),
}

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


def could_hide(fault: str) -> str:
    """Returns a sentence on the bug that the fault looks for, or "" for an unknown fault."""
    return f"This bug could hide there: {ADVICE[fault].bug}." if fault in ADVICE else ""


def what_to_fix(verdict: str, fault: str, stack: str) -> str:
    advice = ADVICE.get(fault)
    from_stack = next((fix for frame, fix in _FIX_FOR_FRAME.items() if frame in stack), "")
    sentences = [
        _FIX_FOR_VERDICT.get(verdict, ""),
        f"The guard that {fault} tests: {advice.guard}." if advice else "",
        from_stack,
    ]
    return " ".join(filter(None, sentences))
