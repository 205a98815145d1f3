"""How writes are named, planned, scheduled, grouped and reported, with no cluster."""

import asyncio
import io
import json
from types import SimpleNamespace

import pytest
from histories import at, history, timeline
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from typer.testing import CliRunner

from midplan.base.errors import MidplanError, UsageError
from midplan.chaos.api_proxy import Call
from midplan.chaos.api_proxy.writes import changes_between
from midplan.chaos.faults import WRITE_FAULTS
from midplan.chaos.points import Write, parse_write_point
from midplan.cli.live import Bar
from midplan.cli.main import app
from midplan.testbed.experiment import Experiment
from midplan.testbed.history.entries import ApiCalled
from midplan.testbed.history.names import Names
from midplan.testbed.history.timeline import MOST_ENTRIES, Timeline
from midplan.testbed.reference import Reference
from midplan.testbed.report import load, overview, to_html, to_json, to_junit
from midplan.testbed.stage import Stage
from midplan.testbed.sweep.plan import USUAL_FAULTS, plan_of
from midplan.testbed.sweep.run import Sweep
from midplan.testbed.sweep.turns import Turn, Turns
from midplan.testbed.verdict.causes import by_cause
from midplan.testbed.verdict.judge import judge


def call(t, text, *changes, status=200, injected=False, **more):
    verb, path = text.split()
    write = Write(verb, *path.split("/"), changes=changes, **more)
    return ApiCalled.of(write, status, injected=injected).model_copy(update={"t": t})


def unharmed(*calls):
    story = timeline("step:create 5 ready settled 6 step:delete 7 ready settled finished")
    return history([*story, *calls])


def at_write(fault, point, story, *calls, again=True):
    entries = [*timeline(f"step:create 1 hit: {story} 200 finished"), *calls]
    run = history(entries, at=point, bound=150)
    changed = {"fault": fault, "harm": WRITE_FAULTS[fault].harm}
    return run.model_copy(update=changed | {"repeat": run.timeline if again else ()})


@pytest.mark.parametrize(
    ("request_line", "named"),
    [
        ("POST /api/v1/namespaces/a/pods", "create a pods"),
        ("PUT /apis/x.dev/v1/namespaces/a/tasks/b/status", "update a tasks b status"),
        ("DELETE /api/v1/namespaces/a/pods", "deletecollection a pods"),
        ("DELETE /api/v1/namespaces/a", "delete namespaces a"),
        ("PUT /api/v1/namespaces/a/finalize", "update namespaces a finalize"),
        ("PATCH /apis/rbac.authorization.k8s.io/v1/clusterroles/x:y", "patch clusterroles x:y"),
        ("PUT /api/v1/namespaces/a/pods/b/proxy/c/d", "connect a pods b proxy"),
        ("GET /api/v1/pods", "list pods"),
        ("GET /apis/apps/v1", "list"),
    ],
)
def test_a_call_is_named_as_the_api_server_names_it(request_line, named):
    made = Call(*request_line.split(), {}, "", {}, b"")
    assert " ".join(filter(None, [made.verb, *made.place])) == named


@pytest.mark.parametrize("token", ["", "opaque", "a.b.c", "a.W10.c", "a.\udcff.c"])
def test_a_token_that_names_no_pod_is_nobodys(token):
    assert Call("GET", "/", {}, "/", {"Authorization": f"Bearer {token}"}, b"").pod_uid == ""


@pytest.mark.parametrize(
    ("after", "changes"),
    [
        ({"metadata": {"resourceVersion": "2", "generation": 2, "managedFields": [1]}}, ()),
        ({"status": {"jobStatus": "Done", "end": "now"}}, ("jobStatus=Done", "status.end")),
        (
            {"status": {"conditions": [{"type": "Ready", "status": "True"}]}},
            ("Ready=True", "status.conditions"),
        ),
        (
            {"metadata": {"finalizers": ["a"], "annotations": {"k": "v"}}},
            ("+finalizer", "annotations"),
        ),
        (
            {"status": {"password": "hunter", "reason": "bad token hunter2"}},
            ("status.password", "status.reason"),
        ),
        ({"kind": "Secret", "data": {"state": "hunter"}}, ("data", "kind")),
        ({"data": {"a:b@c $(d)": "x"}}, ("data.a_b_c___d_",)),
    ],
)
def test_a_change_is_named_by_its_field_and_keeps_no_value_but_a_state(after, changes):
    assert changes_between({"metadata": {"resourceVersion": "1"}}, after) == changes


def test_a_plan_has_each_kind_of_write_once_whatever_the_order_and_the_generated_names():
    def calls(suffix):
        return [
            call(1, f"create pods/demo-runner-{suffix}"),
            call(1.1, "patch tasks/demo/status", "phase=Running", "status.start"),
            call(1.2, "patch tasks/demo", "annotations"),
            call(1.3, "patch tasks/demo", "annotations"),
            call(1.4, "update leases/lock", left_out="Leases"),
            call(1.5, "create pods/demo", status=409),
            call(2, "update tasks/demo/status", "phase=Done", f"status.{suffix}", guarded=True),
            call(6.5, f"delete pods/demo-runner-{suffix}"),
        ]

    first = unharmed(*calls("x7k2p"), call(3, "create configmaps/demo"))
    second = unharmed(
        *(c.model_copy(update={"t": 4 - c.t if c.t < 5 else c.t}) for c in calls("bq94z"))
    )
    plan = plan_of([first, second])
    assert [point.name for point in plan.points] == [
        "create:pods/demo-runner-*",
        "patch:tasks/demo/status:phase=Running",
        "patch:tasks/demo:annotations",
        "update:tasks/demo/status:phase=Done",
        "delete:pods/demo-runner-*@delete",
    ]
    assert {p.name for p in plan_of([second, first]).points} == {p.name for p in plan.points}
    assert plan.omissions == [
        "repeats of one kind of write: patch tasks/demo",
        "Leases: update leases/lock",
        "writes that change nothing, or are refused: create pods/demo",
        "writes that only one unharmed run made: create configmaps/demo",
    ]
    cells = [(fault, point.name) for fault, point in plan.cells(USUAL_FAULTS)]
    assert len(cells) == 4 * 5 + 4 + 1
    assert (cells[0], cells[4][1]) == (("api-error", plan.points[0].name), plan.points[2].name)
    assert [point.name for _, point in plan.cells(["api-error"], ["DONE"])] == [plan.points[3].name]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.text(min_size=1, max_size=30).filter(
        lambda name: not set(name) & set("/") and name.split() == [name]
    )
)
def test_the_name_of_a_point_replays_the_write_that_it_was_made_from(name):
    made = call(1, f"create secrets/{name}")
    (point,) = plan_of([unharmed(made)] * 2).points
    assert parse_write_point(point.name, "create") == point
    assert point.write.matches(made.write)


def test_a_generated_name_does_not_stand_for_a_fixed_one():
    runs = [
        unharmed(call(1, "create maps/demo-config"), call(2, f"create maps/demo-{x}")) for x in "pq"
    ]
    fixed, generated = (Write("create", "maps", name) for name in ("demo-config", "demo-r"))
    planned, typed = plan_of(runs).points[1].write, Write("create", "maps", "d*")
    meant = [Names(runs).is_meant(p, w) for p in (planned, typed) for w in (fixed, generated)]
    assert meant == [False, True, True, True]


@pytest.mark.parametrize(
    ("agent", "encoding", "go"),
    [
        ("manager/v0.0.0 (linux/amd64) kubernetes/$Format", "", True),
        ("keda", "gzip", True),
        ("fabric8-kubernetes-client/6.13.0", "gzip", False),
        ("kopf/1.45.2", "gzip, deflate", False),
    ],
)
def test_a_go_client_is_told_from_others(agent, encoding, go):
    headers = {"User-Agent": agent, "Accept-Encoding": encoding}
    assert Call("GET", "/", {}, "/", headers, b"").from_go == go


@pytest.mark.parametrize(
    ("fault", "point", "words"),
    [
        ("kill", "create:pods/a", "cannot land at a write"),
        ("api-error", "plan", "lands at a write"),
        ("api-eror", "create:pods/a", "api-error"),
        ("api-error", "make:pods/a", "names no write"),
        ("api-error", "create:pods/a@delet", "delete"),
    ],
)
def test_a_wrong_fault_or_point_is_explained(fault, point, words):
    with pytest.raises(UsageError, match=words):
        Experiment(Reference(), fault, point)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--context prod --target x.yaml", "a sweep does not run with --context"),
        ("--fault kill", "controller-kill"),
        ("--max-time soon", "--max-time: 'soon' is not a duration"),
        ("--patience 0s", "--patience must be more than 0s"),
    ],
)
def test_bad_usage_is_refused_before_any_cluster_starts(words, problem):
    error = CliRunner().invoke(app, ["sweep", *words.split()]).exception
    assert isinstance(error, UsageError)
    assert problem in str(error)


USUAL = [unharmed(call(1, "delete clusters/a"), call(2, "patch jobs/a/status", "phase=Done"))] * 2
LOOP = [call(t, "get clusters/a", status=404) for t in (61, 121)]
STUCK = "151 overdue nudged"


def failed_sweep():
    done, deleted = "patch:jobs/a/status:phase=Done", "delete:clusters/a"
    hit = call(1.1, "patch jobs/a/status", "phase=Done", status=500, injected=True)
    runs = [
        at_write("api-error", done, STUCK, call(0.5, "delete clusters/a"), hit, *LOOP),
        at_write("controller-kill", deleted, STUCK, *LOOP),
        at_write("api-lost-reply", deleted, STUCK, call(1.1, "delete clusters/a")),
        at_write("api-error", deleted, "71 ready settled step:delete ready settled", again=False),
    ]
    return [judge(run, USUAL) for run in runs]


def test_cells_with_one_cause_are_one_finding():
    found = by_cause(failed_sweep())
    assert {cause: len(cells) for cause, cells in found.items()} == {
        "It keeps trying to get clusters/a, and gets 404": 2,
        "It stops, and does not patch jobs/a/status (phase=Done)": 1,
    }
    story = next(iter(found.values()))[0].story
    assert (
        story["From that call"]
        == "patch jobs/a/status (phase=Done): 500\nget clusters/a: 404 (2 times)"
    )
    assert story["Never made"] == "patch jobs/a/status (phase=Done)"


def test_a_failure_that_the_replay_does_not_repeat_is_no_finding():
    stuck, passed = (each.history for each in failed_sweep()[2:])
    outcome = judge(stuck.model_copy(update={"repeat": passed.timeline}), USUAL)
    assert (outcome.verdict, by_cause([outcome])) == ("inconclusive", {})


def test_a_saved_sweep_gives_the_same_findings_and_the_time_of_a_slow_pass(tmp_path):
    (path := tmp_path / "sweep.json").write_text(to_json(failed_sweep()))
    outcomes, terminal = load(path), io.StringIO()
    Console(file=terminal, width=200).print(overview(outcomes))
    for text in terminal.getvalue(), to_html(outcomes):
        assert "2 findings in 4 cells: 1 passed, 3 failed" in text
        assert "Finding 1: It keeps trying to get clusters/a" in text
        assert "70s" in text
    assert "API calls" in to_html(outcomes)
    assert to_junit(outcomes).count("<failure") == 3
    assert json.loads(path.read_text())["cells"][0]["at"] == "patch:jobs/a/status:phase=Done"


@pytest.mark.parametrize(
    ("times", "verdict"), [((), "wedged"), ((2, 2.5), "wedged"), ((2, 6, 11), "stuck")]
)
def test_an_operator_that_keeps_retrying_against_the_api_server_is_not_wedged(times, verdict):
    story = timeline("step:create running:a busy:a 1 hit:a 12 overdue nudged longest:99 finished")
    tries = [call(t, "create pods/a", status=409) for t in times]
    assert judge(history([*story, *tries], "kill")).verdict == verdict


async def test_a_history_past_its_limit_is_refused():
    line = Timeline()
    for _ in range(MOST_ENTRIES + 10):
        line.add(LOOP[0])
    with pytest.raises(MidplanError, match="over 50,000 facts, which is the limit"):
        await line.until(lambda: True, within=1)
    assert len(line.entries) == MOST_ENTRIES


@pytest.fixture
def load_percent(monkeypatch):
    load = [0]
    monkeypatch.setattr("psutil.cpu_percent", lambda: load[0])
    return load


async def starts(turns, **trials):
    """Each trial is a Turn and its seconds. Its fault lands at once. Returns when each started."""
    clock, began = asyncio.get_running_loop().time, {}
    zero = clock()

    async def run(name, turn, seconds):
        async with turns.take(turn) as on_entry:
            began[name] = round(clock() - zero)
            on_entry(at(0, "landed"))
            await asyncio.sleep(seconds)

    await asyncio.gather(*(run(name, *trial) for name, trial in trials.items()))
    return began


@pytest.mark.looptime
async def test_a_trial_that_only_waits_gives_up_its_place(load_percent):
    trials = {name: (Turn(0, order), 100) for order, name in enumerate("abc")}
    assert await starts(Turns(2, 10), **trials) == {"a": 0, "b": 0, "c": 10}
    trials = {name: (Turn(0, order), 100) for order, name in enumerate("ab")}
    assert await starts(Turns(1, 10), **trials) == {"a": 0, "b": 100}
    load_percent[0] = 100  # Now they may be slow, and not waiting.
    trials = {name: (Turn(0, order), 100) for order, name in enumerate("abc")}
    assert await starts(Turns(2, 10), **trials) == {"a": 0, "b": 0, "c": 100}


@pytest.mark.looptime
async def test_a_restart_never_falls_into_another_faults_trial(load_percent):
    began = await starts(
        Turns(8, 10),
        error=(Turn(2, 0), 100),
        kill=(Turn(0, 1, restarts=True), 100),
        replay=(Turn(3, 0, restarts=True, alone=True), 100),
        other_replay=(Turn(3, 1, restarts=True, alone=True), 100),
    )
    assert began == {"kill": 0, "error": 10, "replay": 110, "other_replay": 120}


PASSES = "2 ready settled step:delete ready settled"


class Scripted(Experiment):
    """Each trial takes a minute, and tells the next of its stories."""

    def __init__(self, target, fault, *stories):
        super().__init__(target, fault, "delete:clusters/a")
        self.stories = list(stories)

    async def trial(self, stage, on_entry):
        await asyncio.sleep(60)
        return at_write(self.fault.name, self.point.name, self.stories.pop(0), again=False)


def scripted_sweep(*scripts, shared=False):
    target, stage = Reference(), Stage(SimpleNamespace(name="made-up", stand_ins="all"))
    target.shares_operator = shared
    cells = [Scripted(target, *script) for script in scripts]
    stage.unharmed[cells[0].workload_key].histories = USUAL
    return Sweep(stage, cells, USUAL, jobs=1), cells


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("shared", "stories", "verdict"),
    [
        (False, [PASSES], "survived"),
        (False, [STUCK, STUCK], "stuck"),
        (False, [STUCK, PASSES], "inconclusive"),
        (False, ["missed", STUCK, STUCK], "stuck"),
        (True, [STUCK, STUCK], "stuck"),
        (True, [STUCK, PASSES], "survived"),
        (True, [STUCK, f"replaced replaced {PASSES}", STUCK], "stuck"),
    ],
)
async def test_a_failure_counts_once_it_has_been_repeated(load_percent, shared, stories, verdict):
    sweep, (cell,) = scripted_sweep(("controller-kill", *stories), shared=shared)
    await sweep.run(lambda cell, outcome: None)
    assert ([each.verdict for each in sweep.outcomes()], cell.stories) == ([verdict], [])


@pytest.mark.looptime
async def test_a_sweep_that_is_stopped_keeps_what_has_finished_and_hides_no_failure(load_percent):
    sweep, _ = scripted_sweep(("api-error", PASSES), ("watch-lag", STUCK), ("api-stall", PASSES))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(sweep.run(lambda cell, outcome: None), 150)
    for on_purpose, last in (True, "skipped"), (False, "inconclusive"):
        outcomes = sweep.outcomes("time ran out", on_purpose=on_purpose)
        assert [each.verdict for each in outcomes] == ["survived", "inconclusive", last]
        assert "one trial was stuck, but time ran out" in outcomes[1].why[0]


def test_progress_counts_a_replay_that_is_due_apart_from_the_time_left(capsys):
    _, cells = scripted_sweep(("api-error",), ("watch-lag",), ("api-stall",))
    sweep = SimpleNamespace(likely_seconds=72, replays_due=1)
    bar, passed = Bar(cells, sweep), failed_sweep()[-1]
    for cell in cells:
        bar.outcome(cell, passed)
        sweep.replays_due = 0
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition("hardened")[0] for line in lines] == [
        "[1/3] about 40 s left, and 1 replay. ",
        "[2/3] about 10 s left. ",
        "[3/3] ",
    ]
