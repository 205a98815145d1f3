"""Whether steps end, and the verdict that follows. Each case differs little from its control."""

import pytest
from histories import DELETION, at, history, judged, timeline

from midplan.testbed.check.finding import GOOD, VERDICTS
from midplan.testbed.check.reactions import reactions
from midplan.testbed.verdict.judge import judge, rests_on_time

END = f"ready settled {DELETION}"
USUAL = f"running:a busy:a 5 worked:a {END}"
ANSWERS = f"running:a busy:a 5 worked:a ready settled nudged wrote {DELETION} sibling:yes"
IGNORES = f"running:a busy:a 5 worked:a ready settled nudged {DELETION} sibling:no"
HIT = "running:a busy:a 1 hit:a"
AGAIN = f"running:b busy:b 30 {END}"
OVERDUE = f"{HIT} 11 overdue nudged"
KEPT = "running:kept busy:kept 1 hit:kept"

CASES = {
    "the same worker finishes": ("partition", f"{HIT} 5 worked:a {END}", "survived"),
    "a new worker finishes": ("kill", f"{HIT} 3 {AGAIN}", "recovered"),
    "the same worker is called again": ("hang", f"{HIT} 8 busy:a 13 {END}", "survived"),
    "it says failed while it calls again": (
        "hang",
        f"{HIT} 8 gave-up busy:a 13 tried-again {END}",
        "survived",
    ),
    "a restarted container finishes": ("kill", f"{HIT} running:a/1 busy:a/1 {END}", "survived"),
    "the same, and an error is counted": (
        "kill",
        f"errors:0 {HIT} errors:1 running:a/1 busy:a/1 {END}",
        "recovered",
    ),
    "the sign lapses and returns": (
        "kill",
        f"{HIT} running:b busy:b ready not-ready {END}",
        "recovered",
    ),
    "the sign does not stay": ("kill", f"{HIT} running:b busy:b ready not-ready", "stuck"),
    "the new worker never finishes": (
        "kill",
        f"{HIT} running:b busy:b 99 overdue nudged wrote",
        "stuck",
    ),
    "a nudge is absorbed": ("kill", OVERDUE, "wedged"),
    "Kubernetes replaces the pod, and a nudge is absorbed": (
        "vanish",
        f"{KEPT} running:kept2 11 overdue nudged",
        "wedged",
    ),
    "a nudge is answered, and nothing done": ("kill", f"{OVERDUE} wrote", "stuck"),
    "it tries again only when nudged": ("kill", f"{OVERDUE} wrote {AGAIN}", "late"),
    "it gives up, and says so": ("kill", f"{HIT} gave-up {DELETION}", "gave-up"),
    "it gives up only when nudged": ("kill", f"{OVERDUE} gave-up {DELETION}", "late"),
    "it gives up, and cannot be deleted": ("kill", f"{HIT} gave-up step:delete overdue", "stuck"),
    "it recovers, and cannot be deleted": (
        "kill",
        f"{HIT} running:b busy:b ready settled step:delete 99 overdue nudged wrote",
        "stuck",
    ),
    "it keeps trying a frozen worker that it does not own": (
        "freeze",
        f"{KEPT} wrote 11 overdue nudged wrote",
        "inconclusive",
    ),
    "the same, and the worker is its own": (
        "freeze",
        f"{HIT} wrote 11 overdue nudged wrote",
        "stuck",
    ),
    "it restarts, as the fault asks": (
        "controller-kill",
        f"{HIT} exited restarted {END}",
        "survived",
    ),
    "it exits twice": ("controller-kill", f"{HIT} exited exited {END}", "unsafe"),
    "it exits when its worker dies": ("kill", f"{HIT} exited {AGAIN}", "unsafe"),
    "the fault misses": ("kill", f"{HIT} missed {AGAIN}", "inconclusive"),
    "nothing proves that it landed": ("kill", f"aimed:a injected {AGAIN}", "inconclusive"),
    "the deletion was never reached": ("kill", f"{HIT} running:b busy:b ready", "inconclusive"),
    "no fault": ("none", USUAL, "survived"),
    "no fault, and no end": ("none", "running:a busy:a 99 overdue", "inconclusive"),
    "no fault, and no deletion": ("none", "ready settled step:delete 99 overdue", "stuck"),
}


@pytest.mark.parametrize(("fault", "story", "verdict"), CASES.values(), ids=CASES)
def test_verdict(fault, story, verdict):
    outcome = judged(fault, story, *([] if fault == "none" else [ANSWERS, USUAL]))
    assert outcome.verdict == verdict, outcome
    finished = verdict in (*GOOD, "late") and "gave-up step" not in story
    assert (outcome.recover_seconds is not None) == finished


def test_every_verdict_has_a_case():
    skipped = judged("kill", [at(0, "missed", unsupported=True)])
    assert {verdict for *_, verdict in CASES.values()} | {skipped.verdict} == set(VERDICTS)


def test_no_cell_is_judged_if_the_operator_does_not_finish_unharmed():
    outcome = judged("kill", f"{HIT} {AGAIN}", USUAL, "running:a busy:a overdue")
    assert (outcome.verdict, "never ended" in outcome.unharmed.problem) == ("inconclusive", True)


@pytest.mark.parametrize("probe", ["", "wrote", "longest:3", "20 wrote"])
def test_an_operator_that_waits_out_a_partition_survives_however_it_meets_the_nudge(probe):
    story = f"{OVERDUE} {probe} 21 healed 27 busy:a 32 {END}"
    assert judged("partition", story, IGNORES, USUAL).verdict == "survived"


@pytest.mark.parametrize(
    ("story", "detect", "recover", "point"),
    [
        (f"{HIT} 3 {AGAIN}", 2, 29, "plan"),
        (f"{HIT} 2 failed 3 failed {AGAIN}", 1, 29, "plan"),
        (f"{HIT} 3 running:b 10 ended {AGAIN}", 2, 29, "plan"),
        (f"{HIT} 3 running:b 10 ended {AGAIN}", 2, 20, "apply"),
        (f"errors:0 {HIT} 2 errors:1 3 {AGAIN}", 1, 29, "busy"),
        (f"errors:0 errors:1 {HIT} 2 errors:2 3 {AGAIN}", 1, 29, "busy"),
        (f"errors:0 running:a busy:a 4 errors:1 5 hit:a errors:2 7 {AGAIN}", 2, 25, "busy"),
    ],
)
def test_times(story, detect, recover, point):
    outcome = judged("kill", story, USUAL, USUAL, at=point)
    assert (round(outcome.detect_seconds), round(outcome.recover_seconds)) == (detect, recover)


def test_the_start_of_another_shard_is_no_reaction():
    shards = f"running:a busy:a 2 running:b busy:b 5 worked:a worked:b {END}"
    step, usual = history(f"{HIT} 2 running:b busy:b", "freeze").steps[0], [history(shards)]
    assert reactions(step, usual) == []
    assert reactions(step, [history(USUAL)])


def test_a_counter_that_rises_with_no_fault_is_no_sign_of_anything():
    story = f"errors:0 {HIT} errors:1 11 overdue nudged"
    outcome = judged("freeze", story, f"errors:0 {ANSWERS} errors:1", USUAL)
    assert (outcome.verdict, outcome.detect_seconds) == ("wedged", None)
    assert judged("freeze", story, ANSWERS, USUAL).detect_seconds is not None


@pytest.mark.parametrize(
    ("story", "unharmed", "verdict", "sign"),
    [
        (OVERDUE, ANSWERS, "wedged", "though it is answered unharmed"),
        (OVERDUE, IGNORES, "stuck", "Nothing shows whether"),
        (f"{OVERDUE} longest:0", IGNORES, "stuck", "no reconcile is parked"),
        (f"{OVERDUE} longest:9", IGNORES, "stuck", "no reconcile is parked"),
        (f"{OVERDUE} longest:14", IGNORES, "wedged", "has run for 14s"),
        (f"{OVERDUE} wrote longest:14", ANSWERS, "wedged", "has run for 14s"),
        (f"{OVERDUE} call:Plan longest:14", USUAL, "wedged", "parked in Plan, channel TRANSIENT"),
        (f"{HIT} wrote 11 overdue nudged", ANSWERS, "stuck", "wrote to the resource"),
        (f"{OVERDUE} sibling:yes", ANSWERS, "wedged", "only this object's key"),
        (f"{OVERDUE} sibling:no", IGNORES.replace(":no", ":yes"), "wedged", "whole operator"),
        (f"{OVERDUE} sibling:no", IGNORES, "stuck", "Nothing shows whether"),
    ],
)
def test_silence_is_a_wedge_only_on_evidence(story, unharmed, verdict, sign):
    outcome = judged("freeze", story, unharmed, USUAL)
    assert outcome.verdict == verdict
    assert sign in " ".join(outcome.why)


@pytest.mark.parametrize(
    ("second", "verdict"),
    [(f"{OVERDUE} wrote {AGAIN}", "late"), (f"{HIT} {AGAIN}", "inconclusive")],
)
def test_a_failure_that_rests_on_time_counts_only_if_a_second_trial_repeats_it(second, verdict):
    first, unharmed = history(f"{OVERDUE} wrote {AGAIN}", "kill"), [history(ANSWERS)]
    assert rests_on_time(first, unharmed)
    assert not rests_on_time(history(OVERDUE, "kill"), unharmed)
    repeat = tuple(timeline(f"step:create {second} finished"))
    assert judge(first.model_copy(update={"repeat": repeat}), unharmed).verdict == verdict


@pytest.mark.parametrize(
    "death",
    [
        lambda t: [at(t, "exited")],
        lambda t: [at(t, "failed", reason="NewLeader")],
        lambda t: [at(t, "metrics", longest=0, started=t)],
        lambda t: [at(t, "exited"), at(t, "failed", reason="NewLeader")],
    ],
)
def test_a_controller_may_die_only_of_a_fault_aimed_at_it(death):
    once = [*timeline(f"step:create longest:0 {HIT} {AGAIN} finished"), *death(8)]
    assert judged("controller-kill", once, USUAL).verdict == "recovered"
    for outcome in judged("kill", once, USUAL), judged("controller-kill", once + death(12), USUAL):
        assert outcome.verdict == "unsafe"
        assert str(outcome).count("controller_stays_up") == 1


def test_a_history_is_split_once_and_its_copy_afresh():
    run = history(f"ready settled {DELETION}")
    assert run.steps is run.steps
    shorter = run.model_copy(update={"timeline": run.timeline[:2]})
    assert [step.name for step in run.steps] == ["create", "delete"]
    assert [step.name for step in shorter.steps] == ["create"]
    assert run == history(f"ready settled {DELETION}")
