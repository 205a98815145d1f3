"""A target file's steps, their short form, and the points that follow from them. No cluster."""

import pytest

from midplan.base.errors import UsageError
from midplan.testbed.experiment import Experiment
from midplan.testbed.external import load_target
from midplan.testbed.external.file import read_target_file
from midplan.testbed.workload.signs import Objects

RESOURCE = "{apiVersion: v1, kind: ConfigMap, metadata: {name: demo}}"
OTHER = RESOURCE.replace("demo", "other")
SHORT = f"resource: {RESOURCE}\ndone: condition=Ready\n"
CREATE = f"steps:\n- {{create: {RESOURCE}, done: condition=Ready}}\n"
PATCH = "- {patch: {data: {size: 2}}, done: condition=Ready}\n"
WORKERS = "workers: app=worker\nbusy: {log: working}\n"


@pytest.fixture
def write(tmp_path):
    def write(text, version=2):
        (path := tmp_path / "mine.yaml").write_text(f"version: {version}\n{text}")
        return path

    return write


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (SHORT, "create delete"),
        (CREATE, "create delete"),
        (f"{SHORT}steps:\n{PATCH}{PATCH}", "create patch patch-3 delete"),
        (f"{CREATE}- {{delete: configmap/demo}}", "create delete"),
        (f"{CREATE}- {{delete: deploy/web, done: create}}", "create delete-2 delete"),
        (f"{CREATE}- {{name: b, create: {OTHER}, done: create}}", "create b delete-b delete"),
        (f"{SHORT}trigger: {{after: create, patch: {{a: 1}}}}", "create trigger delete"),
    ],
)
def test_every_workload_ends_by_deleting_what_it_made(write, text, names):
    steps = read_target_file(write(text)).workload.steps
    assert [step.name for step in steps] == names.split()
    assert (steps[-1].action, steps[-1].subject) == ("delete", steps[0].subject)


def test_a_resource_that_is_made_again_is_deleted_again(write):
    text = f"{CREATE}- {{delete: configmap/demo}}\n- {{create: {RESOURCE}, done: create}}"
    steps = read_target_file(write(text)).workload.steps
    assert [step.action for step in steps] == ["create", "delete"] * 2


def test_a_step_keeps_the_types_of_its_patch_and_may_name_any_object(write):
    text = f"{CREATE}- {{patch: {{spec: {{size: 2}}}}, object: deploy/web, done: create}}"
    step = read_target_file(write(text)).workload.steps[1]
    assert (step.patch, step.subject) == ({"spec": {"size": 2}}, Objects("deploy", "web"))


@pytest.mark.parametrize(
    ("text", "points"),
    [
        (f"{WORKERS}{CREATE}{PATCH}", "busy before-patch during-patch before-delete during-delete"),
        (f"workers: a\n{SHORT}trigger: {{after: create, patch: {{a: 1}}}}", "idle before-delete"),
        (SHORT, "busy before-delete"),
    ],
)
def test_each_step_has_its_points(write, text, points):
    assert [point.name for point in load_target(write(text)).points] == points.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"steps:\n{PATCH}", r"line 3: steps\[0\]: nothing has been created yet"),
        (f"{CREATE}- {{patch: {{a: 1}}}}", r"line 4: steps\[1\]: needs done"),
        (f"{CREATE}- {{done: create}}", "give exactly one of: create, patch, delete"),
        (f"{CREATE}- {{delete: a/b, name: Scale up}}", "name: must be up to 40"),
        (f"{CREATE}- {{delete: web}}", "must be KIND/NAME"),
        (f"{CREATE}- {{delete: a/b, object: a/b}}", "object goes with patch"),
        (f"{CREATE}- {{name: delete, patch: {{}}, done: create}}", "another step is named delete"),
        (f"{CREATE}- {{pacth: {{}}}}", r"Did you mean patch\?"),
        (f"{CREATE}{PATCH * 50}", "over 50 steps"),
        (f"{CREATE}trigger: {{after: create, patch: {{}}}}", "Move it under steps"),
        (f"{CREATE}done: create", "resource: is missing"),
        (f"{SHORT}busy: {{log: working}}", "workers: is missing, and busy needs it"),
        (f"{SHORT}workers: a\nbusy: {{wait: create, until: a}}", "until goes with log"),
        (f"{SHORT}check: Ready", "line 4: check: must say what to wait for.*Or give a command"),
    ],
)
def test_a_mistake_is_refused_with_its_line(write, text, message):
    with pytest.raises(UsageError, match=message):
        load_target(write(text))


def test_the_files_check_follows_its_last_step_before_the_deletion(write):
    steps = read_target_file(write(f"{CREATE}{PATCH}check: [test, 010]")).workload.steps
    assert [step.check and step.check[-1] for step in steps] == [None, "010", None]


@pytest.mark.parametrize("check", ["jsonpath={.a}", "{field: a}", "{wait: 'jsonpath={.a}'}"])
def test_a_check_takes_a_sign_in_any_spelling(write, check):
    sign = read_target_file(write(f"{SHORT}check: {check}")).workload.steps[0].check
    assert (sign.holds([{"a": 1}]), sign.holds([{}])) == (True, False)


def test_version_1_differs_only_in_its_defaults(write):
    old = write(WORKERS + SHORT, version=1)
    workload, fault = read_target_file(old).workload, Experiment(load_target(old)).fault
    new = read_target_file(write(f"{WORKERS}{SHORT}sibling: false")).workload
    assert (workload.busy, workload.sibling, fault.name) == (new.busy, False, "kill")
    assert workload.steps == new.steps
