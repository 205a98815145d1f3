"""What the programs do before any cluster starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
MIDPLAN, CONTROLLER, E2E = (
    ["-m", "midplan.cli"],
    ["-m", "midplan.controller"],
    [ROOT / "e2e/run.py"],
)


def python(*arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MIDPLAN_")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("arguments", "variables", "hint"),
    [
        (E2E, {"MIDPLAN_FALT": "kill"}, "Did you mean MIDPLAN_FAULT?"),
        (E2E, {"MIDPLAN_FAULT": "kil"}, "Did you mean kill?"),
        (E2E, {"MIDPLAN_CLUSTER": "kind", "PATH": "/nowhere"}, "set MIDPLAN_CLUSTER=local"),
        ([*MIDPLAN, "list"], {"midplan_fault": "kill"}, "Did you mean MIDPLAN_FAULT?"),
        ([*MIDPLAN, "run", "--at", "pln"], {"MIDPLAN_FAULT": "Evict"}, "Did you mean plan?"),
        ([*MIDPLAN, "run", "--policy", "hardend"], {}, "Did you mean hardened?"),
        ([*MIDPLAN, "run", "lost-reqeue"], {}, "Did you mean lost-requeue?"),
        ([*MIDPLAN, "run", "--fault", "slow-plan", "--at", "upload"], {}, "does not apply"),
        ([*MIDPLAN, "run", "--json", "/nowhere/x.json"], {}, "no folder /nowhere"),
        ([*MIDPLAN, "run"], {"MIDPLAN_CHAOS": "Plan:exti"}, "Did you mean exit?"),
        # The flag beats the variable, so only the next mistake is left to complain of.
        (
            [*MIDPLAN, "run", "--fault", "kill", "--expect", "wedge"],
            {"MIDPLAN_FAULT": "x"},
            "wedged?",
        ),
        ([*MIDPLAN, "soak", "--duration", "5"], {}, "is not a duration"),
        (CONTROLLER, {"MIDPLAN_QUEUE": "clasic"}, "Did you mean classic?"),
        ([*CONTROLLER, "--workers", "0"], {}, "--workers=0"),
        (CONTROLLER, {"MIDPLAN_SERVICE_CONFIG": '{"methodConfg": []}'}, "methodConfig"),
        (CONTROLLER, {"KUBECONFIG": "/nowhere"}, "set KUBECONFIG"),
    ],
)
def test_a_mistake_exits_2_with_the_fix(arguments, variables, hint):
    done = python(*arguments, **variables)
    assert (done.returncode, done.stdout) == (2, "")
    assert hint in done.stderr
    assert "Traceback" not in done.stderr


def test_a_report_prints_on_a_terminal_that_has_only_ascii():
    saved = ROOT / "e2e/tests/unit/data/kopf-matrix.json"
    done = python(*MIDPLAN, "report", saved, PYTHONIOENCODING="ascii")
    assert (done.returncode, "? recovered" in done.stdout) == (0, True), done.stderr


def test_a_broken_cluster_does_not_exit_as_a_failed_verdict_does():
    done = python(*MIDPLAN, "run", "--cluster", "kind", PATH="/nowhere")
    assert (done.returncode, "cannot use kind" in done.stderr) == (3, True)


@pytest.mark.parametrize("command", ["run", "up", "down"])
def test_windows_is_refused_by_name(command):
    as_on_windows = (
        "import asyncio, sys; from midplan.cli.main import main; import pydantic_settings, psutil\n"
        "import midplan.controller.manifests, midplan.lint.service_config, rich.console\n"
        "sys.platform, sys.modules['fcntl'] = 'win32', None; main()"
    )
    done = python("-c", as_on_windows, command)
    assert (done.returncode, "WSL" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_manifests_carry_the_policy_and_the_variables_that_are_set():
    variables = {"MIDPLAN_WAIT_FOR_READY": "true", "MIDPLAN_FENCING_DELAY": "90s"}
    objects = {
        o["kind"]: o for o in yaml.safe_load_all(python(*MIDPLAN, "manifests", **variables).stdout)
    }
    assert "waitForReady: true" in objects["ConfigMap"]["data"]["policy.yaml"]
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert {"name": "MIDPLAN_FENCING_DELAY", "value": "1m30s"} in container["env"]
    assert "CHAOS" not in str(container)


@pytest.mark.parametrize(
    ("arguments", "heavy"),
    [
        ([*MIDPLAN, "--help"], False),
        (
            [*MIDPLAN, "lint", ROOT / "controller/src/midplan/controller/policies/hardened.yaml"],
            False,
        ),
        (["-c", "import midplan.testbed.pytest_plugin"], False),
        ([*MIDPLAN, "manifests"], True),
    ],
)
def test_only_what_needs_the_kubernetes_client_imports_it(arguments, heavy):
    done = python("-X", "importtime", *arguments)
    assert done.returncode == 0
    assert (" kubernetes.aio" in done.stderr) == heavy


def test_the_pytest_plugin_loads_nothing_else_of_ours():
    show = "import sys, midplan.testbed.pytest_plugin; print(*sorted(sys.modules))"
    ours = [name for name in python("-c", show).stdout.split() if name.startswith("midplan")]
    assert ours == ["midplan", "midplan.testbed", "midplan.testbed.pytest_plugin"]
