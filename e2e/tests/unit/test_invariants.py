"""The reference's invariants, on built timelines. Each case differs little from its control."""

import pytest
from histories import DELETION, at, judged, timeline

from midplan.testbed.check import terraform as invariants

RECOVERED = timeline(
    f"step:create running:a hit:a failed running:b 20 ready settled {DELETION} finished"
)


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


UNRECORDED = [*effect(0, 1, 2, resource="a"), *effect(1, 10, 11, resource="b")]
CUT = [*effect(0, 1, gate="plan"), at(2, "visit", number=0, gate="plan", outcome="hung-up")]
TWICE = [*effect(0, 1, 2), *effect(1, 10, 11)]
CALLED_LOST = [status(Ready="Unknown"), *effect(0, 1, 2), status(9, Ready="False", Apply="False")]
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
        ([at(21, "settled", leaks=["a lock"])], [at(21, "settled", leaks=[])]),
    ],
    invariants.finished_apply_is_recorded: [
        ([at(0.5, "aimed"), *CALLED_LOST], [at(0.5, "aimed", uid="runner"), *CALLED_LOST]),
    ],
    invariants.killed_work_is_not_done: [
        ([*CUT, at(9, "ready")], [*CUT, *timeline("8 step:delete ready")]),
        ([*CUT, at(9, "ready")], [*CUT, *effect(1, 3, 4, gate="plan"), at(9, "ready")]),
        ([*CUT, at(9, "ready")], [at(0, "ready"), *CUT]),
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
    assert judged("kill", RECOVERED).verdict == "recovered"
    outcome = judged("kill", [*RECOVERED, *broken])
    assert outcome.verdict == "unsafe"
    assert invariant.__name__ in str(outcome)


def test_every_invariant_has_a_breach():
    assert set(BREACHES) == set(invariants.INVARIANTS)
