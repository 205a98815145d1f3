"""Version 2 of the target file: its keys, its signs, its schema and the examples. No cluster."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from midplan.base.errors import UsageError
from midplan.testbed.experiment import Experiment
from midplan.testbed.experiment.matrix import cells
from midplan.testbed.external import load_target
from midplan.testbed.external.file import read_target_file
from midplan.testbed.external.file.keys import Keys, json_schema
from midplan.testbed.workload.objects import patched, reverse_patch
from midplan.testbed.workload.signs import Objects, parse_sign

ROOT = Path(__file__).parents[3]
REAL = sorted(ROOT.glob("examples/targets/*/target.yaml"))
GOOD = """\
version: 2
install: {helm: chart, values: {replicas: 1, debug: true}}
resource: {apiVersion: v1, kind: ConfigMap, metadata: {name: demo}}
workers: app=worker
busy: {log: working}
done: condition=Ready
"""
TRIGGER = "trigger: {after: create, patch: {spec: {size: 2}}}\n"


@pytest.fixture
def write(tmp_path):
    def write(old="", new=""):
        assert old in GOOD
        (path := tmp_path / "target.yaml").write_text(GOOD.replace(old, new) if old else GOOD + new)
        return path

    return write


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("helm: chart,", "helms: chart,", r"install.helms: unknown key. Did you mean helm\?"),
        ("helm: chart,", "kustomize: a,", "line 2: .*values goes with helm"),
        ("helm: chart,", "helm: a, manifests: b,", "give exactly one of"),
        ("condition=Ready", "Ready", "line 6: done: must say what to wait for"),
        ("condition=Ready", "pod --for=delete", "must say which pod"),
        ("condition=Ready", "-n a --for=delete", "must name a kind"),
        ("condition=Ready", "pod/a pod/b --for=delete", "more than one object"),
        ("condition=Ready", "pod/a --for=delete --timeout=5s", "Remove --timeout"),
        ("condition=Ready", "--for=phase=Done", "cannot wait for 'phase=Done'"),
        ("condition=Ready", "jsonpath={..phase}=Done", "cannot read the JSONPath"),
        ("condition=Ready", "jsonpath={.a}='Done", "line 6: done: No closing quotation"),
        ("busy: {log: working}\n", "", "busy: is missing. Add it, or a trigger"),
        ("", "trigger: {after: create}", "line 7: trigger: give exactly one of: patch, create"),
        ("", "trigger: {after: create, create: {kind: A}}", "trigger.create: must be a Kube"),
        ("", "hang: {exec: touch /a}", "line 7: hang.exec: must be a list of words"),
        ("", "setup: [nowhere.yaml]", r"line 7: setup\[0\]: cannot read"),
        ("", "images: {a: {target: b}}", "go with build"),
        ("", "command: [a]", "install starts the operator already"),
        ("", "namespace: a\nconcurrent: true", "cannot overlap"),
        ("", "pprof: 6060\nconcurrent: true", "line 7: pprof: would also show the other"),
        ("app=worker", "{selector: a, namespace: b}\nconcurrent: true", "each other's workers"),
    ],
)
def test_a_mistake_is_refused_with_its_line(write, old, new, message):
    load_target(write())
    with pytest.raises(UsageError, match=message):
        load_target(write(old, new))


def test_values_and_patches_keep_their_types_and_text_stays_text(write):
    keys = read_target_file(write("", f"{TRIGGER}hang: {{exec: [sleep, 010]}}")).keys
    assert keys.install[0].values == [{"replicas": 1, "debug": True}]
    assert keys.trigger.patch == {"spec": {"size": 2}}
    assert keys.hang.exec == ["sleep", "010"]
    versioned = read_target_file(write("helm: chart", "helm: chart, version: 1.10")).keys
    assert versioned.install[0].version == "1.10"


def test_the_points_are_those_that_the_file_describes(write):
    busy, both = load_target(write()), load_target(write("", TRIGGER))
    both.label = "both"
    found = cells([busy, both], ["kill"], ["busy", "idle"])
    assert [(e.target, e.point.name) for e in found] == [
        (busy, "busy"),
        (both, "busy"),
        (both, "idle"),
    ]
    assert Experiment(load_target(write("busy: {log: working}\n", TRIGGER))).point.name == "idle"


def test_its_default_fault_is_the_incident_and_giving_up_passes_only_if_allowed(write):
    assert Experiment(load_target(write())).fault.name == "vanish"
    assert not cells([load_target(write())], ["kill"], ["busy"])[0].expected
    assert (
        "gave-up"
        in cells([load_target(write("", "allow: gave-up"))], ["kill"], ["busy"])[0].expected
    )


@pytest.mark.parametrize(
    ("text", "objects"),
    [
        ("condition=Ready", Objects()),
        ("kubectl wait --for condition=Ready deploy web -n a", Objects("deploy", "web", "", "a")),
        ("pod -l 'a in (b, c)' --for=delete", Objects("pod", labels="a in (b, c)")),
        ("pods --all --namespace=a --for=create", Objects("pods", namespace="a")),
    ],
)
def test_a_sign_names_its_objects_as_kubectl_does(text, objects):
    assert parse_sign(text).objects == objects


def test_a_condition_of_an_older_generation_does_not_hold():
    def holds(**status):
        return parse_sign("condition=ready").holds(
            [{"metadata": {"generation": 2}, "status": status}]
        )

    ready = {"type": "Ready", "status": "True"}
    assert holds(conditions=[ready])
    assert holds(conditions=[ready | {"observedGeneration": 2}], observedGeneration=1)
    assert not holds(conditions=[ready | {"observedGeneration": 1}])
    assert not holds(conditions=[ready], observedGeneration=1)


@seed(1)
@settings(max_examples=300, deadline=None)
@given(st.text("{}[]().?@=!*'\"\\ a1-", max_size=16))
def test_any_sign_is_refused_or_can_be_tried(text):
    try:
        holds = parse_sign(f"jsonpath={text}").holds([{"a": [{"a": 1}, None], "1": {}}])
    except ValueError:
        return
    assert holds in (True, False)


def test_every_for_must_hold_and_values_are_trimmed():
    found = [{"a": " 1\n", "b": 2}]
    assert parse_sign("--for=jsonpath={.a}=1 --for jsonpath={.b}=' 2'").holds(found)
    assert not parse_sign("--for=jsonpath={.a}=0 --for=jsonpath={.b}=2").holds(found)


@pytest.mark.parametrize(
    ("text", "error"), [("{.a[*]}=1", "2 values"), ("{.a[*]}", "2 values"), ("{.a}=1", "a list")]
)
def test_a_path_that_kubectl_cannot_compare_is_an_error(text, error):
    with pytest.raises(ValueError, match=error):
        parse_sign(f"jsonpath={text}").holds([{"a": [1, 1]}])


VALUES = st.recursive(
    st.integers(0, 2), lambda inner: st.dictionaries(st.sampled_from("ab"), inner)
)


@seed(1)
@settings(max_examples=200, deadline=None)
@given(
    st.dictionaries(st.sampled_from("ab"), VALUES), st.dictionaries(st.sampled_from("ab"), VALUES)
)
def test_a_patch_can_be_undone(value, patch):
    assert patched(patched(value, patch), reverse_patch(value, patch)) == value


def test_the_schema_and_the_docs_are_current():
    saved = json.loads((ROOT / "docs/target.schema.json").read_text())
    assert saved == json_schema(), "run: midplan schema > docs/target.schema.json"
    page = (ROOT / "docs/target-files.md").read_text()
    assert [key for key in Keys.model_fields if f"| `{key}` |" not in page] == []


@pytest.mark.parametrize(
    "path", [*REAL, *(ROOT / f"examples/kopf-operator/{n}.yaml" for n in ("fixed", "deployed"))]
)
def test_the_examples_load_and_fit_the_schema_and_a_misspelt_key_does_not(path):
    assert load_target(path).name != "target"
    assert len(path.read_text().splitlines()) <= 40
    jsonschema.validate(keys := yaml.safe_load(path.read_text()), json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(keys | {"wrokers": "a"}, json_schema())
