"""The incident: a runner dies mid-Plan."""

import asyncio
import json
import signal

import pytest

from midplan.chaos.faults import Fault
from midplan.chaos.victim import Missed
from midplan.controller import policies
from midplan.kube.resources import PODS
from midplan.testbed.reference import Reference
from midplan.testbed.reference.sandbox import Setup, open_reference

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.mark.core
@pytest.mark.parametrize(
    ("policy", "codes"),
    [("fail-fast", ["(UNAVAILABLE)"]), ("hardened", ["(UNAVAILABLE)", "(POD_WATCH)"])],
)
async def test_a_runner_killed_mid_plan_fails_fast_and_is_requeued(
    midplan_experiment, policy, codes
):
    outcome = await midplan_experiment(Reference(policy), "kill", "plan")
    assert outcome.verdict == "recovered", outcome

    (injected,) = outcome.entries("injected")
    before = {e.kind: e for e in outcome.history.timeline if e.t <= injected.t}
    assert (before["visit"].data["gate"], before["visit"].data["outcome"]) == ("plan", "open")
    assert before["lock"].data["operation"] == "OperationTypePlan"
    assert before["call"].data["call"] == "Plan"

    (failed,) = outcome.entries("failed")
    assert failed.data["reason"] == "RunnerLost"
    assert any(f"during Plan {code}" in failed.text for code in codes)
    assert len(outcome.entries("requeued")) == 1

    victim, replacement = dict.fromkeys(e.data["uid"] for e in outcome.entries("pod"))
    assert victim == before["aimed"].data["uid"]
    assert "running" in [
        e.data["state"] for e in outcome.entries("pod") if e.data["uid"] == replacement
    ]

    assert "LockReleased" in [e.data["reason"] for e in outcome.entries("event")]
    assert outcome.entries("lock")[-1].text == "free"
    assert outcome.entries("ready", "not-ready")[-1].kind == "ready"
    effects = [e.data["outcome"] for e in outcome.entries("visit") if e.data["gate"] == "apply"]
    assert effects == ["open", "answered"]
    assert len({e.data["started"] for e in outcome.entries("metrics")}) == 1


@pytest.mark.core
@pytest.mark.heavy
async def test_each_missing_guard_wedges(midplan_experiment, monkeypatch):
    incident, fail_fast = Reference("incident"), Reference("fail-fast")
    retry = {"MaxAttempts": 4, "InitialBackoff": ".01s", "MaxBackoff": ".01s"}
    retry |= {"BackoffMultiplier": 1.0, "RetryableStatusCodes": ["UNAVAILABLE"]}
    entry = {"name": [{"service": "midplan.proto.v1.Runner"}], "waitForReady": True}
    config = json.dumps({"methodConfig": [entry | {"retryPolicy": retry}]})
    monkeypatch.setenv("MIDPLAN_SERVICE_CONFIG", config)
    go_spelling = Reference("fail-fast")
    monkeypatch.setenv("MIDPLAN_WAIT_FOR_READY", "false")
    flipped = Reference("fail-fast")

    *wedges, cured = await asyncio.gather(
        midplan_experiment(incident, "kill", "plan"),
        midplan_experiment(incident, "force-delete", "upload"),
        midplan_experiment(go_spelling, "kill", "plan"),
        midplan_experiment(fail_fast, "freeze", "plan"),
        midplan_experiment(flipped, "kill", "plan"),
    )
    assert [outcome.verdict for outcome in wedges] == ["wedged"] * 4
    calls = [outcome.entries("call")[-1].data for outcome in wedges]
    assert [call["call"] for call in calls] == ["Plan", "Upload", "Plan", "Plan"]
    assert [call["channel"] == "READY" for call in calls] == [False, False, False, True]
    for outcome in wedges:
        last = outcome.entries("metrics")[-1].data
        assert last["longest"] > outcome.history.bound
        assert last["depth"] == 1
    assert cured.verdict == "recovered"


async def test_a_fault_that_misses_is_inconclusive(midplan_experiment):
    class Dud(Fault):
        name = "dud"

        async def inject(self, victim):
            await victim.cluster.signal(victim.pod, signal.SIGCONT)
            if await victim.cluster.process_state(victim.pod) != "gone":
                raise Missed("the runner lives")
            yield "the runner is gone"

    outcome = await midplan_experiment(Reference("hardened"), Dud())
    assert outcome.verdict == "inconclusive"
    assert "the runner lives" in outcome.why[0]


async def test_deleting_the_leader_pod_cures_a_wedge(midplan_stage):
    async with open_reference(
        midplan_stage, "cure", Setup(policies.resolve("incident"), replicas=2)
    ) as sandbox:
        leader, hold = await sandbox.leader(), sandbox.witness.hold("wedged", "plan")
        await sandbox.create("wedged")
        await sandbox.reached(hold)
        gauge = "midplan_longest_disconnected_call_seconds"
        assert (await sandbox.metrics(leader))[gauge] == 0
        await sandbox.cluster.signal(await sandbox.runner("wedged"), signal.SIGKILL)

        async def parked():
            return (await sandbox.metrics(leader))[gauge] > 1

        await midplan_stage.eventually("the call to be parked", parked)
        await sandbox.create("sibling")
        await sandbox.ready("sibling")
        assert "Plan" in [worker["call"] for worker in await sandbox.reconciles(leader)]

        await sandbox.kube.delete(PODS, leader.key)
        await sandbox.ready("wedged")
        assert (await sandbox.leader()).uid != leader.uid
        assert sandbox.witness.effects("wedged") == ["answered"]
        assert await sandbox.leaks("wedged", "sibling") == []
