"""Each way of interrupting a run. A verdict of recovered or survived means that nothing leaked."""

import asyncio
import json
import signal
import time

import pytest

from midplan.kube import Resource
from midplan.kube.models import timestamp
from midplan.kube.resources import LEASES, NODES, PODS, SECRETS, Key
from midplan.testbed.reference import Reference
from midplan.testbed.rig import Setup, open_rig
from midplan.testbed.timers import Timers

pytestmark = pytest.mark.asyncio(loop_scope="session")


def effects(outcome):
    visits = [e.data for e in outcome.entries("visit") if e.data["gate"] == "apply"]
    return [visit["outcome"] for visit in visits if visit["outcome"] != "open"]


def events(outcome):
    return [entry.data["reason"] for entry in outcome.entries("event")]


def lease_held_by(lock_id, who, operation, created):
    info = {
        "ID": lock_id,
        "Who": who,
        "Operation": operation,
        "Created": timestamp(created, micro=True),
    }
    return {"app.terraform.io/lock-info": json.dumps(info)}, {"holderIdentity": lock_id}


@pytest.mark.heavy
async def test_a_runner_that_dies_at_any_point_is_replaced(midplan_experiment):
    calls = {"upload": "Upload", "init": "Init", "drift": "Plan", "after-apply": "Apply"}
    runs = [midplan_experiment(Reference("hardened"), "kill", at) for at in calls]
    for call, outcome in zip(calls.values(), await asyncio.gather(*runs), strict=True):
        assert outcome.verdict == "recovered", outcome
        assert f"during {call}" in outcome.entries("failed")[0].text
        assert effects(outcome) == ["answered"]


async def test_an_apply_outlives_its_controller_and_its_link(midplan_experiment):
    target = Reference("hardened", timers=Timers(deadline=120))
    runs = [
        midplan_experiment(target, fault, "apply") for fault in ("controller-kill", "partition")
    ]
    for outcome in await asyncio.gather(*runs):
        assert outcome.verdict == "survived", outcome
        assert outcome.entries("failed"), "the first call must have ended"
        assert effects(outcome) == ["answered"]


async def test_only_a_killed_apply_warns_that_state_may_be_missing(midplan_experiment):
    target = Reference("hardened", timers=Timers(grace_period=60))  # ample time to save state
    deleted, killed = await asyncio.gather(
        *(midplan_experiment(target, fault, "apply") for fault in ("delete", "kill"))
    )
    for outcome in deleted, killed:
        assert outcome.verdict == "recovered", outcome
        assert effects(outcome) == ["hung-up", "answered"]
    assert "saved its state" in deleted.entries("failed")[0].text
    assert not {"ApplyInterrupted", "LockReleased"} & set(events(deleted))
    assert (
        "1 added, 0 changed, 1 destroyed" in deleted.entries("status")[-1].text
    )  # it was in state
    assert {"ApplyInterrupted", "LockReleased"} <= set(events(killed))
    assert any("missing from state" in entry.text for entry in killed.entries("event"))
    assert "1 added, 0 changed, 0 destroyed" in killed.entries("status")[-1].text


async def test_a_controller_rollout_mid_apply_reattaches(rig):
    hold = rig.witness.hold("rollout", "apply")
    await rig.create("rollout")
    await rig.reached(hold)
    old = await rig.leader()
    await rig.kube.delete(PODS, old.key)

    async def reattached():
        leader = await rig.leader()
        return leader.uid != old.uid and [w["call"] for w in await rig.workers(leader)] == ["Apply"]

    await rig.stage.eventually("the new leader to re-attach", reattached)
    hold.release()
    assert (await rig.ready("rollout")).status.applies == 1
    assert rig.witness.effects("rollout") == ["answered"]
    assert await rig.leaks("rollout") == []


@pytest.mark.spare_node
async def test_an_apply_on_a_silent_node_keeps_its_lock_until_the_node_is_fenced(rig):
    async with rig.cluster.spare_node() as node:
        spare = "midplan.dev/spare"
        there = {
            "nodeSelector": {spare: node.name},
            "tolerations": [{"key": spare, "operator": "Exists"}],
        }
        hold = rig.witness.hold("silent", "apply")
        await rig.create("silent", runnerPodTemplate={"spec": there})
        await rig.reached(hold)
        pod, lock = await rig.runner("silent"), await rig.lock("silent")
        await node.silence()
        await rig.kube.delete(PODS, pod.key, grace=0)
        await rig.edit("silent", runnerPodTemplate=None)
        assert node.name in await rig.reason("silent", "WaitingForRunnerToStop")

        await asyncio.sleep(rig.timers.grace_period + 2 * rig.timers.fencing_delay)
        await rig.handled("silent")
        assert hold.holding
        assert (await rig.lock("silent"), rig.runners("silent")) == (lock, [])

        await node.power_off()
        taint = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}
        add_taint = [{"op": "add", "path": "/spec/taints/-", "value": taint}]
        await rig.kube.patch(NODES, Key("", node.name), add_taint)
        await rig.ready("silent")
    assert "out of service" in (await rig.event("silent", "ApplyInterrupted"))["message"]
    assert rig.witness.effects("silent") == ["hung-up", "answered"]
    assert await rig.leaks("silent") == []


async def test_a_dead_plans_lock_is_released_even_if_no_run_follows(rig):
    hold = rig.witness.hold("shelved", "plan")
    await rig.create("shelved")
    await rig.reached(hold)
    await rig.edit("shelved", suspend=True)
    assert await rig.lock("shelved")
    await rig.cluster.signal(await rig.runner("shelved"), signal.SIGKILL)
    await rig.reason("shelved", "Suspended")
    assert await rig.leaks("shelved") == []


async def test_an_apply_that_never_arrived_does_not_begin_once_the_spec_has_changed(rig):
    chaos = {"env": [{"name": "MIDPLAN_CHAOS", "value": "Apply:unavailable*6"}]}
    await rig.create("unsent", runnerPodTemplate={"spec": chaos})
    await rig.reason("unsent", "RunnerLost")
    await rig.edit("unsent", suspend=True)
    await rig.reason("unsent", "Suspended")
    assert rig.witness.effects("unsent") == []
    assert await rig.leaks("unsent") == []


async def test_a_kept_runner_is_reused_and_replaced_once_dead(rig):
    async def run_again():
        token = await rig.nudge("kept")
        tf = await rig.until(
            "kept", lambda t: t.ready and t.status.last_handled_reconcile_at == token
        )
        return tf.status.kept_runner

    await rig.create("kept", alwaysCleanupRunnerPod=False)
    await rig.ready("kept")
    first = await rig.runner("kept")
    assert await run_again() == first.metadata.name
    await rig.cluster.signal(first, signal.SIGKILL)
    assert await run_again() not in (None, first.metadata.name)
    await rig.edit("kept", alwaysCleanupRunnerPod=True)
    assert await run_again() is None
    assert await rig.leaks("kept") == []


async def test_anothers_lock_is_named_and_released_only_on_request(rig):
    await rig.create("locked")
    await rig.ready("locked")
    notes, spec = lease_held_by("their-id", "ops@laptop", "OperationTypePlan", time.time() - 86400)
    patch = {"metadata": {"annotations": notes}, "spec": spec}
    await rig.kube.patch(LEASES, rig.key("lock-tfstate-default-locked"), patch)
    await rig.edit("locked", tfstate={"forceUnlock": "yes", "lockIdentifier": "another-id"})

    message = await rig.reason("locked", "StateLocked")
    assert all(part in message for part in ("ops@laptop", "their-id", "forceUnlock"))
    tf = await rig.until("locked", lambda tf: tf.status.reconciliation_failures >= 2)
    assert tf.status.condition("StateLocked").status == "True"
    assert (await rig.lock("locked")).id == "their-id"

    await rig.edit("locked", tfstate={"lockIdentifier": "their-id"})
    assert (await rig.ready("locked")).status.condition("StateLocked") is None
    assert await rig.leaks("locked") == []


@pytest.mark.parametrize("workspace", ["default", "other"])
async def test_the_lock_of_a_first_init_that_died_is_released(rig, workspace):
    """That lock lasts milliseconds, so the test takes it in the held Init's name."""
    name = f"init-{workspace}"
    hold = rig.witness.hold(name, "init")
    await rig.create(name, rig.witness.module(name, init_gate=True), workspace=workspace)
    await rig.reached(hold)
    (record,) = (await rig.until(name, lambda tf: tf.status.calls)).status.calls
    notes, spec = lease_held_by("init-id", record.lock_owner, "init", record.since + 0.001)
    metadata = rig.key(f"lock-tfstate-default-{name}")._asdict() | {"annotations": notes}
    await rig.kube.apply(LEASES, {"metadata": metadata, "spec": spec})
    await rig.kube.delete(SECRETS, rig.key(f"tfstate-default-{name}"))
    await rig.cluster.signal(await rig.runner(name), signal.SIGKILL)
    await rig.ready(name)
    assert "init-id" in (await rig.event(name, "LockReleased"))["message"]
    assert await rig.leaks(name) == []


async def test_the_lock_rule_holds_on_the_http_back_end(rig, http_backend):
    async with http_backend() as backend:
        hold = rig.witness.hold("http", "plan")
        await rig.create("http", backendConfig=backend.config)
        await rig.reached(hold)
        dead = backend.lock
        await rig.cluster.signal(await rig.runner("http"), signal.SIGKILL)
        await rig.ready("http")
        assert dead["ID"] in (await rig.event("http", "LockReleased"))["message"]
        assert (backend.lock, rig.witness.effects("http")) == (None, ["answered"])

        # The same owner and operation, but no record of ours vouches for it.
        backend.lock = theirs = dead | {"ID": "theirs", "Created": timestamp(time.time())}
        await rig.nudge("http")
        assert "theirs" in await rig.reason("http", "StateLocked")
        assert backend.lock == theirs
        await rig.edit("http", suspend=True)
        await rig.reason("http", "Suspended")
    assert await rig.leaks("http") == []


async def test_state_that_cannot_be_written_keeps_its_pod_until_it_is_pushed(rig, http_backend):
    async with http_backend() as backend:
        hold = rig.witness.hold("unsaved", "apply")
        await rig.create("unsaved", backendConfig=backend.config)
        await rig.reached(hold)
        pod, backend.refuse_writes = await rig.runner("unsaved"), True
        hold.release()
        assert "errored.tfstate" in await rig.reason("unsaved", "StateNotSaved")
        assert backend.refused
        assert b"terraform_data" not in (backend.state or b"")
        assert (await rig.runner("unsaved")).uid == pod.uid

        backend.refuse_writes = False
        await rig.ready("unsaved")
        assert b"terraform_data" in backend.state
        assert (backend.lock, rig.witness.effects("unsaved")) == (None, ["answered"])
    assert await rig.leaks("unsaved") == []


async def test_a_runner_that_never_starts_fails_with_the_real_reason(midplan_stage):
    quotas = Resource("v1", "ResourceQuota", "resourcequotas")
    chaos = {"env": [{"name": "MIDPLAN_CHAOS", "value": "Plan:exit"}]}
    chaos["env"].append({"name": "MIDPLAN_ALLOW_CHAOS", "value": "true"})
    cases = {
        "image": ({"runnerPodTemplate": {"spec": {"image": "localhost/none:1"}}}, "Image"),
        "account": ({"serviceAccountName": "nobody"}, 'serviceaccount "nobody" not found'),
        "chaos": ({"runnerPodTemplate": {"spec": chaos}}, "exited with code 2"),
    }
    setup = Setup(variables={"MIDPLAN_ALLOW_CHAOS": "false"})
    async with open_rig(midplan_stage, "never", setup) as rig:
        for name, (spec, _) in cases.items():
            await rig.create(name, retryInterval="1h", **spec)
        for name, (_, reason) in cases.items():
            assert reason in await rig.reason(name, "RunnerNotStarted")

        async def enforced():
            return (await rig.kube.get(quotas, rig.key("none"))).get("status", {}).get("used")

        await rig.put(quotas, "none", spec={"hard": {"pods": "0"}})
        await midplan_stage.eventually("the quota", enforced)
        await rig.create("quota", retryInterval="1h")
        assert "exceeded quota" in await rig.reason("quota", "RunnerNotStarted")
        assert [tf.status.reconciliation_failures for tf in rig.terraforms.values()] == [1] * 4
        assert await rig.leaks(*cases, "quota") == []


async def test_a_runner_that_fits_no_node_fails_at_the_start_timeout(midplan_stage):
    setup = Setup(variables={"MIDPLAN_RUNNER_START_TIMEOUT": f"{8 * midplan_stage.scale:g}s"})
    async with open_rig(midplan_stage, "nowhere", setup) as rig:
        nowhere = {"spec": {"nodeSelector": {"a": "b"}}}
        await rig.create("nowhere", retryInterval="1h", runnerPodTemplate=nowhere)
        assert "Unschedulable" in await rig.reason("nowhere", "RunnerNotStarted")
        assert (await rig.until("nowhere", bool)).status.reconciliation_failures == 1
        assert await rig.leaks("nowhere") == []


async def test_a_runner_that_keeps_dying_is_retried_with_backoff(rig):
    chaos = {"env": [{"name": "MIDPLAN_CHAOS", "value": "Upload:exit"}]}
    await rig.create("dying", runnerPodTemplate={"spec": chaos}, retryInterval="1h")
    rests = {}

    def note(change):
        if change.new and change.key.name == "dying":
            rests.setdefault(change.new.status.reconciliation_failures, change.new.status.rest)

    rig.terraforms.on_change(note)
    await rig.until("dying", lambda tf: tf.status.reconciliation_failures >= 3)
    assert [rests[failures] is not None for failures in (1, 2, 3)] == [False, False, True]
    await rig.edit("dying", runnerPodTemplate=None)
    assert (await rig.ready("dying")).status.reconciliation_failures == 0
    assert await rig.leaks("dying") == []


async def test_spec_timeout_ends_a_run_and_frees_its_lock(rig):
    holds = {f"slow-{gate}": rig.witness.hold(f"slow-{gate}", gate) for gate in ("plan", "apply")}
    for name in holds:
        await rig.create(name, timeout=f"{15 * rig.stage.scale:g}s")
    for name, hold in holds.items():
        await rig.reached(hold)
        await rig.reason(name, "TimedOut")
        await rig.edit(name, timeout=None)
    for name, hold in holds.items():
        await rig.ready(name)
        assert hold.visit.outcome == "hung-up"
    assert await rig.leaks(*holds) == []
