"""`--baseline` and `--rerun`, with a made-up subject in place of a cluster."""

import pytest

from midplan.base.errors import UsageError
from midplan.chaos.victim import Missed

KILL_AND_EVICT = "matrix --policy mine.yaml --fault kill --fault evict"
KNOWN = "known:\n  - {fault: kill, verdict: wedged, reason: It needs a new client}\n"


@pytest.mark.parametrize("baseline", ["before.json", "known.yaml", "written.yaml"])
def test_only_a_new_failure_fails_a_run_with_a_baseline(script, midplan, tmp_path, baseline):
    script(kill="hangs")
    assert midplan(KILL_AND_EVICT).code == 1
    (tmp_path / "out.json").rename(tmp_path / "before.json")
    (tmp_path / "known.yaml").write_text(KNOWN)
    midplan("report before.json --write-baseline written.yaml")
    words = f"{KILL_AND_EVICT} --baseline {baseline}"

    green = midplan(words)
    assert (green.code, green.failures, green.cells[0]["passed"]) == (0, 0, False)
    assert "Known: kill at plan" in green.console
    assert midplan("report out.json").failures == 0
    for acts in {"kill": "hangs", "evict": "hangs"}, {"kill": "crashes"}:
        script(**acts)
        red = midplan(words)
        assert (red.code, red.failures, red.console.count("Finding")) == (1, 1, 1)
    script(kill=Missed("it left"))
    assert midplan(words).code == 3
    script()
    fixed = midplan(words)
    assert fixed.code == 0
    assert all("Now passing: kill at plan" in text for text in (fixed.console, fixed.html))


@pytest.mark.parametrize(
    ("keys", "code", "said"),
    [
        ("at: PLAN, target: Mine", 0, ""),
        ("at: plna", 1, "kill at plna, which is no cell of this run. Did you mean plan?"),
        ("target: mien", 1, "kill for mien, which is no cell of this run. Did you mean mine?"),
    ],
)
def test_a_baselines_name_may_be_in_any_case_and_a_wrong_one_is_told(
    script, midplan, tmp_path, keys, code, said
):
    script(kill="hangs")
    entries = f"{{fault: kill, reason: x, {keys}}}, {{fault: api-error, at: a sweep's, reason: x}}"
    (tmp_path / "known.yaml").write_text(f"known: [{entries}]")
    done = midplan(f"{KILL_AND_EVICT} --baseline known.yaml")
    assert (done.code, done.errors.partition("The baseline lists ")[2].strip()) == (code, said)


def test_a_rerun_has_only_the_cells_that_failed(script, midplan, tmp_path):
    deployed = script(evict="hangs")
    midplan(KILL_AND_EVICT)
    (tmp_path / "out.json").rename(tmp_path / "before.json")
    script()
    deployed.clear()
    assert midplan("matrix --policy mine.yaml --rerun before.json").code == 0
    assert deployed == ["evict"]
    assert "nothing to run again" in midplan("matrix --policy mine.yaml --rerun out.json").console
    with pytest.raises(UsageError, match=r"none of the cells that failed in before\.json: evict"):
        midplan("matrix --policy mine.yaml --fault kill --rerun before.json")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("known: [{fault: kil, reason: x}]", r"line 1: known\[0\].fault: .*Did you mean kill"),
        ("known: [{fault: kill}]", r"known\[0\].reason: is missing"),
        ("known: [{fault: kill, reason: ' '}]", r"known\[0\].reason: "),
        ("known: [{fault: kill, reason: x, verdcit: stuck}]", "Did you mean verdict"),
        ("version: 2\nknown: []", "line 1: version: "),
        ('{"cells": [', "ends too soon"),
    ],
)
def test_a_mistake_in_a_baseline_is_found_before_any_run(script, midplan, tmp_path, text, problem):
    deployed = script()
    (tmp_path / "known.yaml").write_text(text)
    with pytest.raises(UsageError, match=problem):
        midplan(f"{KILL_AND_EVICT} --baseline known.yaml")
    assert deployed == []
