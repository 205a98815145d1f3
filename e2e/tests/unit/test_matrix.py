"""Experiments, matrices and their commands, with a made-up subject in place of a cluster."""

import asyncio
import json
import re
import signal
import time
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from midplan.base.errors import UsageError
from midplan.chaos.faults import CHOICES, FAULTS
from midplan.chaos.victim import Missed
from midplan.cli.main import app
from midplan.cluster.interface import Unsupported
from midplan.controller.policies import PRESETS
from midplan.kube import Pod
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import cells, documented, run_all
from midplan.testbed.experiment.target import Operator, Snapshot
from midplan.testbed.experiment.timers import Timers
from midplan.testbed.reference import Reference
from midplan.testbed.stage import Stage, WaitTimeout
from midplan.testbed.verdict.advice import ADVICE
from midplan.testbed.verdict.entries import PodChanged

STAGE = Stage(
    SimpleNamespace(
        name="made-up", stand_ins="all", spare_nodes=1, reach=lambda *_, **__: nullcontext()
    )
)
QUICK = Timers(
    keepalive_time=0.001, bound=0.2, deadline=0.2, nudge=0.01, recovery=0.2, stay_ready=0
)


class Scripted(Operator):
    def __init__(self, trial, act):
        self.add = trial.timeline.add
        self.note, self.act, self.unharmed = trial.timeline.note, act, trial.fault.name == "none"

    async def victim(self):
        if isinstance(self.act, Exception):
            raise self.act
        if self.act == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
            await asyncio.Event().wait()
        self.add(PodChanged(text="", uid="first", name="first", state="running"))
        return Pod.model_validate({"metadata": {"name": "first"}})

    def start_call(self):
        if self.act != "hangs":
            time.sleep(0.002)  # entries are ordered by the millisecond
            self.react()

    def react(self):
        if not self.unharmed:
            self.note("call", "failed", "(UNAVAILABLE)")
            self.note("queue", "requeued", "")
            self.add(PodChanged(text="", uid="second", name="second", state="running"))
        if self.act in ("crashes", "crash-loops"):
            self.note("queue", "exited", "it is gone")
        if self.act != "crash-loops":
            self.note("conditions", "ready", "")

    async def describe_pods(self):
        return "op is Running. Its log ends:\nforbidden"

    async def snapshot(self):
        resource = {"status": {"phase": "Planning"}}
        return Snapshot(resource, ({"kind": "Pod"},), "Traceback\nValueError: the very end")

    async def controller(self): ...

    async def nudge(self): ...


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Says what every Reference does under a fault, and gives the faults that were deployed."""
    deployed = []

    async def inject(victim):
        yield "it landed"

    @asynccontextmanager
    async def stage_for(settings, context, our_images):
        yield STAGE

    def script(**acts):
        @asynccontextmanager
        async def deploy(self, trial):
            deployed.append(trial.fault.name)
            yield Scripted(trial, acts.get(trial.fault.name))

        def check_supported(self, fault, cluster):
            self.timers = QUICK
            if acts.get(fault.name) == "skip":
                raise Unsupported("it cannot be aimed")

        monkeypatch.setattr(Reference, "deploy", deploy)
        monkeypatch.setattr(Reference, "check_supported", check_supported)
        return deployed

    for fault in FAULTS.values():
        monkeypatch.setattr(fault, "inject", inject)
    monkeypatch.setattr("midplan.cli.live.stage_for", stage_for)
    monkeypatch.setattr("midplan.base.logs.configure_logs", lambda level: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("keepalive: {time: 10s, timeout: 20s}")
    (tmp_path / "slow.yaml").write_text("keepalive: {time: 2h, timeout: 20s}")
    return script


@pytest.fixture
def midplan(tmp_path):
    def midplan(words):
        files = "--json out.json --html out.html --junit out.xml"
        result = CliRunner().invoke(app, f"{words} {files}".split(), catch_exceptions=False)
        saved = json.loads((tmp_path / "out.json").read_text())
        xml = (tmp_path / "out.xml").read_text()
        return SimpleNamespace(
            code=result.exit_code,
            console=" ".join(result.stdout.split()),
            cells=saved.get("cells", [saved]),
            html=(tmp_path / "out.html").read_text(),
            xml=xml,
            failures=int(ElementTree.fromstring(xml).get("failures")),
        )

    return midplan


async def verdicts(*faults):
    row = cells([Reference("mine.yaml")], faults, ["plan"])
    return [outcome.verdict for outcome in await run_all(STAGE, row, 2)]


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
    assert deployed == ["kill"]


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
        assert "Not tested (mine): it cannot be aimed" in text
        assert "a call with no deadline" in text
        assert "Not asked for (mine): vanish, delete, force-delete" in text
    assert midplan("matrix --policy mine.yaml --fault hang").code == 3


@pytest.mark.parametrize("command", ["run", "matrix"])
@pytest.mark.parametrize("act", ["hangs", None])
def test_every_output_of_a_failure_says_what_to_fix(script, midplan, command, act):
    script(freeze=act)
    done = midplan(f"{command} --policy mine.yaml --fault freeze")
    for text in (done.console, done.html, done.xml):
        for part in ("turn on keepalive, and give the call", "Planning", "the very end"):
            assert (part in text) == bool(act)


async def test_an_outcome_holds_what_was_last_seen_and_prints_as_its_report(script):
    script(kill="hangs")
    outcome = await Experiment(Reference("mine.yaml")).run(STAGE)
    assert (outcome.resource["status"], outcome.pods) == ({"phase": "Planning"}, ({"kind": "Pod"},))
    assert not outcome.to_json().keys() & {"resource", "pods"}
    assert str(outcome) == repr(outcome)
    for part in ("wedged", "the bound has passed", "What to fix", "the very end", "Replay"):
        assert part in str(outcome)


async def test_a_cell_that_would_only_queue_is_passed_over(script, monkeypatch):
    script()
    one, other, started = Reference("mine.yaml"), Reference("slow.yaml"), []
    one.one_at_a_time = True
    run = Experiment.run

    async def noting(self, *arguments):
        started.append(self.target)
        return await run(self, *arguments)

    monkeypatch.setattr(Experiment, "run", noting)
    row = [Experiment(other, "kill"), Experiment(one, "kill"), Experiment(one, "evict")]
    await run_all(STAGE, row, 2)
    assert started == [one, one, other, one]


def test_every_fault_names_the_bug_that_it_looks_for():
    assert list(ADVICE) == list(FAULTS)


@pytest.mark.parametrize("error", [WaitTimeout("waited in vain"), TimeoutError()])
async def test_a_cell_that_the_testbed_gives_up_on_spoils_no_other(script, error):
    script(evict=error)
    assert await verdicts("kill", "evict", "delete") == ["recovered", "inconclusive", "recovered"]


async def test_a_mistake_of_the_users_still_ends_the_matrix(script):
    script(evict=UsageError("no such kind"))
    with pytest.raises(UsageError):
        await verdicts("kill", "evict")


def test_ctrl_c_keeps_what_had_finished_and_passes_off_nothing_else(script, midplan):
    script(kill="ctrl-c")
    # A shell's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    done = midplan("matrix --policy mine.yaml --jobs 1 --fault delete --fault kill --fault evict")
    assert [cell["verdict"] for cell in done.cells] == ["inconclusive", "inconclusive", "recovered"]
    assert done.failures == 2
    assert done.code not in (0, None)
    assert "was stopped" in done.console


async def test_a_row_has_one_unharmed_run_whether_or_not_it_was_asked_for(script):
    deployed = script(evict="hangs")
    assert await verdicts("kill", "evict") == ["recovered", "wedged"]
    assert await verdicts("kill", "none") == ["recovered", "survived"]
    assert deployed == ["none", "evict", "kill", "none", "kill"]


@pytest.mark.parametrize("act", ["hangs", "crash-loops"])
def test_a_subject_that_cannot_finish_unharmed_stops_its_row(script, midplan, act):
    deployed = script(none=act, hang="skip")
    done = midplan("matrix --policy mine.yaml")
    assert deployed == ["none"]
    assert [cell["fault"] for cell in done.cells] == list(CHOICES)
    assert {cell["verdict"] for cell in done.cells if cell["fault"] != "hang"} == {"inconclusive"}
    assert done.code == 3
    assert done.console.count("op is Running. Its log ends: forbidden") == 2


@pytest.mark.parametrize(
    ("acts", "verdict", "runs"),
    [
        ({}, "recovered", ["kill"]),
        ({"kill": "hangs"}, "wedged", ["kill", "none"]),
        ({"kill": "hangs", "none": "hangs"}, "inconclusive", ["kill", "none"]),
        ({"kill": "crash-loops"}, "unsafe", ["kill", "none"]),
        ({"kill": "crash-loops", "none": "crash-loops"}, "inconclusive", ["kill", "none"]),
    ],
)
async def test_one_experiment_runs_unharmed_only_if_its_verdict_depends_on_it(
    script, acts, verdict, runs
):
    deployed = script(**acts)
    assert (await Experiment(Reference("mine.yaml")).run(STAGE)).verdict == verdict
    assert deployed == runs


def test_the_presets_have_52_cells_and_14_documented_wedges():
    found = cells([Reference(name) for name in PRESETS], list(FAULTS), ["plan"])
    assert len(found) == 52
    assert [documented(cell) for cell in found].count(("wedged",)) == 14


def test_none_is_listed():
    assert "\n  none " in CliRunner().invoke(app, ["list"]).stdout
