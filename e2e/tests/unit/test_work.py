"""Whether work that a fault cut short was done again, for workers of each shape."""

import pytest
from histories import DELETION, judged

END = f"ready settled {DELETION}"
HIT = "running:a busy:a 0.2 hit:a"
SAYS = f"running:a busy:a 5 worked:a {END}"
EXITS = f"running:a busy:a 5 exit=0:a {END}"
SERVES = f"running:a busy:a 5 terminating:a exit=0:a {END}"
LINGERS = f"running:a busy:a 1 exit=0:a 5 {END}"
ASKED = "running:a busy:a aimed:a injected terminating:a"
SHOWS = f"running:a shown:a 5 terminating:a {END}"
SHARDS = f"running:a busy:a running:b busy:b running:c busy:c 5 exit=0:a exit=0:b exit=0:c {END}"
IN_TURN = f"running:a busy:a 5 terminating:a running:b busy:b 10 terminating:b {END}"
OTHERS = "running:b busy:b running:c busy:c 5 exit=0:b exit=0:c"


@pytest.mark.parametrize(
    ("usual", "fault", "story", "verdict"),
    [
        (SAYS, "kill", f"{HIT} 5 {END}", "unsafe"),
        (SAYS, "kill", f"{HIT} running:b 5 {END}", "unsafe"),
        (SAYS, "kill", f"{HIT} running:b unread:b 5 {END}", "inconclusive"),
        (SAYS, "kill", f"{HIT} running:b busy:b 5 {END}", "recovered"),
        (SAYS, "kill", f"running:a busy:a worked:a hit:a {END}", "inconclusive"),
        (SAYS, "delete", f"{HIT} worked:a {END}", "survived"),
        (SAYS, "hang", f"{HIT} 5 worked:a {END}", "inconclusive"),
        (SAYS, "partition", f"{HIT} 5 worked:a 20 {END}", "unsafe"),
        (SAYS, "partition", f"{HIT} 5 worked:a 19 healed 20 {END}", "survived"),
        (EXITS, "kill", f"{HIT} exit=137:a 5 {END}", "unsafe"),
        (EXITS, "vanish", f"{HIT} gone:a 5 {END}", "unsafe"),
        (EXITS, "partition", f"{HIT} 5 exit=0:a 20 {END}", "survived"),
        (EXITS, "hang", f"{HIT} 5 exit=0:a {END}", "inconclusive"),
        (
            EXITS,
            "delete",
            f"{ASKED} 5 exit=0:a landed {END}",
            "survived",
        ),
        (
            EXITS,
            "delete",
            f"{ASKED} 5 exit=137:a landed {END}",
            "unsafe",
        ),
        (EXITS, "delete", f"{HIT} terminating:a exit=0:a {END}", "unsafe"),
        (
            SERVES,
            "evict",
            f"{ASKED} 5 exit=0:a landed {END}",
            "survived",
        ),
        (SERVES, "evict", f"{HIT} terminating:a exit=0:a {END}", "unsafe"),
        (SERVES, "kill", f"{HIT} exit=137:a {END}", "unsafe"),
        (SERVES, "freeze", f"{HIT} 20 {END}", "unsafe"),
        # The worker may have answered at once, while the operator spends its time on the answer.
        (SERVES, "kill", f"{HIT} exit=137:a 5 {END}", "inconclusive"),
        (SERVES, "kill", f"{HIT} exit=137:a 50 {END}", "inconclusive"),
        (SERVES, "freeze", f"{HIT} 5 terminating:a 35 {END}", "inconclusive"),
        (SERVES, "hang", f"{HIT} 5 {END}", "inconclusive"),
        (SHARDS, "kill", f"{HIT} exit=137:a {OTHERS} {END}", "unsafe"),
        (SHARDS, "kill", f"{HIT} exit=137:a {OTHERS} running:d busy:d {END}", "recovered"),
        (SHARDS, "partition", f"{HIT} {OTHERS} exit=0:a {END}", "survived"),
        (IN_TURN, "kill", f"{HIT} running:b busy:b 6 {END}", "unsafe"),
        (IN_TURN, "kill", f"{HIT} running:b busy:b 5 running:c busy:c 11 {END}", "recovered"),
        (IN_TURN, "partition", f"{HIT} 20 terminating:a running:b busy:b ended 25 {END}", "unsafe"),
        (IN_TURN, "controller-kill", f"{HIT} exited restarted 5 {END}", "unsafe"),
        (IN_TURN, "controller-kill", f"{HIT} exited 5 running:b busy:b 10 {END}", "survived"),
        (
            EXITS,
            "kill",
            f"{HIT} exit=137:a ready running:a/1 busy:a/1 settled {DELETION}",
            "inconclusive",
        ),
        (SERVES, "delete", f"{ASKED} 4.5 exit=137:a landed {END}", "inconclusive"),
        (SERVES, "delete", f"{ASKED} 0.3 exit=143:a ready 9 landed settled {DELETION}", "unsafe"),
        (SERVES, "delete", f"{ASKED} 5 ready 30 exit=137:a landed settled {DELETION}", "survived"),
        (SAYS, "force-delete", f"{HIT} gone:a unread:a 5 {END}", "inconclusive"),
        (LINGERS, "kill", f"{HIT} exit=137:a 5 {END}", "inconclusive"),
        (SHOWS, "kill", f"running:a shown:a hit:a running:b shown:b 5 {END}", "recovered"),
        (SHOWS, "kill", f"running:a shown:a hit:a pending:b {END}", "unsafe"),
        (SHOWS, "kill", f"running:a shown:a hit:a running:a/1 shown:a/1 {END}", "inconclusive"),
    ],
)
def test_what_became_of_the_work(usual, fault, story, verdict):
    outcome = judged(fault, story, usual, usual)
    assert outcome.verdict == verdict, outcome
    assert ("killed_work_is_not_done" in str(outcome)) == (verdict == "unsafe")


def test_a_count_within_the_range_of_the_unharmed_runs_proves_nothing():
    twice = f"running:a busy:a 5 worked:a busy:a worked:a {END}"
    assert judged("kill", f"{HIT} running:b busy:b {END}", SAYS, twice).verdict == "inconclusive"


def test_a_file_may_allow_skipped_work():
    assert judged("kill", f"{HIT} {END}", SAYS, SAYS, allow=("skipped-work",)).passed


@pytest.mark.parametrize(
    ("usual", "point", "story", "verdict"),
    [
        ("busy:kept", "before-patch", "running:kept2 busy:kept2", "recovered"),
        ("busy:kept", "before-patch", "running:kept2", "unsafe"),
        ("", "before-patch", "", "survived"),
        ("", "idle", "running:kept2", "recovered"),
        ("", "idle", "", "unsafe"),
    ],
)
def test_a_step_that_needs_a_worker_is_not_done_without_one(usual, point, story, verdict):
    rest = "running:kept ready settled step:patch"
    unharmed = f"{rest} {usual} {END}"
    outcome = judged("vanish", f"{rest} hit:kept gone:kept {story} {END}", unharmed, at=point)
    assert outcome.verdict == verdict, outcome
