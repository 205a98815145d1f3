"""The bug that each fault looks for, and which can therefore hide where that fault is not run."""

HIDDEN_BUGS = {
    "kill": "a retry that waits for ever for a dead worker, or killed work that is called done",
    "delete": "a call that is never failed once its worker has shut down in good order",
    "force-delete": "a second worker that starts while the first one's process still runs",
    "evict": "work that is never taken up again after a node is drained",
    "node-loss": "a wait for a pod that stays Terminating, since no kubelet confirms its end",
    "freeze": "a call with no keepalive or deadline, which waits for ever on a silent worker",
    "partition": "a call that waits for ever on dropped packets, or work that is done twice",
    "hang": "a call with no deadline, which waits for ever on a stuck handler that answers pings",
    "controller-kill": "work that is forgotten or repeated when the operator restarts",
    "blip": "a run that is thrown away over one passing error",
    "slow-start": "a call that fails because it raced its worker's start",
    "slow-plan": "a keepalive or a deadline that ends a healthy, quiet call",
}


def could_hide(fault: str) -> str:
    """A sentence, or nothing for a fault that is not one of ours."""
    return f"This bug could hide there: {HIDDEN_BUGS[fault]}." if fault in HIDDEN_BUGS else ""
