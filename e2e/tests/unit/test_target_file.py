"""Reading a target file, and which faults it admits. No cluster."""

import asyncio
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from midplan.base.errors import UsageError
from midplan.chaos.faults import CHOICES
from midplan.cli.main import app
from midplan.cluster.local.cluster import LocalCluster
from midplan.kube import Pod
from midplan.testbed.external import load_target
from midplan.testbed.external.commands import in_folder
from midplan.testbed.external.file import read_target_file
from midplan.testbed.external.file.signs import SignKeys, selects
from midplan.testbed.external.shared import Shared, access
from midplan.testbed.workload.objects import moved

EXAMPLE = Path(__file__).parents[3] / "examples/kopf-operator"
GOOD = """\
version: 2
command: [python, main.py]
resource: {apiVersion: v1, kind: ConfigMap, metadata: {name: demo}}
workers: app=worker
busy: {log: working}
done: {condition: Ready}
"""


@pytest.fixture
def write(tmp_path):
    def write(old="", new="", **files):
        assert old in GOOD
        for name, text in files.items():
            (tmp_path / f"{name}.yaml").write_text(text)
        (path := tmp_path / "target.yaml").write_text(GOOD.replace(old, new) if old else GOOD + new)
        return path

    return write


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("workers:", "wrokers:", r"line 4: wrokers: unknown key. Did you mean workers\?"),
        ("{log:", "{logs:", r"line 5: busy.logs: unknown key. Did you mean log\?"),
        ("version: 2", "version: 3", "line 1: version: must be 1 or 2"),
        ("[python, main.py]", "python main.py", "line 2: command: must be a list of words"),
        ("app=worker", "app!=operator", "line 4: workers: must be labels"),
        ("app=worker", "''", "line 4: workers: must be labels"),
        ("{log: working}", "{log: a, field: b}", "line 5: busy: give exactly one of"),
        ("{condition: Ready}", "{field: 'status.a[0]'}", "line 6: done.field: must be keys"),
        ("done: {condition: Ready}\n", "", "done: is missing"),
        ("{name: demo}", "{}", "line 3: resource: metadata.name is missing"),
        ("", "bound: 30", "line 7: bound: '30' is not a duration"),
        ("", "manifests: [nowhere.yaml]", r"line 7: manifests\[0\]: cannot read .*nowhere.yaml"),
        ("command: [python, main.py]", "metrics: {port: 80}", "line 2: metrics: an installed"),
    ],
)
def test_a_mistake_is_refused_with_its_line(write, old, new, message):
    load_target(write())
    with pytest.raises(UsageError, match=message):
        load_target(write(old, new))


@pytest.mark.parametrize("text", ["1.10", "no", "010", "1_000", "2024-01-01", "null", "12:30"])
def test_text_stays_text(write, text):
    assert read_target_file(write("working", text)).keys.busy.log == text
    assert read_target_file(write("main.py", text)).keys.command == ["python", text]


def test_named_files_are_beside_the_target_and_may_hold_several_objects(write):
    one = "{apiVersion: v1, kind: ConfigMap, metadata: {name: %s}, data: {a: 2024-01-01, b: =}}\n"
    inline = GOOD.splitlines()[2]
    files = {"many": f"---\n{one % 'a'}---\n# nothing\n---\n{one % 'b'}", "one": one % "c"}
    file = read_target_file(write(inline, "resource: one.yaml\nmanifests: many.yaml", **files))
    assert [each["metadata"]["name"] for each in [*file.manifests, file.resource]] == list("abc")
    assert file.resource["data"] == {"a": "2024-01-01", "b": "="}
    with pytest.raises(UsageError, match="has 2 objects"):
        read_target_file(write(inline, "resource: many.yaml"))
    with pytest.raises(UsageError, match=r"bad.yaml, line 3: must be a Kubernetes object"):
        read_target_file(write("", "manifests: bad.yaml", bad=f"{one % 'a'}---\nresources: []"))


def test_a_command_runs_in_the_files_folder_under_our_python(tmp_path):
    (folder := tmp_path / "a b $HOME").mkdir()
    (folder / "main.py").write_text("import sys; print(sys.executable, sys.argv[1])")
    printed = subprocess.check_output(in_folder(["python", "main.py", "$0; *"], folder), text=True)
    assert printed == f"{sys.executable} $0; *\n"


def test_only_the_manifests_own_accounts_move():
    subjects = [{"kind": "ServiceAccount", "name": n, "namespace": "old"} for n in ("op", "other")]
    binding = moved({"kind": "RoleBinding", "metadata": {}, "subjects": subjects}, "new", ["op"])
    assert [subject["namespace"] for subject in binding["subjects"]] == ["new", "old"]


def test_the_examples_differ_in_one_line_and_import_nothing_of_ours():
    for suffix in ("py", "yaml"):
        broken, fixed = ((EXAMPLE / f"{n}.{suffix}").read_text() for n in ("broken", "fixed"))
        assert sum(a != b for a, b in zip(broken.split("\n"), fixed.split("\n"), strict=True)) == 1
    for source in set(EXAMPLE.glob("*.py")) - set(EXAMPLE.glob("test_*.py")):
        assert "midplan" not in source.read_text().replace("example.midplan.dev", "")


@pytest.mark.parametrize(
    ("keys", "holds", "fails"),
    [
        ({"field": "status.a"}, {"a": "x"}, {"a": ""}),
        ({"field": ".status.a", "equals": "1.10"}, {"a": "1.10"}, {"a": "1.1"}),
        ({"field": "status.a", "equals": "False"}, {"a": False}, {}),
        ({"field": "status.a.b/c", "equals": "0"}, {"a.b/c": 0}, {"a": 0}),
        (
            {"condition": "Ready"},
            {"conditions": [{"type": "Ready", "status": "True"}]},
            {"conditions": [{"type": "Ready", "status": "False"}, {"type": "A", "status": "True"}]},
        ),
    ],
)
def test_signs(keys, holds, fails):
    assert SignKeys(**keys).sign().holds([{"status": holds}])
    assert not SignKeys(**keys).sign().holds([{"status": fails}])


def test_a_selector_needs_every_term():
    labelled = Pod.model_validate({"metadata": {"name": "a", "labels": {"a": "1", "b.io/c": "2"}}})
    assert selects("a = 1, b.io/c", labelled)
    assert not any(selects(selector, labelled) for selector in ("a=2", "a=", "a=1,d"))


def test_faults_that_cannot_be_aimed_are_skipped_by_name(write):
    def skipped(target):
        lacks = target.lacks(LocalCluster.__new__(LocalCluster))
        return [name for name, fault in CHOICES.items() if name in fault.why_unavailable(lacks)]

    always = {"hang", "blip", "slow-start", "slow-plan"}
    assert set(skipped(load_target(write()))) == always
    installed = load_target(write("command: [python, main.py]\n", ""))
    assert set(skipped(installed)) == always | {"partition", "controller-kill"}
    no_workers = load_target(write("workers: app=worker\nbusy: {log: working}\n", ""))
    assert set(CHOICES) - set(skipped(no_workers)) == {"none", "controller-kill"}


async def test_a_command_is_refused_on_any_cluster_but_the_local_one(write):
    trial = SimpleNamespace(stage=SimpleNamespace(cluster=None))
    with pytest.raises(UsageError, match="line 2: command: runs only on the local cluster"):
        await load_target(write()).deploy(trial).__aenter__()


def test_a_condition_by_either_spelling_does_not_accept_an_older_generation():
    def ready(seen):
        condition = {"type": "Ready", "status": "True", "observedGeneration": seen}
        return [{"metadata": {"generation": 2}, "status": {"conditions": [condition]}}]

    sign = SignKeys(condition="Ready").sign()
    assert (sign.holds(ready(2)), sign.holds(ready(1))) == (True, False)


@pytest.mark.parametrize("command", ["run", "matrix"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--context a", "--context needs --target"),
        ("--target FILE --policy hardened", "--policy is for midplan's own"),
        ("--target FILE --at apply", "Choose from: busy"),
        ("--target FILE --context a --cluster kind", "Keep one"),
        ("--target FILE --context Prod", "no context 'Prod'.*Did you mean prod"),
        ("--target FILE --context=", "no context ''"),
    ],
)
def test_flags_that_cannot_work_are_refused(write, monkeypatch, command, words, message):
    path = write(kube="contexts: [{name: prod}]\ncurrent-context: prod")
    monkeypatch.setenv("KUBECONFIG", str(path.with_name("kube.yaml")))
    monkeypatch.setattr("midplan.base.logs.configure_logs", lambda level: None)
    words = [str(path) if word == "FILE" else word for word in words.split()]
    with pytest.raises(UsageError, match=message):
        CliRunner().invoke(app, [command, *words], catch_exceptions=False)


@pytest.mark.parametrize(
    ("exclusive", "definitions", "together"),
    [(False, {"a": 1, "b": 2}, True), (False, {"a": 2}, False), (True, {}, False)],
)
async def test_experiments_that_would_clash_take_turns(exclusive, definitions, together):
    shared = Shared()

    async def second():
        async with shared.hold(definitions | {"cluster": access(exclusive=exclusive)}):
            pass

    async with shared.hold({"a": 1, "cluster": access(exclusive=False)}):
        task = asyncio.create_task(second())
        await asyncio.sleep(0)
        assert task.done() == together
    await asyncio.wait_for(task, 10)


def test_a_file_allows_only_what_it_names_and_reports_say_so(write):
    assert read_target_file(write()).keys.allow == []
    assert read_target_file(write("", "allow: Skipped-Work")).keys.allow == ["skipped-work"]
    allowing = load_target(write("", "allow: [leftover-pods]"))
    (added,) = set(allowing.not_checked) - set(load_target(write()).not_checked)
    assert "leftover-pods" in added
    with pytest.raises(UsageError, match=r"line 7: allow\[0\]: .*Did you mean leftover-pods\?"):
        load_target(write("", "allow: [leftover-pod]"))


def test_a_single_run_says_that_a_missing_deadline_would_not_show(write):
    assert any("no deadline" in check for check in load_target(write()).not_checked)
