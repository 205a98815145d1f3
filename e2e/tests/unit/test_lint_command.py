import json
import os
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from midplan.base.errors import UsageError
from midplan.cli.lint import lint
from midplan.controller.policies import RUNNER, resolve

CASES = Path(__file__).parents[3] / "controller/tests/lint/service-configs"
GO_CLIENT = Path(__file__).parents[3] / "examples/go/client.go"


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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"methodConfig": [],\n}', "JSON allows no comma"),
        ('{"methodConfig": [] # none\n}', "line 1, column 21: JSON has no comments"),
        ("{\"loadBalancingPolicy\": 'round_robin'}", "not valid JSON"),
    ],
)
def test_json_that_only_yaml_would_take_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        run("-", stdin=text)


def test_the_go_example_passes():
    result = run(GO_CLIENT)
    assert result.exit_code == 0
    assert "both accept the service config at line" in result.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_go_file_reads_the_same_however_it_was_saved(encoding, newline):
    text = GO_CLIENT.read_text().replace('"waitForReady": false', '"waitForReady": true')
    line = text[: text.index('"waitForReady"')].count("\n") + 1
    result = run("-", "--json", stdin=text.replace("\n", newline).encode(encoding))
    assert result.exit_code == 1
    report = json.loads(result.stdout)
    hazards = [(f["code"], f["line"]) for f in report["findings"] if f["severity"] == "hazard"]
    assert hazards == [("waits-for-ever", line)]
    assert report["configs"][0]["corrected"] == report["corrected"]
    assert run("-", stdin=json.dumps(report["corrected"])).exit_code == 0


def test_a_go_file_is_held_to_grpc_go_unless_a_client_is_named(tmp_path):
    path = tmp_path / "snippet.GO"
    path.write_text('grpc.WithDefaultServiceConfig(`{"LoadBalancingPolicy": "round_robin"}`)\n')
    assert run(path).exit_code == 0
    result = run(path, "--client", "core")
    assert result.exit_code == 1
    assert "Corrected service config for line 1:" in result.stdout


@pytest.mark.parametrize(
    ("throttling", "accepting", "headline"),
    [
        ('"maxTokens": "10", "tokenRatio": 0.1', "core", "grpc-go rejects it"),
        ('"maxTokens": 10.5, "tokenRatio": 0.1', "go", "gRPC core (Python, C++) rejects it"),
        ('"maxTokens": 10, "tokenRatio": 1e-1', "go", "gRPC core (Python, C++) rejects it"),
    ],
)
def test_what_one_client_rejects_passes_only_for_the_other(throttling, accepting, headline):
    text = f'{{"methodConfig": [], "retryThrottling": {{{throttling}}}}}'
    result = run("-", stdin=text)
    assert result.exit_code == 1
    assert result.stdout.splitlines()[1].startswith(headline)
    assert run("-", stdin=result.stdout.split("Corrected service config:")[1]).exit_code == 0
    assert json.loads(run("-", "--json", stdin=text).stdout)["accepted_by"] == [accepting]
    passing = [c for c in ("core", "go") if run("-", "--client", c, stdin=text).exit_code == 0]
    assert passing == [accepting]


def test_a_policy_is_held_to_python_alone():
    text = resolve("hardened").to_yaml().replace("maxAttempts: 4", "maxAttempts: '4'")
    result = run("-", stdin=text)
    assert result.exit_code == 0
    assert "grpc-go rejects" in " ".join(result.stdout.split())


@pytest.mark.parametrize("flags", [[], ["--service", "shop.Cart", "--method", "Plan"]])
def test_a_misspelt_deadline_is_a_hazard_and_its_correction_keeps_the_time(flags):
    result = run("-", "--json", *flags, stdin="podWatch: true\ndeadlines: {Plann: 3h}")
    assert result.exit_code == 1
    report = json.loads(result.stdout)
    first = report["findings"][0]
    assert (first["code"], first["line"]) == ("matches-nothing", 2)
    assert "Did you mean Plan?" in first["message"]
    assert report["corrected"]["deadlines"]["Plan"] == "3h"


def test_lint_says_when_it_cannot_check_the_deadlines():
    result = run("-", "--service", "shop.Cart", stdin="deadlines: {Gte: 1s}")
    assert result.exit_code == 0
    assert "methods of shop.Cart are not known" in " ".join(result.stdout.split())


def test_naming_the_methods_does_not_vouch_for_retrying_them():
    text = (CASES / "go-spelling.json").read_text().replace(RUNNER.name, "shop.Cart")
    result = run("-", "--json", "--service", "shop.Cart", "--method", "Pay", stdin=text)
    assert "unsafe-retry" in {finding["code"] for finding in json.loads(result.stdout)["findings"]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "Get"], "needs --service"),
        (["--service", "a.B", "--method", "Get,Put"], "one method's name"),
        (["--client", "cor"], "Did you mean core"),
        (["--client", "go"], "only Python reads"),
    ],
)
def test_a_bad_flag_is_a_usage_error(flags, message):
    with pytest.raises(UsageError, match=message):
        run("-", *flags, stdin="podWatch: true")


def go(statement, header=""):
    return f'{header}package p\nimport "google.golang.org/grpc"\nfunc f() {{\n{statement}\n}}\n'


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def test_a_call_whose_deadline_is_out_of_sight_passes_and_is_not_called_safe():
    source = go("c.Up(ctx, req, grpc.WaitForReady(true))")
    result = run("-", stdin=source)
    assert result.exit_code == 0
    assert result.stdout.startswith("stdin: found 0 dials and 0 hazards, but could not check 1")
    assert "unseen  line 4: Up is called with" in result.stdout
    assert json.loads(run("-", "--json", stdin=source).stdout)["unseen"] == 1


def test_a_harmless_config_does_not_clear_its_dial():
    config = '`{"loadBalancingConfig": [{"round_robin": {}}]}`'
    result = run("-", stdin=go(f"grpc.NewClient(a, grpc.WithDefaultServiceConfig({config}))"))
    assert result.exit_code == 1
    assert "line 4: This dial sets no keepalive" in result.stdout


def test_go_with_nothing_to_check_does_not_pass(tmp_path):
    write(tmp_path, {"a.go": go("serve()"), "a_test.go": go("grpc.Dial(a)")})
    with pytest.raises(UsageError, match="has no grpc-go dial"):
        run(tmp_path / "a.go")
    with pytest.raises(UsageError, match=r"read 1 Go file, and skipped 1 _test\.go file"):
        run(tmp_path)


def test_a_folder_is_linted_whole_and_what_was_skipped_is_counted(tmp_path):
    dial, mark = go("grpc.NewClient(a)"), "// Code generated by a tool. DO NOT EDIT.\n"
    skipped = ["vendor/a.go", "b/testdata/a.go", ".cache/a.go", "a_test.go"]
    write(tmp_path, dict.fromkeys(["a.go", *skipped], dial))
    write(tmp_path, {"b/c/generator.go": dial + mark, "b/other.go": "package b", "notes.txt": dial})
    write(tmp_path, {"a.pb.go": f"\ufeff{mark}{dial}".replace("\n", "\r\n")})
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.go")
    result = run(tmp_path, "--json")
    assert result.exit_code == 1
    report = json.loads(result.stdout)
    dials = [{"file": str(tmp_path / name), "line": 4} for name in ("a.go", "b/c/generator.go")]
    assert report["dials"] == dials
    assert [{"file": f["file"], "line": f["line"]} for f in report["findings"]] == dials
    assert (report["kind"], report["ok"], report["read"]) == ("Go folder", False, 3)
    kinds = ["vendor folder", "testdata folder", "hidden folder", "_test.go file", "generated file"]
    assert report["skipped"] == dict.fromkeys([*kinds, "symbolic link", "special file"], 1)
    text = " ".join(run(tmp_path).stdout.split())
    assert all(f"1 {kind}" in text for kind in kinds)
    assert run(tmp_path / "vendor").exit_code == run(tmp_path / "a.pb.go").exit_code == 1


@pytest.mark.parametrize("content", [b"package p // \xff", b" " * (2**20 + 1)], ids=["bad", "big"])
def test_a_file_that_cannot_be_read_fails_the_folder_and_hides_no_other(tmp_path, content):
    write(tmp_path, {"a.go": content, "b.go": go("grpc.Dial(a, grpc.WithKeepaliveParams(p))")})
    result = run(tmp_path, "--json")
    assert result.exit_code == 1
    assert [f["code"] for f in json.loads(result.stdout)["findings"]] == ["unresolved", "note"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 1), ("MAX_MIB", 0)])
def test_a_folder_over_a_limit_is_refused(tmp_path, monkeypatch, limit, value):
    write(tmp_path, dict.fromkeys(["a.go", "b.go"], go("grpc.Dial(a)")))
    monkeypatch.setattr(f"midplan.lint.go_folder.{limit}", value)
    with pytest.raises(UsageError, match="Lint a folder inside it"):
        run(tmp_path)
