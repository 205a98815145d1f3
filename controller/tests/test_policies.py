import subprocess
import sys
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from midplan.base.errors import UsageError
from midplan.controller.policies import PRESETS, RUNNER, resolve
from midplan.link import Policy
from midplan.lint.findings import Kind
from midplan.lint.hazards import lint_policy
from midplan.lint.service_config import entry_for
from midplan.testbed.trial.timers import Timers

CASES = Path(__file__).parent / "lint" / "service-configs"


def methods_with(policy, key):
    config = policy.service_config
    return {method for method in RUNNER.methods if entry_for(config, RUNNER.name, method).get(key)}


@pytest.mark.parametrize(
    ("name", "waits", "pings", "hardened"),
    [
        ("incident", True, False, False),
        ("fail-fast", False, False, False),
        ("keepalive", False, True, False),
        ("hardened", False, True, True),
    ],
)
def test_each_preset_adds_one_step(name, waits, pings, hardened):
    policy, every = resolve(name.upper()), set(RUNNER.methods)
    assert policy.name == name
    assert methods_with(policy, "waitForReady") == (every if waits else set())
    assert methods_with(policy, "retryPolicy") == (every - {"Apply"} if hardened else every)
    assert bool(policy.keepalive) is pings
    assert policy.connect_timeout == (5 if pings else 20)
    assert set(policy.deadlines) == (every if hardened else set())
    assert policy.pod_watch is hardened


def test_a_forty_minute_plan_survives_hardened():
    assert resolve("hardened").deadlines["Plan"] > 40 * 60


@pytest.mark.parametrize("name", PRESETS)
def test_a_policy_loads_back_equal(name, tmp_path):
    path = tmp_path / "saved.yaml"
    path.write_text(resolve(name).to_yaml())
    assert resolve(str(path)) == resolve(name)


def test_a_file_names_its_policy_and_may_use_any_letter_case(tmp_path):
    path = tmp_path / "ours.yaml"
    path.write_text("PodWatch: true\nDeadlines: {plan: 10m}")
    assert resolve(str(path)) == Policy(name="ours", pod_watch=True, deadlines={"Plan": 600})


@pytest.mark.parametrize("inline", [False, True])
def test_go_spelling_over_fail_fast_is_the_incident(inline):
    path = CASES / "go-spelling.json"
    with capture_logs() as logs:
        policy = resolve("fail-fast", path.read_text() if inline else str(path))
    assert policy.service_config == resolve("incident").service_config
    assert [log["event"] for log in logs] == ["service config normalised"]


def test_what_only_one_client_reads_still_loads(tmp_path):
    (tmp_path / "ours.yaml").write_text(
        """
        serviceConfig:
          loadBalancingConfig:
          retryThrottling: {maxTokens: 10.5, tokenRatio: "0.1"}
          methodConfig: [{name: [{}], maxRequestMessageBytes: "1024"}]
        """
    )
    with capture_logs() as logs:
        policy = resolve(str(tmp_path / "ours.yaml"))
    assert policy.service_config == {
        "retryThrottling": {"maxTokens": 11, "tokenRatio": 0.1},
        "methodConfig": [{"name": [{}], "maxRequestMessageBytes": 1024}],
    }
    assert len(logs[0]["changes"]) == 4


def test_a_service_config_replaces_the_policy_s_and_nothing_else():
    policy = resolve("hardened", str(CASES / "bounded.json"))
    assert entry_for(policy.service_config, RUNNER.name, "Apply")["timeout"] == "7200s"
    assert policy.deadlines == resolve("hardened").deadlines


@pytest.mark.parametrize("config", [None, "{}", '{"methodConfig": [{"name": [{}]}]}'])
def test_wait_for_ready_reaches_every_method(config):
    assert methods_with(resolve("hardened", config, True), "waitForReady") == set(RUNNER.methods)


def test_wait_for_ready_flips_only_that_field():
    assert resolve("incident", None, False).service_config == resolve("fail-fast").service_config


@pytest.mark.parametrize(
    ("policy", "config", "message"),
    [
        ("hardend", None, "Did you mean hardened?"),
        ("absent.yaml", None, "cannot read absent.yaml"),
        ("hardened", "absent.json", "MIDPLAN_SERVICE_CONFIG: cannot read absent.json"),
        ("hardened", '{"methodConfig": [', "MIDPLAN_SERVICE_CONFIG, line 1, column 19"),
        ("hardened", "[]", "Write an object"),
        ("hardened", '{"loadBalancingPolicy": "best"}', "gRPC rejects this setting"),
        ("hardened", str(CASES / "misspelt-key.json"), "waitForRedy. Did you mean waitForReady?"),
        ("hardened", str(CASES / "wrong-service.json"), "Did you mean midplan.proto.v1.Runner?"),
    ],
)
def test_bad_settings_are_refused_with_a_fix(policy, config, message):
    with pytest.raises(UsageError) as caught:
        resolve(policy, config)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("deadlines:\n  Plann: 1h", r"line 2: deadlines.Plann: .* Did you mean Plan\?"),
        ("deadlines: {Destroy: 1h}", "no such method. Choose from: Upload, Init, Plan, Apply"),
        ("deadlines:\n  Plan: 1h\n  plan: 2h", "line 3: .* given twice"),
        ("serviceConfig:\n  methodConfig:\n  - name: [{}]\n    timeout: 5", "line 4"),
        ("version: 2", "version: must be 1, not 2"),
    ],
)
def test_a_bad_policy_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "ours.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        resolve(str(tmp_path / "ours.yaml"))


def test_policies_load_without_the_kubernetes_client():
    code = "import sys, midplan.controller.policies; sys.exit('kubernetes' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_the_controller_s_hardened_has_the_timers_of_the_link_s():
    ours, generic = resolve("hardened"), Policy.preset("hardened")
    for field in ("keepalive", "connect_timeout", "pod_watch"):
        assert getattr(ours, field) == getattr(generic, field)


def test_a_file_gives_one_deadline_to_every_method_that_has_none(tmp_path):
    (tmp_path / "ours.yaml").write_text("DefaultDeadline: 10m\ndeadlines: {Apply: 2h}")
    policy = resolve(str(tmp_path / "ours.yaml"))
    assert [policy.deadline_for(method) for method in ("Plan", "Apply")] == [600, 7200]
    assert Timers(deadline=20).shorten(policy).deadline_for("Plan") == 20
    assert Timers().shorten(Policy()).deadline_for("Plan") is None

    def waits_for_ever(policy):
        return any(f.kind is Kind.WAITS_FOR_EVER for f in lint_policy(policy, RUNNER)[1])

    assert not waits_for_ever(policy)
    assert waits_for_ever(policy.model_copy(update={"default_deadline": None}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaultDeadline: 30", "line 1: defaultDeadline: 30 has no unit"),
        ("keepalive: {Time: 1s, timout: 2s}", r"unknown key. Did you mean timeout\?"),
    ],
)
def test_the_link_s_own_models_get_the_errors_of_any_file(tmp_path, text, message):
    (tmp_path / "ours.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        resolve(str(tmp_path / "ours.yaml"))
