import pytest

from midplan.controller.janitor.reconciler import LONGEST_PAUSE, MAX_OWNERS, OwnerBackoff
from midplan.controller.janitor.rules import (
    STUCK_REASONS,
    Action,
    Decision,
    Wait,
    decide,
    diagnose,
    suspect,
)
from midplan.kube import Node, Pod
from midplan.kube.models import timestamp

NOW, GRACE = 1_000_000.0, 300.0
CLAIM = {"persistentVolumeClaim": {"claimName": "data"}}
VAULT = {"vault.hashicorp.com/agent-inject": "true"}


def pod(
    phase="Failed",
    *,
    age=GRACE,
    deleted=None,
    owner="ReplicaSet",
    controller=True,
    on="n1",
    volumes=(),
    init=(),
    main=(),
    **metadata,
):
    owners = [{"kind": owner, "name": "o", "uid": "o", "controller": controller}] if owner else []
    metadata |= {
        "name": "p",
        "ownerReferences": owners,
        "creationTimestamp": timestamp(NOW - age),
        "deletionTimestamp": None if deleted is None else timestamp(NOW - deleted),
    }
    status = {"phase": phase, "initContainerStatuses": init, "containerStatuses": main}
    spec = {"nodeName": on, "volumes": volumes}
    return Pod.model_validate({"metadata": metadata, "spec": spec, "status": status})


def node(ready="True", taint=None, **metadata):
    return Node.model_validate(
        {
            "metadata": {"name": "n1"} | metadata,
            "spec": {"taints": [{"key": f"node.kubernetes.io/{taint}"}] if taint else []},
            "status": {"conditions": [{"type": "Ready", "status": ready}] if ready else []},
        }
    )


def waiting(reason, name="app", message=""):
    return {"name": name, "state": {"waiting": {"reason": reason, "message": message}}}


def running(seconds, name="vault-agent-init"):
    return {"name": name, "state": {"running": {"startedAt": timestamp(NOW - seconds)}}}


def stuck(**changes):
    return pod("Pending", main=[waiting("ImagePullBackOff")], **changes)


def vault(seconds=GRACE, phase="Pending", name="vault-agent-init", annotations=VAULT):
    return pod(phase, age=9999, init=[running(seconds, name)], annotations=annotations)


PODS = {
    "failed": (pod("Failed"), Action.DELETE),
    "unknown": (pod("Unknown"), Action.DELETE),
    "pending": (pod("Pending"), None),
    "running": (pod("Running"), None),
    "succeeded": (pod("Succeeded"), None),
    **{
        f"owned by a {kind}": (pod(owner=kind), Action.DELETE)
        for kind in ("StatefulSet", "DaemonSet", "Job", "Terraform")
    },
    "bare": (pod(owner=None), None),
    "static": (pod(owner="Node"), None),
    "owned by another operator": (pod(owner="Workflow"), None),
    "owned but not controlled": (pod(controller=False), None),
    "never scheduled": (pod(on=""), None),
    "young": (pod(age=GRACE - 1), Wait(1)),
    "with a claim, not yet deleted": (pod(volumes=[CLAIM]), Action.DELETE),
    "just deleted": (pod(age=9999, deleted=GRACE - 1), Wait(1)),
    "within its termination grace": (pod(deleted=-30), Wait(GRACE + 30)),
    "overdue": (pod(deleted=GRACE), Action.FORCE_DELETE),
    "overdue and unknown": (pod("Unknown", deleted=GRACE), Action.FORCE_DELETE),
    "overdue with scratch": (pod(deleted=GRACE, volumes=[{"emptyDir": {}}]), Action.FORCE_DELETE),
    "overdue with a claim": (
        pod(deleted=GRACE, volumes=[{"emptyDir": {}}, CLAIM]),
        Action.REFUSE_FORCE_DELETE,
    ),
    "overdue with an ephemeral volume": (
        pod(deleted=GRACE, volumes=[{"ephemeral": {}}]),
        Action.REFUSE_FORCE_DELETE,
    ),
    "overdue but running": (pod("Running", deleted=9999), None),
    "overdue and bare": (pod(deleted=GRACE, owner=None), None),
    **{
        reason: (pod("Pending", main=[waiting(reason)]), Action.RECYCLE)
        for reason in sorted(STUCK_REASONS)
    },
    "crash looping": (pod("Running", main=[waiting("CrashLoopBackOff")]), Action.RECYCLE),
    "stuck in init": (pod("Pending", init=[waiting("CrashLoopBackOff")]), Action.RECYCLE),
    "still being created": (pod("Pending", main=[waiting("ContainerCreating")]), None),
    "stuck and young": (stuck(age=100), Wait(200)),
    "stuck and bare": (stuck(owner=None), None),
    "stuck and already deleted": (stuck(deleted=9999), None),
    "stuck with a claim": (stuck(volumes=[CLAIM]), Action.RECYCLE),
    "vault": (vault(), Action.RECYCLE),
    "vault, started lately in an old pod": (vault(10), Wait(290)),
    "vault, not annotated": (vault(annotations={}), None),
    "vault, switched off": (vault(annotations=dict.fromkeys(VAULT, "false")), None),
    "vault, another init container": (vault(name="migrate"), None),
    "vault, past Pending": (vault(phase="Running"), None),
}
UNAVAILABLE = {
    "gone": None,
    "not ready": node("False"),
    "silent": node("Unknown"),
    "yet to report": node(None),
    "being deleted": node(deletionTimestamp=timestamp(NOW)),
    "out of service": node(taint="out-of-service"),
}


@pytest.mark.parametrize("case", PODS)
def test_on_an_available_node(case):
    subject, expected = PODS[case]
    decision = decide(subject, node(), NOW, GRACE)
    assert (decision.action if isinstance(decision, Decision) else decision) == expected


@pytest.mark.parametrize("case", UNAVAILABLE)
def test_nothing_is_touched_on_an_unavailable_node(case):
    decisions = {decide(subject, UNAVAILABLE[case], NOW, GRACE) for subject, _ in PODS.values()}
    assert decisions == {None}


def test_a_cordoned_node_is_available():
    assert decide(pod(), node(taint="unschedulable"), NOW, GRACE).action is Action.DELETE


def test_a_wait_ends_in_a_decision():
    for subject, expected in PODS.values():
        if isinstance(expected, Wait):
            assert isinstance(decide(subject, node(), NOW + expected.seconds, GRACE), Decision)


def test_the_event_filter_drops_healthy_pods_and_none_that_needs_work():
    assert all(suspect(subject) for subject, expected in PODS.values() if expected)
    assert not any(suspect(PODS[case][0]) for case in ("pending", "running", "succeeded", "bare"))


def test_the_reason_names_the_node_and_the_phase():
    message = decide(pod("Unknown"), node(), NOW, GRACE).message
    assert message == "StaleControllerPodOnReadyNode:n1:Unknown"


def test_a_force_delete_names_the_finalizers_that_will_outlast_it():
    held = pod(deleted=GRACE, finalizers=["example.com/hold"])
    assert "example.com/hold" in decide(held, node(), NOW, GRACE).message


def test_init_containers_are_diagnosed_first():
    init = [waiting("InvalidImageName", "fetch", "bad reference")]
    found = diagnose(stuck(init=init), NOW, GRACE)
    assert found.reason == "InvalidImageName"
    assert found.message == "init container fetch is waiting: bad reference"


def test_a_stuck_vault_init_has_its_own_reason():
    assert diagnose(vault(), NOW, GRACE).reason == "VaultInitStuck"


def test_the_stuck_reasons_can_be_replaced():
    reasons = frozenset({"ContainerCreating"})
    assert diagnose(stuck(), NOW, GRACE, reasons) is None
    assert diagnose(PODS["still being created"][0], NOW, GRACE, reasons).reason in reasons


def test_with_no_grace_a_diagnosis_is_immediate_even_if_our_clock_is_behind():
    assert diagnose(stuck(age=-5), NOW, 0).reason == "ImagePullBackOff"
    assert diagnose(stuck(age=-5), NOW, 1) is None


def test_the_backoff_doubles_up_to_a_limit_and_starts_over_after_a_quiet_spell():
    backoff, now, pauses = OwnerBackoff(first=600), NOW, []
    for _ in range(5):
        backoff.start("a", now)
        pauses.append(backoff.remaining("a", now))
        now += pauses[-1]
    assert pauses == [600, 1200, 2400, 3600, 3600]
    assert backoff.remaining("a", now) == backoff.remaining("b", NOW) == 0
    backoff.start("a", now + LONGEST_PAUSE)
    assert backoff.remaining("a", now + LONGEST_PAUSE) == 600


def test_the_backoff_forgets_the_least_recent_owner_first():
    backoff = OwnerBackoff(first=600)
    for owner in ("again", "once", "again", *map(str, range(MAX_OWNERS - 1))):
        backoff.start(owner, NOW)
    assert backoff.remaining("0", NOW)
    assert backoff.remaining("again", NOW)
    assert not backoff.remaining("once", NOW)
