"""What is picked out of an operator's log and of its goroutines."""

import pytest
from histories import at, history

from midplan.testbed.external.endpoints import parked_goroutine
from midplan.testbed.stage.pods import last_error, without_other_trials
from midplan.testbed.verdict.advice import what_to_fix

FRAMES = "".join(f'  File "step{n}.py", line 1\n' for n in range(40))
TRACEBACK = f"Traceback (most recent call last):\n{FRAMES}RpcError: <\n\tstatus = UNAVAILABLE\n>"
ERRORS = {
    "kopf": (
        "[2026-01-01 10:00:00,1] kopf [INFO    ] fine",
        f"[2026-01-01 10:00:01,1] kopf [ERROR   ] failed\n{TRACEBACK}",
    ),
    "zap": (
        "2026-01-01T10:00:00Z\tINFO\tno error",
        "2026-01-01T10:00:01Z\tERROR\tReconciler error\nmain.Reconcile\n\t/a.go:1",
    ),
    "JSON": (
        '{"level":"info","msg":"no error"}',
        '{"level":"error","msg":"' + "long " * 500 + '"}',
    ),
    "JSON with its level last": (
        '{"message": "fine", "severity": "info"}',
        '{"message": "' + "long " * 500 + '", "severity": "error"}',
    ),
    "klog": ("I0101 10:00:00.1 1 a.go:1] fine", "E0101 10:00:01.1 1 a.go:1] broken"),
    "a bare traceback": ("INFO fine", TRACEBACK),
}


@pytest.mark.parametrize(("fine", "error"), ERRORS.values(), ids=ERRORS)
def test_the_last_error_is_given_whole(fine, error):
    assert last_error("\n".join([fine, "ERROR an earlier one", fine, error, *[fine] * 50])) == error
    assert last_error(f"{fine}\n{fine}") == ""


def test_an_endless_error_keeps_both_of_its_ends():
    found = last_error("ERROR start\n" + "  frame\n" * 10_000 + "the cause")
    assert (found[:11], found[-9:]) == ("ERROR start", "the cause")
    assert len(found) < 17_000


def goroutine(state, *functions):
    frames = "".join(
        f"\n{name}(0xc000, {{0x1, 0x2}})\n\t/src/a/file.go:12 +0x3f" for name in functions
    )
    return f"goroutine 7 [{state}]:{frames}"


@pytest.mark.parametrize(
    ("innermost", "fix"),
    [
        ("google.golang.org/grpc.(*pickerWrapper).pick", "waiting in gRPC's picker"),
        ("google.golang.org/grpc/internal/transport.(*ClientStream).waitOnHeader", "was sent"),
    ],
)
def test_the_parked_reconcile_is_found_and_names_its_fix(innermost, fix):
    others = [
        goroutine("running", "pprof.write", "other.Reconcile"),
        goroutine("select", "queue.Get"),
    ]
    parked = goroutine("select, 2 minutes", innermost, "main.(*R).Reconcile")
    stack = parked_goroutine("\n\n".join([*others, parked]))
    assert stack.splitlines() == [
        "goroutine 7 [select, 2 minutes]:",
        f"  {innermost} (file.go:12)",
        "  main.(*R).Reconcile (file.go:12)",
    ]
    assert fix in what_to_fix("wedged", history([at(1, "finished", stack=stack)], "freeze"), ())
    assert fix not in what_to_fix("wedged", history("", "freeze"), ())
    assert parked_goroutine("\n\n".join(others)) == parked_goroutine("404 page not found") == ""


def test_a_shared_operators_error_about_another_trial_is_not_ours():
    ours, theirs = "midplan-api-error-0a1b2c", "midplan-kill-ffffff"
    log = f"ERROR [{ours}/a] first\nERROR it failed\n{TRACEBACK} in {theirs}\nINFO idle"
    assert theirs in last_error(log)
    assert without_other_trials(log, ours) == f"ERROR [{ours}/a] first\nINFO idle"
