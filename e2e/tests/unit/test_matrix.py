"""Experiments, matrices and their commands, with a made-up subject in place of a cluster."""

import re
import signal
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.testing import CliRunner

from midplan.base.errors import UsageError
from midplan.chaos.faults import CHOICES, FAULTS
from midplan.chaos.victim import Missed
from midplan.cli.main import app
from midplan.controller.policies import PRESETS
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import cells, documented, run_all
from midplan.testbed.reference import Reference
from midplan.testbed.stage import WaitTimeout


async def verdicts(stage, *faults):
    row = cells([Reference("mine.yaml")], faults, ["plan"])
    return [outcome.verdict for outcome in await run_all(stage, row, 2)]


@pytest.mark.parametrize(
    ("words", "act", "code"),
    [
        ("--policy mine.yaml --fault kill", None, 0),
        ("--policy mine.yaml --fault none", None, 0),
        ("--policy mine.yaml --fault kill", "hangs", 1),
        ("--policy mine.yaml --fault kill", "crashes", 1),
        ("--policy mine.yaml --fault kill", Missed("it left"), 3),
        ("--policy incident --fault kill --at apply", "crashes", 1),
        ("--policy mine.yaml --fault freeze", None, 0),
        ("--policy slow.yaml --fault freeze", None, 1),
        ("--policy slow.yaml --fault kill", None, 0),
        ("--policy slow.yaml --fault freeze --notice-budget 3h", None, 0),
        ("--policy mine.yaml --fault freeze --notice-budget 10s", None, 1),
        ("--policy hardened --fault hang", None, 0),
        ("--policy hardened --fault hang --notice-budget 15m", None, 1),
    ],
)
@pytest.mark.parametrize("command", ["run", "matrix"])
def test_one_rule_gives_the_exit_code_and_junit(script, midplan, command, words, act, code):
    script(kill=act)
    done = midplan(f"{command} {words}")
    assert (done.code, done.failures, done.cells[0]["passed"]) == (code, min(code, 1), code == 0)
    assert midplan("report out.json").failures == done.failures


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("matrix --policy incident --fault kill", 0),
        ("matrix --policy incident --fault kill --at apply", 0),
        ("matrix --policy hardened --fault kill", 1),
        ("run --policy incident", 1),
        ("run --policy incident --expect wedged", 0),
        ("run --policy incident --expect recovered", 1),
    ],
)
def test_a_wedge_passes_only_where_it_is_expected(script, midplan, words, code):
    deployed = script(kill="hangs")
    done = midplan(words)
    assert (done.code, done.failures) == (code, code)
    assert deployed == ["none", "none", "kill"]


def test_every_output_gives_the_time_under_the_policys_own_timers(script, midplan):
    script()
    done = midplan("matrix --policy slow.yaml --fault freeze --fault kill")
    assert [cell["notice_seconds"] > 7200 for cell in done.cells] == [True, False]
    for text in (done.console, done.html, done.xml):
        assert re.search(r"2h3\ds", text)
        assert "over the budget of 15m" in text


def test_every_output_says_what_was_not_tested_and_what_could_hide_there(script, midplan):
    script(hang="skip")
    done = midplan("matrix --policy mine.yaml --fault kill --fault hang")
    assert done.code == 0
    for text in (done.console, done.html, done.xml):
        assert "Not tested (mine): hang cannot be aimed" in text
        assert "a call with no deadline" in text
        assert "Not asked for (mine): vanish, delete, force-delete" in text
    assert midplan("matrix --policy mine.yaml --fault hang").code == 3


@pytest.mark.parametrize("command", ["run", "matrix"])
@pytest.mark.parametrize("act", ["hangs", None])
def test_every_output_of_a_failure_says_what_to_fix(script, midplan, command, act):
    script(freeze=act)
    done = midplan(f"{command} --policy mine.yaml --fault freeze")
    for text in (done.console, done.html, done.xml):
        for part in ("Give that wait a deadline", "Planning", "the very end"):
            assert (part in text) == bool(act)


async def test_an_outcome_holds_what_was_last_seen_and_prints_as_its_report(script, stage):
    script(kill="hangs")
    outcome = await Experiment(Reference("mine.yaml")).run(stage)
    assert (outcome.resource["status"], outcome.pods) == ({"phase": "Planning"}, ({"kind": "Pod"},))
    assert not outcome.to_json().keys() & {"resource", "pods"}
    assert str(outcome) == repr(outcome)
    for part in ("wedged", "overdue", "What to fix", "the very end", "Replay"):
        assert part in str(outcome)


async def test_a_cell_that_would_only_queue_is_passed_over(script, stage, monkeypatch):
    script()
    one, other, started = Reference("mine.yaml"), Reference("slow.yaml"), []
    one.one_at_a_time = True
    run = Experiment.run

    async def noting(self, *arguments):
        started.append(self.target)
        return await run(self, *arguments)

    monkeypatch.setattr(Experiment, "run", noting)
    row = [Experiment(other, "kill"), Experiment(one, "kill"), Experiment(one, "evict")]
    await run_all(stage, row, 2)
    assert started == [one, other, one]


def test_every_fault_names_the_bug_that_it_looks_for():
    assert all(fault.bug for fault in FAULTS.values())


@pytest.mark.parametrize("error", [WaitTimeout("waited in vain"), TimeoutError()])
async def test_a_cell_that_the_testbed_gives_up_on_spoils_no_other(script, stage, error):
    script(evict=error)
    assert await verdicts(stage, "kill", "evict", "delete") == [
        "recovered",
        "inconclusive",
        "recovered",
    ]


async def test_a_mistake_of_the_users_still_ends_the_matrix(script, stage):
    script(evict=UsageError("no such kind"))
    with pytest.raises(UsageError):
        await verdicts(stage, "kill", "evict")


def test_ctrl_c_keeps_what_had_finished_and_passes_off_nothing_else(script, midplan):
    script(kill="ctrl-c")
    # A shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    done = midplan("matrix --policy mine.yaml --jobs 1 --fault delete --fault kill --fault evict")
    assert [cell["verdict"] for cell in done.cells] == ["inconclusive", "inconclusive", "recovered"]
    assert done.failures == 2
    assert done.code not in (0, None)
    assert "was stopped" in done.console


async def test_a_row_has_two_unharmed_runs_which_a_later_row_shares(script, stage):
    deployed = script(evict="hangs")
    assert await verdicts(stage, "kill", "evict") == ["recovered", "wedged"]
    assert await verdicts(stage, "kill", "none") == ["recovered", "survived"]
    assert deployed == ["none", "none", "evict", "kill", "kill"]


@pytest.mark.parametrize("act", ["hangs", "crash-loops"])
def test_a_subject_that_cannot_finish_unharmed_stops_its_row(script, midplan, act):
    deployed = script(none=act, hang="skip")
    done = midplan("matrix --policy mine.yaml")
    assert deployed == ["none", "none"]
    assert [cell["fault"] for cell in done.cells] == list(CHOICES)
    assert {cell["verdict"] for cell in done.cells if cell["fault"] != "hang"} == {"inconclusive"}
    assert done.code == 3
    assert done.console.count("op is Running. Its log ends: forbidden") == 2


@pytest.mark.parametrize(
    ("acts", "verdict", "runs"),
    [
        ({}, "recovered", 1),
        ({"kill": "hangs"}, "wedged", 1),
        ({"kill": "hangs", "none": "hangs"}, "inconclusive", 0),
        ({"kill": "crash-loops"}, "unsafe", 1),
        ({"kill": "crash-loops", "none": "crash-loops"}, "inconclusive", 0),
        ({"kill": "dawdles"}, "late", 2),
        ({"kill": ["dawdles", None]}, "inconclusive", 2),
    ],
)
async def test_an_experiment_runs_unharmed_first_and_again_if_its_failure_rests_on_time(
    script, stage, acts, verdict, runs
):
    deployed = script(**acts)
    assert (await Experiment(Reference("mine.yaml")).run(stage)).verdict == verdict
    assert deployed == ["none", "none"] + ["kill"] * runs


def test_the_presets_have_52_cells_and_14_documented_wedges():
    found = cells([Reference(name) for name in PRESETS], list(FAULTS), ["plan"])
    assert len(found) == 52
    assert [documented(cell) for cell in found].count(("wedged",)) == 14


def test_cells_with_one_cause_are_one_finding_which_comes_first(script, midplan, monkeypatch):
    script(kill="hangs", evict="hangs", freeze="hangs")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("summary.md").write_text("An earlier step wrote this.\n")
    faults = "--fault kill --fault evict --fault freeze"
    done = midplan(f"matrix --policy mine.yaml {faults} --markdown out.md")
    markdown = Path("out.md").read_text()
    assert Path("summary.md").read_text() == f"An earlier step wrote this.\n{markdown}"
    assert done.console.startswith("Finding 1: It is wedged when a worker ends")
    for text in done.console, done.html, markdown.replace("\\", ""):
        assert len(re.findall(r"Finding \d", text)) == 2
        assert text.index("Finding 2") < text.index("Not asked for")
        assert f"Run by midplan {version('midplan')}" in text
    assert "Cells kill, evict at plan" in done.console


def test_the_version_is_the_packages():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"midplan {version('midplan')}\n"


def test_none_is_listed():
    assert "\n  none " in CliRunner().invoke(app, ["list"]).stdout
