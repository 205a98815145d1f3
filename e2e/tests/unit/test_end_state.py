"""How settled objects are recorded, and how they are compared with those of unharmed runs."""

import base64
import json
from types import SimpleNamespace

import pytest
from histories import at, history, timeline

from midplan.kube import Listing, Resource
from midplan.testbed.history.entries import SeenObject
from midplan.testbed.trial.objects import EndStates
from midplan.testbed.verdict.judge import judge


def seen(title, owner="", **fields):
    kind, name = title.split("/")
    fields = {path.replace("_", "."): value for path, value in fields.items()}
    return SeenObject(kind=kind, name=name, owner=owner, fields=fields)


def run(fault, objects, story="", check="", **more):
    hit = "" if fault == "none" else f"hit: {story}"
    settled = at(5, "settled", objects=objects, check=check)
    entries = [*timeline(f"step:create {hit} ready"), settled, at(6, "finished")]
    return history(entries, fault, **more)


def compared(found, *usual, **more):
    return judge(run("controller-kill", found, **more), [run("none", each) for each in usual])


RESULT = seen("ConfigMap/result", data_rows="3")
FEWER = seen("ConfigMap/result", data_rows="2")
OLD = SeenObject(kind="Secret", name="ca")


def pod(name, phase="Running"):
    return seen(f"Pod/{name}", "Task", status_phase=phase)


@pytest.mark.parametrize(
    ("found", "first", "second", "words"),
    [
        ([RESULT], [RESULT], [RESULT], ""),
        ([], [RESULT], [RESULT], "ConfigMap/result is missing"),
        ([RESULT], [], [], "ConfigMap/result is left"),
        ([FEWER], [RESULT], [RESULT], "ConfigMap/result has data.rows 2, and unharmed 3"),
        ([seen("ConfigMap/result")], [RESULT], [RESULT], "has data.rows unset"),
        ([seen("ConfigMap/result", data_rows="1")], [RESULT], [FEWER], ""),
        ([], [RESULT], [], ""),
        ([pod("c")], [pod("a")], [pod("b")], ""),
        ([pod("c"), pod("d")], [pod("a")], [pod("b")], "Pod/d is left"),
        ([], [pod("a")], [pod("b")], "Pod/a is missing"),
        ([], [pod("a", "Succeeded")], [pod("b", "Succeeded")], ""),
        ([OLD], [], [], ""),
        ([seen("Secret/ca", data_key="#1")], [OLD], [OLD], ""),
        (*([seen("ConfigMap/a", **{f"data_{key}": "1"})] for key in "xyz"), ""),
    ],
)
def test_what_differs_from_both_unharmed_runs_is_shown(found, first, second, words):
    outcome = compared(found, first, second)
    assert outcome.verdict == ("unsafe" if words else "survived"), outcome
    assert words in str(outcome)


def test_a_status_is_shown_and_fails_nothing():
    usual = [seen("Task/demo", status_retries="0")]
    outcome = compared([seen("Task/demo", status_retries="1")], usual, usual)
    assert outcome.passed
    assert "Task/demo has status.retries 1, and unharmed 0" in str(outcome)


@pytest.mark.parametrize(
    ("mask", "passed"),
    [
        *(
            (mask, True)
            for mask in ("configmap", "ConfigMap/res*", "configmap data", "* data.rows")
        ),
        *((mask, False) for mask in ("secret", "configmap/other", "configmap data.row")),
    ],
)
def test_a_file_can_mask_more(mask, passed):
    assert compared([FEWER], [RESULT], [RESULT], mask=(mask,)).passed == passed


def test_leftover_pods_allows_pods_alone():
    assert compared([pod("a")], [], [], allow=("leftover-pods",)).passed
    assert not compared([RESULT], [], [], allow=("leftover-pods",)).passed


def test_the_fields_of_an_object_that_the_testbed_edited_are_not_compared():
    assert compared([FEWER], [RESULT], [RESULT], story="edited").passed
    assert not compared([], [RESULT], [RESULT], story="edited").passed
    assert not compared([FEWER], [RESULT], [RESULT], story="nudged").passed


def test_a_check_that_fails_blames_the_fault_only_if_it_passes_without():
    failing = run("none", [], check="2 rows")
    assert judge(failing).verdict == "inconclusive"
    assert judge(run("kill", [], check="2 rows"), [failing]).verdict == "inconclusive"
    assert "Broke check_passes" in str(compared([], [], [], check="2 rows"))


def made(kind, name, *owners, deleting=False, **body):
    references = [{"kind": each.split("/")[0], "uid": each} for each in owners]
    metadata = {"name": name, "namespace": "ns-1", "uid": f"{kind}/{name}"}
    metadata |= {"ownerReferences": references, "deletionTimestamp": deleting and "now"}
    return {"kind": kind, "metadata": metadata, "status": {}} | body


def look(*objects):
    return states_of(objects).look()


def states_of(objects):
    async def listing(resource, selection):
        return Listing([each for each in objects if each["kind"] == resource.kind], "")

    kube = SimpleNamespace(list=listing)
    sandbox = SimpleNamespace(kube=kube, namespace="ns-1", workers=list)
    kinds = [Resource("v1", kind, "") for kind in {"Task", *(each["kind"] for each in objects)}]
    return EndStates(sandbox, kinds)


async def test_what_kubernetes_keeps_or_is_about_to_remove_is_left_out():
    held = made("Pod", "held", deleting=True, status={"phase": "Failed"})
    held["metadata"]["finalizers"] = ["example.dev/keep"]
    found = await look(
        made("Job", "job"),
        made("Pod", "failed-try", "Job/job", status={"phase": "Failed"}),
        made("Pod", "still-trying", "Job/job", status={"phase": "Running"}),
        made("Pod", "replica", "ReplicaSet/set"),
        made("Pod", "going", deleting=True),
        held,
        made("Secret", "of-going", "Pod/going"),
        made("ConfigMap", "orphan", "Task/gone"),
        made("ConfigMap", "of-orphan", "ConfigMap/orphan"),
        made("ConfigMap", "finalizing", "Task/gone", deleting=True),
        made("ConfigMap", "owns-itself", "ConfigMap/owns-itself"),
        made("ConfigMap", "of-a-node", "Node/one"),
    )
    names = [each.name for each in found]
    assert names == ["finalizing", "of-a-node", "owns-itself", "job", "held", "still-trying"]


async def test_no_secret_is_recorded_and_a_change_to_one_still_shows():
    def objects(password):
        return (
            made("Secret", "db", data={"password": base64.b64encode(password.encode()).decode()}),
            made("ConfigMap", "copy", data={"url": f"db://me:{password}@ns-1", "rows": "3"}),
            made("Task", "demo", spec={"token": "canary", "size": 2}, status={"note": password}),
        )

    one, same, other = [await look(*objects(word)) for word in ("hunter2", "hunter2", "hunter3")]
    text = json.dumps([each.model_dump() for each in one])
    assert not any(word in text for word in ("hunter2", "aHVudGVyMg", "canary"))
    assert (one[0].fields["data.rows"], one[2].fields["spec.size"]) == ("3", "2")
    assert one == same
    assert all(a != b for a, b in zip(one, other, strict=True))


async def test_times_and_the_namespace_do_not_tell_runs_apart():
    data = {"at": "2031-01-02T03:04:05Z", "epoch": "1925089445.5", "host": "db.ns-1.svc"}
    (found,) = await look(made("ConfigMap", "ns-1-notes", data=data))
    assert found.name == "$(NAMESPACE)-notes"
    assert list(found.fields.values()) == ["TIME", "TIME", "db.$(NAMESPACE).svc"]


async def test_a_secret_stays_hidden_once_it_has_been_deleted():
    password = base64.b64encode(b"pw-ns-1").decode()
    objects = [
        made("Secret", "db", data={"a": password}),
        made("ConfigMap", "c", data={"a": "pw-ns-1"}),
    ]
    states = states_of(objects)
    await states.look()
    del objects[0]
    assert "pw-" not in str(await states.look())
    assert states.redact("psql: bad password pw-ns-1") == "psql: bad password [secret]"
