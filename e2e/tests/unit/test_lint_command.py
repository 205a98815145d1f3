import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from midplan.base.errors import UsageError
from midplan.cli.lint import lint
from midplan.controller.policies import RUNNER, resolve

CASES = Path(__file__).parents[3] / "controller/tests/link/service-configs"


@pytest.fixture(autouse=True)
def _keep_grpc_verbosity(monkeypatch):
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")


def run(*arguments, stdin=None):
    app = typer.Typer()
    app.command()(lint)
    return CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)


@pytest.mark.parametrize(
    ("case", "flags", "phrases"),
    [
        ("go-spelling", [], ["can wait for ever", "Apply included", "Only Go reads"]),
        ("misspelt-key", [], ["gRPC ignores the key waitForRedy. Did you mean waitForReady?"]),
        ("wrong-service", ["--service", RUNNER.name], ["matches nothing", RUNNER.name]),
    ],
)
def test_a_hazard_exits_1_with_a_correction_that_exits_0(case, flags, phrases):
    result = run(CASES / f"{case}.json", *flags)
    assert result.exit_code == 1
    report, corrected = result.stdout.split("Corrected service config:")
    assert all(phrase in " ".join(report.split()) for phrase in phrases)
    assert run("-", *flags, stdin=corrected).exit_code == 0
    resolve("hardened", corrected)


def test_a_bounded_config_passes_with_a_note_on_keepalive():
    result = run(CASES / "bounded.json")
    assert result.exit_code == 0
    assert "also need keepalive" in result.stdout


def test_another_service_is_a_hazard_only_if_the_service_is_named():
    assert run(CASES / "wrong-service.json").exit_code == 0


def test_json_gives_each_finding_a_code_and_a_line():
    report = json.loads(run(CASES / "go-spelling.json", "--json").stdout)
    assert report["ok"] is False
    found = {(finding["code"], finding["line"]) for finding in report["findings"]}
    assert {("waits-for-ever", None), ("unsafe-retry", None), ("spelling", 6)} <= found
    assert run("-", stdin=json.dumps(report["corrected"])).exit_code == 0


@pytest.mark.parametrize("name", ["incident", "fail-fast", "keepalive"])
def test_a_policy_file_is_judged_whole(name):
    result = run("-", stdin=resolve(name).to_yaml())
    assert result.exit_code == 1
    assert "There is no deadline" in result.stdout
    assert run("-", stdin=result.stdout.split("Corrected policy:")[1]).exit_code == 0


def test_hardened_has_no_finding():
    report = json.loads(run("-", "--json", stdin=resolve("hardened").to_yaml()).stdout)
    assert (report["kind"], report["findings"]) == ("policy", [])


def test_grpcio_judges_the_settings_that_lint_does_not_model():
    assert run("-", stdin="loadBalancingPolicy: round_robin").exit_code == 0
    assert run("-", stdin="loadBalancingPolicy: best").exit_code == 1


@pytest.mark.parametrize("text", ["", "hello", "[1]", '{"methodConfig": [}', "a: [b", b"\xff"])
def test_unreadable_input_is_a_usage_error_with_line_and_column(text):
    with pytest.raises(UsageError, match=r"stdin, line 1, column \d+"):
        run("-", stdin=text)
