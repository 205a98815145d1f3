"""What `midplan init` makes of a run, and the mistakes that it refuses before any cluster."""

import pytest
from typer.testing import CliRunner

from midplan.base.errors import UsageError
from midplan.cli.main import app
from midplan.kube import Pod
from midplan.testbed.external.file import TargetFile
from midplan.testbed.external.init.infer import Observation, SeenPod
from midplan.testbed.external.init.write import target_text

RESOURCE = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "demo"}}
STATES = {"enum": ["Running", "Successful", "Errored"]}
SCHEMA = {"properties": {"status": {"properties": {"state": STATES}}}}


def seen_pod(name, ended, lines=(), phase="Running", namespace="ns", **labels):
    metadata = {"name": name, "uid": name, "namespace": namespace, "labels": labels}
    pod = Pod.model_validate({"metadata": metadata, "status": {"phase": phase}})
    return SeenPod(pod, 1, ended, list(lines))


def observed(statuses, *pods):
    return Observation("ns", [], SCHEMA, statuses, {each.pod.uid: each for each in pods})


def written(seen, tmp_path):
    text = target_text({"resource": RESOURCE}, seen, "target.yaml")
    return TargetFile(text, tmp_path / "target.yaml").keys


def test_it_picks_the_pod_that_worked_the_line_before_the_work_and_the_last_state(tmp_path):
    lines = [(1, "12:00:01 starting"), (2, "12:00:02 it's rendering 7 pages"), (19, "finished")]
    seen = observed(
        [(0, {}), (1, {"state": "Running", "name": "demo"}), (21, {"state": "Successful"})],
        seen_pod("demo-scheduler", 21, cluster="demo", component="scheduler"),
        seen_pod(
            "demo-runner", 20, lines, "Succeeded", cluster="demo", hash="a1", component="runner"
        ),
    )
    keys = written(seen, tmp_path)
    assert (keys.workers.selector, keys.busy.log) == ("component=runner", "it's rendering")
    assert keys.done.wait == "jsonpath={.status.state}=Successful"
    assert keys.failed.wait == "jsonpath={.status.state}=Errored"
    assert (keys.bound, keys.wait) == (63, 126)


def test_a_silent_worker_elsewhere_and_a_result_that_may_differ(tmp_path):
    worker = seen_pod("w\n# odd", 9, namespace="ns-workers", app="w")
    keys = written(observed([(0, {}), (9, {"a.b": "42 pages"})], worker), tmp_path)
    assert keys.workers.namespace == "$(NAMESPACE)-workers"
    assert keys.busy.wait == "pod -l app=w -n $(NAMESPACE)-workers --for=condition=Ready"
    assert keys.done.sign().holds([{"status": {"a.b": "7 pages"}}])
    assert not keys.done.sign().holds([{"status": {}}])
    assert keys.failed is None


@pytest.mark.parametrize(
    ("status", "ended", "done"),
    [
        ({"state": "Running"}, None, False),
        ({"state": "Failed", "attempts": 1}, 5, False),
        ({"conditions": [{"type": "Ready", "status": "False"}]}, None, False),
        ({"conditions": [{"type": "Ready", "status": "True"}]}, None, True),
    ],
)
def test_only_a_run_that_succeeded_is_over(status, ended, done):
    assert observed([(0, {}), (5, status)], seen_pod("w", ended)).looks_done() == done


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nowhere.yaml", "there is no nowhere.yaml"),
        ("a.yaml --install nowhere", "there is no nowhere"),
        ("a.yaml --output a.yaml", "is there already"),
        ("a.yaml --values a.yaml", "--values goes with a Helm chart"),
        ("a.yaml --wait 5", "--wait: "),
        ("a.yaml", "a.yaml, line 1: must be a Kubernetes object"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("midplan.base.logs.configure_logs", lambda level: None)
    (tmp_path / "a.yaml").write_text("a: 1")
    with pytest.raises(UsageError, match=message):
        CliRunner().invoke(app, ["init", *words.split()], catch_exceptions=False)
    assert [path.name for path in tmp_path.iterdir()] == ["a.yaml"]
