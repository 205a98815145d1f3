"""Which container, which replica and which controller's series are the operator's."""

import pytest

from midplan.base.errors import MidplanError
from midplan.kube import Pod
from midplan.testbed.external.containers import DEFAULT_CONTAINER, doubt_about_main, with_main_first
from midplan.testbed.external.file.keys import Metrics
from midplan.testbed.external.leader import holds
from midplan.testbed.external.metrics import sample_of
from midplan.testbed.stage.pods import failed_to_start

SERIES = """\
controller_runtime_reconcile_errors_total{controller="backup"} 1
controller_runtime_reconcile_errors_total{controller="housekeeping"} 40
workqueue_longest_running_processor_seconds{name="backup"} 2
workqueue_longest_running_processor_seconds{controller="housekeeping",name="housekeeping"} 900
"""


def a_pod(*containers, default=None):
    annotations = {DEFAULT_CONTAINER: default} if default else {}
    metadata = {"name": "op-1", "namespace": "ns", "annotations": annotations}
    status = {"containerStatuses": [{"name": name} for name in containers]}
    return Pod.model_validate({"metadata": metadata, "status": status})


@pytest.mark.parametrize(
    ("pod", "named", "main"),
    [
        (a_pod("only"), None, "only"),
        (a_pod("istio-proxy", "manager", default="manager"), None, "manager"),
        (a_pod("a", "b", "c", default="b"), "c", "c"),
    ],
)
def test_the_file_or_the_annotation_names_the_container(pod, named, main):
    assert with_main_first(pod, named).status.container_statuses[0].name == main
    assert doubt_about_main(pod, named) == ""


@pytest.mark.parametrize(
    ("default", "named", "doubt"),
    [
        (None, None, "container: NAME"),
        ("gone", None, "container: NAME"),
        (None, "manger", "manager"),
    ],
)
def test_a_container_is_never_guessed(default, named, doubt):
    assert doubt in doubt_about_main(a_pod("istio-proxy", "manager", default=default), named)


@pytest.mark.parametrize(
    ("holder", "held"),
    [
        ("op-1", True),
        ("op-1_9f3c", True),
        ("op-1-external", True),
        ("op-10_9f3c", False),
        ("", False),
    ],
)
def test_a_lease_names_its_holders_pod(holder, held):
    lease = {"metadata": {"name": "lock", "namespace": "ns"}, "spec": {"holderIdentity": holder}}
    assert holds(a_pod(), lease) == held


@pytest.mark.parametrize(
    ("kind", "controller", "expected"),
    [("Backup", None, (1, 2)), ("Backup", "housekeeping", (40, 900)), ("Other", None, (41, 900))],
)
def test_each_controllers_series_are_kept_apart(kind, controller, expected):
    sample = sample_of(SERIES, Metrics(port=1, controller=controller), kind)
    assert (sample.errors, sample.longest) == expected


def test_with_no_key_only_the_gauge_is_read_and_other_pages_are_passed_over():
    assert sample_of(f"<html>\n{SERIES}", None, "Backup").longest == 2
    assert sample_of("<html>", None, "Backup") is None


def test_a_misspelt_controller_is_an_error():
    with pytest.raises(MidplanError, match=r"no controller bakup.*backup"):
        sample_of(SERIES, Metrics(port=1, controller="bakup"), "Backup")


@pytest.mark.parametrize(("reason", "excused"), [("StartError", True), ("Error", False)])
def test_a_container_that_the_runtime_failed_to_start_has_not_exited(reason, excused):
    status = {"name": "op", "restartCount": 1, "lastState": {"terminated": {"reason": reason}}}
    pod = {"metadata": {"name": "op"}, "status": {"containerStatuses": [status]}}
    assert failed_to_start(Pod.model_validate(pod)) == excused
