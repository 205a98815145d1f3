"""The judge and the invariants, on built timelines. Each case differs little from its control."""

import pytest

from midplan.testbed.verdict import invariants
from midplan.testbed.verdict.entries import class_of
from midplan.testbed.verdict.judge import judge
from midplan.testbed.verdict.outcome import GOOD, VERDICTS
from midplan.testbed.verdict.timeline import Recording, Unharmed


def at(t, kind, text="", **data):
    return class_of(kind)(t=t, lane="fault", kind=kind, text=text or kind, **data)


def pod(t, uid):
    return at(t, "pod", uid=uid, name=uid, state="running")


def call(t, name):
    return at(t, "call", f"{name}, channel TRANSIENT_FAILURE", call=name)


def lock(t, id="", owner="us@pod", operation="OperationTypeApply"):
    return at(t, "lock", id=id, owner=id and owner, operation=id and operation)


def effect(number, start, end=None, gate="apply", **more):
    times = {"open": start} | ({"answered": end} if end else {})
    return [
        at(t, "visit", number=number, gate=gate, outcome=how, **more) for how, t in times.items()
    ]


def status(t=0, generation=1, observed=1, of=1, **conditions):
    return at(
        t,
        "status",
        generation=generation,
        observedGeneration=observed,
        conditions=[
            {"type": kind, "status": value, "observedGeneration": of}
            for kind, value in conditions.items()
        ],
        lockOwners=["us@pod"],
    )


def in_order(entries):
    return sorted(entries, key=lambda entry: entry.t)


def without(entries, kind):
    return [entry for entry in entries if entry.kind != kind]


def judged(entries, point="apply", **more):
    names = dict.fromkeys(["target", "policy", "fault", "cluster", "stand_ins", "replay"], "")
    names |= more
    return judge(Recording(**names, at=point, timers={}, bound=10, timeline=in_order(entries)))


STRUCK = [pod(1, "first"), call(2, "Plan"), at(5, "injected"), at(6, "landed"), at(50, "finished")]
SURVIVED = [*STRUCK, at(9, "ready")]
RECOVERED = [*STRUCK, at(7, "failed"), at(8, "requeued"), pod(9, "second"), at(20, "ready")]
WEDGED = [*STRUCK, at(16, "overdue"), at(16, "nudged")]
UNNOTICED = without(RECOVERED, "failed")
SILENT = without(WEDGED, "call")


def probed(answered=False, **more):
    return [*SILENT, at(19, "probed", answered=answered, **more)]


CASES = {
    "the same pod reaches Ready": (SURVIVED, "survived"),
    "a failed call re-attaches to the same pod": ([*SURVIVED, at(7, "failed")], "survived"),
    "a new pod reaches Ready": (RECOVERED, "recovered"),
    "the call fails on the bound, counted from the landing": (
        [*UNNOTICED, at(16, "failed")],
        "recovered",
    ),
    "the call fails just after it": ([*UNNOTICED, at(16.01, "failed")], "inconclusive"),
    "the only failure came before the fault": ([*UNNOTICED, at(4, "failed")], "inconclusive"),
    "the call is pending and a nudge is absorbed": (WEDGED, "wedged"),
    "the same, where calls cannot be seen": (without(WEDGED, "call"), "wedged"),
    "the nudge is acted on": ([*WEDGED, at(17, "nudge-handled")], "inconclusive"),
    "no nudge was tried": (without(WEDGED, "nudged"), "inconclusive"),
    "no call is pending": ([*WEDGED, call(17, None)], "inconclusive"),
    "the worker was replaced in silence": ([*WEDGED, pod(17, "second")], "inconclusive"),
    "Ready never comes": (without(RECOVERED, "ready"), "stuck"),
    "Ready does not stay": ([*RECOVERED, at(21, "not-ready")], "stuck"),
    "Ready lapses and returns": ([*RECOVERED, at(21, "not-ready"), at(22, "ready")], "stuck"),
    "the same pod runs tofu again": (
        [
            *SURVIVED,
            at(7, "visit", number=0, gate="plan", outcome="hung-up"),
            at(8, "visit", number=1, gate="plan", outcome="answered"),
        ],
        "inconclusive",
    ),
    "tofu is cut short, and never runs again": (
        [*SURVIVED, at(7, "visit", number=0, gate="plan", outcome="hung-up")],
        "unsafe",
    ),
    "Ready came only before the fault": ([*without(RECOVERED, "ready"), at(3, "ready")], "stuck"),
    "the key is dropped": ([*STRUCK, at(7, "failed")], "stuck"),
    "a recovery leaks": (
        [*without(RECOVERED, "finished"), at(50, "finished", leaks=["a pod"])],
        "unsafe",
    ),
    "a survivor's Applies overlap": ([*SURVIVED, *effect(0, 3, 8), *effect(1, 7, 8)], "unsafe"),
    "the operator gives up, and says so": ([*STRUCK, at(7, "gave-up")], "gave-up"),
    "it takes that back, and never finishes": (
        [*without(RECOVERED, "ready"), at(6.5, "gave-up"), at(8, "tried-again")],
        "stuck",
    ),
    "it takes that back, and finishes": (
        [*RECOVERED, at(6.5, "gave-up"), at(8, "tried-again")],
        "recovered",
    ),
    "it gives up only when nudged": ([*probed(True), at(17, "gave-up")], "late"),
    "it tries again only when nudged": (
        [*probed(True), at(17, "failed"), at(17, "requeued"), pod(17, "second"), at(30, "ready")],
        "late",
    ),
    "it answers the nudge, and does nothing": (probed(True), "stuck"),
    "it answers, and finishes once a lasting fault is over": (
        [*probed(True), at(20, "ended"), at(22, "ready")],
        "survived",
    ),
    "it finishes then, but may have been parked": (
        [*probed(), at(20, "ended"), at(22, "ready")],
        "late",
    ),
    "Kubernetes restarts the worker, which finishes": (
        [*SURVIVED, pod(7, "first/1"), at(7, "resumed")],
        "survived",
    ),
    "the same, and the operator counts an error": (
        [*SURVIVED, at(6.5, "failed"), pod(7, "first/1"), at(7, "resumed")],
        "recovered",
    ),
    "the fault misses": ([*RECOVERED, at(6, "missed")], "inconclusive"),
    "nothing proves that it landed": (without(RECOVERED, "landed"), "inconclusive"),
    "it was never injected": (without(RECOVERED, "injected"), "inconclusive"),
    "the run was cut short": (without(RECOVERED, "finished"), "inconclusive"),
    "nothing was recorded": ([], "inconclusive"),
    "the fault cannot be made here": ([at(0, "missed", unsupported=True)], "skipped"),
}


@pytest.mark.parametrize(("entries", "verdict"), CASES.values(), ids=CASES)
def test_verdict(entries, verdict):
    outcome = judged(entries)
    assert outcome.verdict == verdict
    assert outcome.why
    assert (outcome.recover_seconds is not None) == (
        verdict in (*GOOD, "late") and any(e.kind == "ready" for e in entries)
    )


def test_every_verdict_has_a_case():
    assert {verdict for _, verdict in CASES.values()} == set(VERDICTS)


@pytest.mark.parametrize(
    ("entries", "detect", "recover"),
    [
        pytest.param(RECOVERED, 2, 15, id="from the injection"),
        pytest.param([*RECOVERED, at(12, "failed")], 2, 15, id="to the first failure"),
        pytest.param([*RECOVERED, at(18, "ended")], 2, 2, id="from the end of a lasting fault"),
        pytest.param([*RECOVERED, at(25, "ended")], 2, 15, id="unless Ready came first"),
        pytest.param(SURVIVED, None, 4, id="nothing to detect"),
        pytest.param(WEDGED, None, None, id="never"),
    ],
)
def test_times(entries, detect, recover):
    outcome = judged(entries)
    assert (outcome.detect_seconds, outcome.recover_seconds) == (detect, recover)


def test_a_plan_has_no_reason_to_wait_for_a_faults_end():
    assert judged([*RECOVERED, at(18, "ended")], point="plan").recover_seconds == 15


def test_a_wedge_says_where_the_call_is_parked():
    assert "parked in Plan, channel TRANSIENT_FAILURE" in str(judged(WEDGED))


IGNORED, TAKEN_UP = ([at(30, "sibling", answered=answered)] for answered in (False, True))


@pytest.mark.parametrize(
    ("entries", "unharmed", "verdict", "sign"),
    [
        (probed(), {"answers_nudge": True}, "wedged", "though it is answered unharmed"),
        (probed(), {"answers_nudge": False}, "stuck", "Nothing shows whether"),
        (probed(), {}, "wedged", "nudge was absorbed"),
        (probed(longest=0), {}, "stuck", "no reconcile is parked"),
        (probed(longest=14), {"answers_nudge": False}, "wedged", "has run for 14s"),
        (probed(True, longest=14), {"answers_nudge": True}, "wedged", "has run for 14s"),
        (probed(wrote=True), {"answers_nudge": True}, "stuck", "wrote to the resource"),
        (probed() + TAKEN_UP, {"answers_nudge": True}, "wedged", "only this object's key"),
        (probed() + IGNORED, {"answers_nudge": False, "answers_sibling": True}, "wedged", "whole"),
        (
            probed() + IGNORED,
            {"answers_nudge": False, "answers_sibling": False},
            "stuck",
            "Nothing",
        ),
    ],
)
def test_silence_is_a_wedge_only_on_evidence(entries, unharmed, verdict, sign):
    outcome = judged(entries, "busy", unharmed=Unharmed(**unharmed))
    assert outcome.verdict == verdict
    assert sign in " ".join(outcome.why)


@pytest.mark.parametrize("fault", ["hang", "partition", "node-loss"])
@pytest.mark.parametrize(("done_at", "verdict"), [(15, "inconclusive"), (25, "unsafe")])
def test_work_that_is_done_only_after_a_timeout_was_not_done(fault, done_at, verdict):
    start = [pod(1, "first"), at(5, "aimed"), at(5, "injected"), at(14, "landed")]
    end = [at(done_at, "ready"), at(40, "unworked"), at(50, "finished")]
    assert judged(start + end, fault=fault, unharmed=Unharmed(seconds=10)).verdict == verdict


DEATHS = {
    "its pod shows it": lambda t: [at(t, "exited")],
    "its Lease passes on": lambda t: [at(t, "failed", reason="NewLeader")],
    "its start time changes": lambda t: [at(t, "metrics", longest=0, started=t)],
    "all three": lambda t: [
        *(
            at(t, "exited"),
            at(t, "failed", reason="NewLeader"),
            at(t, "metrics", longest=0, started=t),
        )
    ],
}


@pytest.mark.parametrize("death", DEATHS.values(), ids=DEATHS)
def test_a_controller_may_die_only_of_a_fault_aimed_at_it(death):
    once = [*RECOVERED, at(0, "metrics", longest=0, started=0), *death(8)]
    assert judged(once, fault="controller-kill").verdict == "recovered"
    for outcome in judged(once, fault="kill"), judged(once + death(12), fault="controller-kill"):
        assert outcome.verdict == "unsafe"
        assert str(outcome).count("controller_stays_up") == 1


@pytest.mark.parametrize(
    ("unharmed", "verdict"),
    [
        (Unharmed(leftovers=2), "recovered"),
        (Unharmed(leftovers=1), "unsafe"),
        (Unharmed(problem="It did not finish."), "inconclusive"),
    ],
)
def test_leftover_pods_are_counted_against_the_unharmed_run(unharmed, verdict):
    entries = [*without(RECOVERED, "finished"), at(50, "finished", leftovers=["a", "b"])]
    assert judged(entries, unharmed=unharmed).verdict == verdict


UNRECORDED = [*effect(0, 1, 2, resource="a"), *effect(1, 10, 11, resource="b")]
TWICE = [*effect(0, 1, 2), *effect(1, 10, 11)]
APPLYING = [status(), lock(1, "a"), *effect(0, 2, 10)]

# For each invariant: a timeline that breaks it, and the nearest one that does not.
BREACHES = {
    invariants.applies_never_overlap: [
        ([*effect(0, 1, 5), *effect(1, 4, 6)], [*effect(0, 1, 5), *effect(1, 5, 6)]),
        ([*effect(0, 1), *effect(1, 4, 6)], [*effect(0, 1, gate="plan"), *effect(1, 4, 6)]),
    ],
    invariants.live_apply_keeps_its_lock: [
        ([*APPLYING, lock(5)], [*APPLYING, lock(11)]),
        ([*APPLYING, lock(8.9)], [*APPLYING, lock(9.1)]),
        ([*APPLYING, lock(5, "b")], [*APPLYING, lock(11, "b")]),
        (
            [lock(1, "a"), *effect(0, 2), lock(5)],
            [lock(1, "a", operation="OperationTypePlan"), *effect(0, 2), lock(5)],
        ),
    ],
    invariants.foreign_lock_is_left_alone: [
        ([status(), lock(1, "a", "them@laptop"), lock(2)], [status(), lock(1, "a"), lock(2)]),
        (
            [status(), lock(1, "a", "them@laptop"), lock(2, "b")],
            [status(), lock(1, "a", "them@laptop")],
        ),
    ],
    invariants.lost_state_is_reported: [
        (TWICE, effect(0, 1, 2)),
        ([*TWICE, status(5, Apply="True")], [*TWICE, status(5, Apply="False")]),
        (TWICE, [*effect(0, 1, 2), *effect(1, 10, 11, world="drifted")]),
        ([*TWICE, status(0, Apply="False")], [*TWICE, status(3, Apply="False")]),
        ([*TWICE, status(11.5, Apply="False")], [*TWICE, status(10.5, Apply="False")]),
    ],
    invariants.repeats_are_approved: [
        (UNRECORDED, [*UNRECORDED, at(5, "approved")]),
        ([*UNRECORDED, at(0, "approved")], [*UNRECORDED, at(10.5, "approved")]),
        (
            [*UNRECORDED, at(12, "saved", resources=["b"])],
            [*UNRECORDED, at(3, "saved", resources=["a"])],
        ),
    ],
    invariants.nothing_leaks: [
        ([at(1, "finished", leaks=["a lock"])], [at(1, "finished", leaks=[])]),
    ],
    invariants.conditions_follow_flux: [
        ([status(**broken)], [status(**(broken | cure))])
        for broken, cure in [
            ({"Reconciling": "True"}, {"Ready": "Unknown"}),
            ({"Ready": "False", "Stalled": "False"}, {"Stalled": "True"}),
            ({"Ready": "True", "Reconciling": "True"}, {"Ready": "Unknown"}),
            ({"Ready": "Unknown", "of": 0}, {"of": 1}),
            ({"Ready": "Unknown", "observed": 2}, {"generation": 2}),
            ({"Ready": "True", "generation": 2, "of": 2}, {"observed": 2}),
        ]
    ]
    + [
        (
            [status(Ready="False", Reconciling="True", Stalled="True")],
            [status(Ready="False", Stalled="True")],
        )
    ],
}


@pytest.mark.parametrize(
    ("invariant", "broken", "control"),
    [(invariant, *pair) for invariant, pairs in BREACHES.items() for pair in pairs],
)
def test_invariant(invariant, broken, control):
    assert len(list(invariant(in_order(broken)))) == 1
    assert list(invariant(in_order(control))) == []
    outcome = judged([*RECOVERED, *broken])
    assert outcome.verdict == "unsafe"
    assert invariant.__name__ in str(outcome)


def test_every_invariant_has_a_breach():
    assert set(BREACHES) == set(invariants.INVARIANTS)
