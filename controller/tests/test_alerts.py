import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest

from midplan.controller.policies import resolve
from midplan.runtime import Controller
from midplan.runtime.metrics import Metrics

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/alerts.yaml"
CASES = Path(__file__).with_name("alerts_test.yaml")
ALL_RULES = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
ALERTS = {rule["alert"]: rule for rule in ALL_RULES if "alert" in rule}


@pytest.fixture
def promtool():
    if not (program := shutil.which("promtool")):
        missing = "promtool is not installed. Debian and Ubuntu package it with prometheus"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)

    def run(*arguments):
        return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120)

    return run


def test_the_rules_are_valid(promtool):
    result = promtool("check", "rules", RULES)
    assert result.returncode == 0, result.stdout + result.stderr


def test_they_fire_on_a_wedge_and_stay_quiet_on_a_slow_plan(promtool):
    result = promtool("test", "rules", CASES)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        pytest.param("> 5 * 3600", "> 1800", id="pages on a slow Plan"),
        pytest.param("> 5 * 3600", "> 50 * 3600", id="misses an overdue reconcile"),
        pytest.param("seconds > 120", "seconds > 0", id="pages on a bounded failure"),
        pytest.param("seconds > 120", "seconds > 3600", id="misses a wedge"),
        pytest.param("> midplan:workqueue_depth:sum offset 15m", "> 0", id="warns of any backlog"),
        pytest.param("[1h])) == 0", "[1h])) < 0", id="forgets a full queue"),
        pytest.param("workers >=", "workers <=", id="ignores spare workers"),
        pytest.param("max by", "min by", id="pages on a standby"),
        pytest.param("and on (job, instance) midplan_runs_in_progress", "", id="pages for others"),
    ],
)
def test_the_cases_catch_a_wrong_rule(promtool, tmp_path, right, wrong):
    (tmp_path / "rules.yaml").write_text(RULES.read_text().replace(right, wrong))
    cases = yaml.safe_load(CASES.read_text()) | {"rule_files": ["rules.yaml"]}
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump(cases))
    result = promtool("test", "rules", tmp_path / "cases.yaml")
    assert result.returncode == 1
    assert "got:" in result.stdout + result.stderr  # a wrong answer, and not a syntax error


def test_overdue_means_past_every_deadline_of_the_hardened_policy():
    factors = re.search(r"> (\d+) \* (\d+)", ALERTS["MidplanReconcileOverdue"]["expr"]).groups()
    deadlines = resolve("hardened").deadlines
    assert math.prod(map(int, factors)) > sum(deadlines.values()) + deadlines["Plan"]


async def test_the_runtime_exports_the_metrics_that_the_rules_read():
    metrics = Metrics()
    Controller("terraform", None, metrics)
    metrics.leader.labels("midplan")
    exported = set(re.findall(r"^\w+", generate_latest(metrics.registry).decode(), re.MULTILINE))
    expressions = " ".join(rule["expr"] for rule in ALL_RULES)
    read = set(re.findall(r"(?<![\w:])(?:workqueue|controller_runtime|leader)_\w+", expressions))
    assert read
    assert read <= exported


@pytest.mark.parametrize("name", ALERTS)
def test_each_alert_points_to_a_section_of_the_runbook(name):
    path, anchor = ALERTS[name]["annotations"]["runbook"].split("#")
    runbook = (ROOT / path).read_text()
    headings = re.findall(r"^## (.+)", runbook, re.MULTILINE)
    assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    assert name in runbook
