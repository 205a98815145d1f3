"""What `midplan init` makes of a run, and the mistakes that it refuses before any cluster."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from midplan.base.errors import UsageError
from midplan.cli.main import app
from midplan.kube import Pod, Resource
from midplan.testbed.external.file import read_target_file
from midplan.testbed.external.init.draft import draft
from midplan.testbed.external.init.infer import Observation, SeenPod
from midplan.testbed.external.init.learn import _only_namespace
from midplan.testbed.external.init.write import target_text
from midplan.testbed.stage import WaitTimeout

RESOURCE = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "demo"}}
STATES = {"enum": ["Running", "Successful", "Errored"]}
SCHEMA = {"properties": {"status": {"properties": {"state": STATES}}}}
READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def a_pod(name, phase="Running", namespace="ns", owner=None, containers=("main",), **labels):
    owners = [{"kind": "ReplicaSet", "name": owner, "uid": owner, "controller": True}]
    metadata = {"name": name, "uid": name, "namespace": namespace, "labels": labels}
    status = READY | {"phase": phase, "containerStatuses": [{"name": c} for c in containers]}
    metadata["ownerReferences"] = owners if owner else []
    return Pod.model_validate({"metadata": metadata, "status": status})


def seen_pod(name, ended, lines=(), **more):
    return SeenPod(a_pod(name, **more), 1, ended, list(lines))


def observed(moments, *pods):
    """Each moment has its time, the resource's status, and perhaps other objects by their names."""
    seen = Observation("ns", SCHEMA, pods={each.pod.uid: each for each in pods}, ended=True)
    for t, status, *others in [(0, {}), *moments]:
        objects = {name: {"metadata": {}} | one for each in others for name, one in each.items()}
        seen.facts.record(t, {"": RESOURCE | {"status": status}} | objects)
    return seen


def written(seen, tmp_path, **given):
    given, path = {"resource": RESOURCE} | given, tmp_path / "target.yaml"
    path.write_text(target_text(given, draft(given, "5m", path), seen, "midplan matrix"))
    return read_target_file(path).keys


def test_it_picks_the_pod_that_worked_the_line_before_the_work_and_the_last_state(tmp_path):
    lines = [(1, "12:00:01 starting"), (2, "12:00:02 it's rendering 7 pages"), (19, "finished")]
    runner = {"phase": "Succeeded", "cluster": "demo", "hash": "a1", "component": "runner"}
    seen = observed(
        [(1, {"state": "Running", "name": "demo"}), (21, {"state": "Successful"})],
        seen_pod("demo-scheduler", 21, cluster="demo", component="scheduler"),
        seen_pod("demo-runner", 20, lines, **runner),
    )
    keys = written(seen, tmp_path)
    assert (keys.workers.selector, keys.busy.log) == ("component=runner", "it's rendering")
    assert keys.done.wait == "jsonpath={.status.state}=Successful"
    assert keys.failed.wait == "jsonpath={.status.state}=Errored"
    chosen = written(seen, tmp_path, workers="component=scheduler", done="condition=Ready")
    assert (chosen.workers.selector, chosen.done.wait) == ("component=scheduler", "condition=Ready")


def test_a_pod_has_succeeded_once_its_container_has_exited_0():
    raw = a_pod("runner").wire()
    raw["status"]["containerStatuses"][0]["state"] = {"terminated": {"exitCode": 0}}
    runner, scheduler = SeenPod(Pod.model_validate(raw), 1, 19), seen_pod("scheduler", 21)
    assert observed([]).worker([scheduler, runner], 21) is runner


def test_a_slow_run_lengthens_the_wait_and_only_a_long_lease_the_bound(tmp_path):
    seen = observed([(56, READY)])
    assert [(keys.bound, keys.wait) for keys in [written(seen, tmp_path)]] == [(30, 168)]
    seen.lease_seconds, seen.start_seconds = 60, 100
    assert written(seen, tmp_path).wait == 200
    assert written(seen, tmp_path).bound == 75


def test_a_job_is_done_when_it_is_complete_and_has_given_up_when_it_has_failed(tmp_path):
    conditions = [{"type": name, "status": "True"} for name in ("SuccessCriteriaMet", "Complete")]
    keys = written(observed([(14, {"conditions": conditions})]), tmp_path)
    assert (keys.done.wait, keys.failed.wait) == ("condition=Complete", "condition=Failed")


def test_the_offer_of_concurrent_names_the_setup_that_would_defeat_it(tmp_path):
    seen, path = observed([(1, READY)]), tmp_path / "target.yaml"
    written(seen, tmp_path)
    assert "take turns" not in path.read_text()
    seen.wide_setup = [{"kind": "ClusterQueue", "metadata": {"name": "shared"}}]
    written(seen, tmp_path)
    assert "take turns while setup has ClusterQueue shared" in path.read_text()


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("first_watch", "binding", "only"),
    [
        (54, "ClusterRoleBinding", "team"),
        (999, "RoleBinding", "home"),
        (999, "ClusterRoleBinding", ""),
    ],
)
async def test_a_late_watch_or_else_its_rights_show_where_it_looks(first_watch, binding, only):
    calls = SimpleNamespace(watches=set())

    async def eventually(what, probe, within):
        if within > first_watch:
            calls.watches.add(("tasks", "team"))
        if not probe():
            raise WaitTimeout(what)

    stage = SimpleNamespace(proxy=True, eventually=eventually)
    installation = SimpleNamespace(objects=[{"kind": binding}])
    sandbox = SimpleNamespace(stage=stage, installation=installation, namespace="ns")
    assert await _only_namespace(sandbox, Resource("a/v1", "Task", "tasks"), calls, "home") == only


@pytest.mark.parametrize(
    ("state", "done"), [("running", "{.status.state}=running"), ("starting", "{.status.a.b}=ready")]
)
def test_the_state_of_the_whole_is_preferred_to_a_part_that_got_ready(tmp_path, state, done):
    moments = [(1, {"state": "starting"}), (11, {"state": state, "a": {"b": "ready"}})]
    assert written(observed(moments), tmp_path).done.wait == f"jsonpath={done}"


def test_a_list_in_a_log_line_is_no_part_of_the_busy_sign(tmp_path):
    worker = seen_pod("w-0", 9, [(1, "Skipped servers: pyright, texlab, jedi")], app="w")
    assert written(observed([(9, READY)], worker), tmp_path).busy.log == "Skipped servers"


def test_a_silent_worker_elsewhere_and_a_result_that_may_differ(tmp_path):
    worker = seen_pod("w\n# odd", 9, namespace="ns-workers", app="w")
    keys = written(observed([(9, {"a.b": "42 pages"})], worker), tmp_path)
    assert keys.workers.namespace == "$(NAMESPACE)-workers"
    assert keys.busy.wait == "pod -l app=w -n $(NAMESPACE)-workers --for=condition=Ready"
    assert keys.done.sign().holds([{"status": {"a.b": "7 pages"}}])
    assert not keys.done.sign().holds([{"status": {}}])
    assert keys.failed is None


@pytest.mark.parametrize(
    ("moments", "done"),
    [
        ([(1, {"rows": 1}), (9, {"rows": 9})], "jsonpath={.status.rows}=9"),
        ([(1, {}, {"secrets/a": {"data": {"key": "aHVudGVy"}}})], "secrets/a --for=create"),
        (
            [(0, {}, {"secrets/a": {}}), (1, {}, {"secrets/a": {"data": {"key": "aHVudGVy"}}})],
            "secrets/a --for=jsonpath={.data.key}",
        ),
        (
            [(1, {"seen": 1}, {"sts/a": {}}), (9, {"seen": 1}, {"sts/a": {"status": READY}})],
            "sts/a --for=condition=Ready",
        ),
    ],
)
def test_with_no_pod_and_no_word_for_success_the_last_change_is_the_sign(tmp_path, moments, done):
    keys = written(observed(moments), tmp_path)
    assert (keys.done.wait, keys.workers) == (done, None)
    assert "aHVudGVy" not in (tmp_path / "target.yaml").read_text()


@pytest.mark.parametrize("moments", [[], [(5, {"state": "Failed", "attempts": 1})]])
def test_what_was_not_learned_is_a_marked_line_that_must_be_filled_in(tmp_path, moments):
    with pytest.raises(UsageError, match=r"target.yaml, line \d+: done: must say what to wait for"):
        written(observed(moments), tmp_path)
    path = tmp_path / "target.yaml"
    path.write_text(path.read_text().replace("done: FILL IN", "done: condition=Ready"))
    assert read_target_file(path).keys.done.wait == "condition=Ready"


def test_a_database_that_was_there_is_hit_at_rest_before_more_work(tmp_path):
    database = SeenPod(a_pod("db-0", app="db"), 0, lines=[(2, "CREATE ROLE")], earlier=True)
    keys = written(observed([(2.3, READY)], database), tmp_path)
    assert (keys.workers.selector, keys.busy) == ("app=db", None)
    assert [(step.delete, step.name) for step in keys.steps] == [
        ("ConfigMap/demo", None),
        (None, "again"),
    ]


def test_the_replicas_that_wrote_are_the_operator_and_a_sidecar_is_not(tmp_path):
    seen, shape = observed([(1, READY)]), {"containers": ["kube-rbac-proxy", "manager"]}
    seen.operator = [a_pod(name, owner="op", tier="x", app="op", **shape) for name in "ab"]
    seen.installed = [a_pod("issuer", owner="issuer", tier="x", app="issuer"), *seen.operator]
    operator = written(seen, tmp_path).operator
    assert (operator.selector, operator.container) == ("app=op", "manager")


@pytest.mark.parametrize(
    ("status", "pod", "over_after"),
    [
        (READY, {"ended": None}, 9),
        ({"state": "Running"}, {"ended": None}, None),
        ({"conditions": [{"type": "Ready", "status": "False"}]}, {"ended": None}, None),
        ({"state": "Running"}, {"ended": None, "owner": "web"}, 20),
        ({"result": 7}, {"ended": 6}, 21),
    ],
)
def test_a_run_is_over_on_success_or_once_the_writes_and_pods_have_stopped(status, pod, over_after):
    seen = observed([(5, status)], seen_pod("w", **pod))
    assert next((now for now in range(5, 99) if seen.is_over(now + 0.5)), None) == over_after


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere.yaml", "there is no nowhere.yaml"),
        ("a.yaml --install nowhere", "there is no nowhere"),
        ("a.yaml --output a.yaml", "is there already"),
        ("a.yaml --values a.yaml", "--values goes with a Helm chart"),
        ("a.yaml --namespace ns", "--namespace says where to install"),
        ("a.yaml --wait 5", "^--wait: "),
        ("a.yaml --done Ready", "^--done: must say what to wait for"),
        ("a.yaml --workers a!=b", "^--workers: must be labels"),
        ("a.yaml --setup a.yaml", "^--setup: a.yaml, line 1: must be a Kubernetes object"),
        ("a.yaml", "^RESOURCE: a.yaml, line 1: must be a Kubernetes object"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("midplan.base.logs.configure_logs", lambda level: None)
    (tmp_path / "a.yaml").write_text("a: 1")
    with pytest.raises(UsageError, match=message):
        CliRunner().invoke(app, ["init", *words.split()], catch_exceptions=False)
    assert [path.name for path in tmp_path.iterdir()] == ["a.yaml"]
