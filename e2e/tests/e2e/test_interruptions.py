"""Each way of interrupting a run. A verdict of recovered or survived means that nothing leaked."""

import asyncio
import json
import signal
import time

import pytest
from quotas import enforce_quota
from terraforms import approve, event_about

from midplan.kube.models import timestamp
from midplan.kube.resources import LEASES, NODES, PODS, SECRETS, Key
from midplan.testbed.reference import Reference
from midplan.testbed.reference.sandbox import Setup, open_reference
from midplan.testbed.trial.timers import Timers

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


async def test_only_a_killed_apply_needs_approval_to_go_on(midplan_experiment):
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
    assert (len(deleted.entries("approved")), len(killed.entries("approved"))) == (0, 1)
    assert "1 added, 0 changed, 0 destroyed" in killed.entries("status")[-1].text


async def test_a_controller_rollout_mid_apply_reattaches(sandbox):
    hold = sandbox.witness.hold("rollout", "apply")
    await sandbox.create("rollout")
    await sandbox.reached(hold)
    old = await sandbox.leader()
    await sandbox.kube.delete(PODS, old.key)

    async def reattached():
        leader = await sandbox.leader()
        return leader.uid != old.uid and [w["call"] for w in await sandbox.reconciles(leader)] == [
            "Apply"
        ]

    await sandbox.stage.eventually("the new leader to re-attach", reattached)
    hold.release()
    assert (await sandbox.ready("rollout")).status.applies == 1
    assert sandbox.witness.effects("rollout") == ["answered"]
    assert await sandbox.leaks("rollout") == []


@pytest.mark.spare_node
async def test_an_apply_on_a_silent_node_keeps_its_lock_until_the_node_is_fenced(sandbox):
    async with sandbox.cluster.spare_node() as node:
        spare = "midplan.dev/spare"
        there = {
            "nodeSelector": {spare: node.name},
            "tolerations": [{"key": spare, "operator": "Exists"}],
        }
        hold = sandbox.witness.hold("silent", "apply")
        await sandbox.create("silent", runnerPodTemplate={"spec": there})
        await sandbox.reached(hold)
        pod, lock = await sandbox.runner("silent"), await sandbox.lock("silent")
        await node.silence()
        await sandbox.kube.delete(PODS, pod.key, grace=0)
        await sandbox.edit("silent", runnerPodTemplate=None)
        assert node.name in await sandbox.reason("silent", "WaitingForRunnerToStop")

        await asyncio.sleep(sandbox.timers.grace_period + 2 * sandbox.timers.fencing_delay)
        await sandbox.handled("silent")
        assert hold.holding
        assert (await sandbox.lock("silent"), sandbox.runners("silent")) == (lock, [])

        await node.power_off()
        taint = {"key": "node.kubernetes.io/out-of-service", "effect": "NoExecute"}
        add_taint = [{"op": "add", "path": "/spec/taints/-", "value": taint}]
        await sandbox.kube.patch(NODES, Key("", node.name), add_taint)
        await approve(sandbox, "silent")
        await sandbox.ready("silent")
    assert "out of service" in (await event_about(sandbox, "silent", "ApplyInterrupted"))["message"]
    assert sandbox.witness.effects("silent") == ["hung-up", "answered"]
    assert await sandbox.leaks("silent") == []


async def test_a_dead_plans_lock_is_released_even_if_no_run_follows(sandbox):
    hold = sandbox.witness.hold("shelved", "plan")
    await sandbox.create("shelved")
    await sandbox.reached(hold)
    await sandbox.edit("shelved", suspend=True)
    assert await sandbox.lock("shelved")
    await sandbox.cluster.signal(await sandbox.runner("shelved"), signal.SIGKILL)
    await sandbox.reason("shelved", "Suspended")
    assert await sandbox.leaks("shelved") == []


async def test_an_apply_that_never_arrived_does_not_begin_once_the_spec_has_changed(sandbox):
    chaos = {"env": [{"name": "MIDPLAN_CHAOS", "value": "Apply:unavailable*6"}]}
    await sandbox.create("unsent", runnerPodTemplate={"spec": chaos})
    await sandbox.reason("unsent", "RunnerLost")
    await sandbox.edit("unsent", suspend=True)
    await sandbox.reason("unsent", "Suspended")
    assert sandbox.witness.effects("unsent") == []
    assert await sandbox.leaks("unsent") == []


async def test_a_kept_runner_is_reused_and_replaced_once_dead(sandbox):
    async def run_again():
        token = await sandbox.nudge("kept")
        tf = await sandbox.until(
            "kept", lambda t: t.ready and t.status.last_handled_reconcile_at == token
        )
        return tf.status.kept_runner

    await sandbox.create("kept", alwaysCleanupRunnerPod=False)
    await sandbox.ready("kept")
    first = await sandbox.runner("kept")
    assert await run_again() == first.metadata.name
    await sandbox.cluster.signal(first, signal.SIGKILL)
    assert await run_again() not in (None, first.metadata.name)
    await sandbox.edit("kept", alwaysCleanupRunnerPod=True)
    assert await run_again() is None
    assert await sandbox.leaks("kept") == []


async def test_anothers_lock_is_named_and_released_only_on_request(sandbox):
    await sandbox.create("locked")
    await sandbox.ready("locked")
    notes, spec = lease_held_by("their-id", "ops@laptop", "OperationTypePlan", time.time() - 86400)
    patch = {"metadata": {"annotations": notes}, "spec": spec}
    await sandbox.kube.patch(LEASES, sandbox.key("lock-tfstate-default-locked"), patch)
    await sandbox.edit("locked", tfstate={"forceUnlock": "yes", "lockIdentifier": "another-id"})

    message = await sandbox.reason("locked", "StateLocked")
    assert all(part in message for part in ("ops@laptop", "their-id", "forceUnlock"))
    tf = await sandbox.until("locked", lambda tf: tf.status.reconciliation_failures >= 2)
    assert tf.status.condition("StateLocked").status == "True"
    assert (await sandbox.lock("locked")).id == "their-id"

    await sandbox.edit("locked", tfstate={"lockIdentifier": "their-id"})
    assert (await sandbox.ready("locked")).status.condition("StateLocked") is None
    assert await sandbox.leaks("locked") == []


@pytest.mark.parametrize("workspace", ["default", "other"])
async def test_the_lock_of_a_first_init_that_died_is_released(sandbox, workspace):
    """That lock lasts milliseconds, so the test takes it in the held Init's name."""
    name = f"init-{workspace}"
    hold = sandbox.witness.hold(name, "init")
    await sandbox.create(name, sandbox.witness.module(name, init_gate=True), workspace=workspace)
    await sandbox.reached(hold)
    (record,) = (await sandbox.until(name, lambda tf: tf.status.calls)).status.calls
    notes, spec = lease_held_by("init-id", record.lock_owner, "init", record.since + 0.001)
    metadata = sandbox.key(f"lock-tfstate-default-{name}")._asdict() | {"annotations": notes}
    await sandbox.kube.apply(LEASES, {"metadata": metadata, "spec": spec})
    await sandbox.kube.delete(SECRETS, sandbox.key(f"tfstate-default-{name}"))
    await sandbox.cluster.signal(await sandbox.runner(name), signal.SIGKILL)
    await sandbox.ready(name)
    assert "init-id" in (await event_about(sandbox, name, "LockReleased"))["message"]
    assert await sandbox.leaks(name) == []


async def test_the_lock_rule_holds_on_the_http_back_end(sandbox, http_backend):
    async with http_backend() as backend:
        hold = sandbox.witness.hold("http", "plan")
        await sandbox.create("http", backendConfig=backend.config)
        await sandbox.reached(hold)
        dead = backend.lock
        await sandbox.cluster.signal(await sandbox.runner("http"), signal.SIGKILL)
        await sandbox.ready("http")
        assert dead["ID"] in (await event_about(sandbox, "http", "LockReleased"))["message"]
        assert (backend.lock, sandbox.witness.effects("http")) == (None, ["answered"])

        # The same owner and operation, but no record of ours vouches for it.
        backend.lock = theirs = dead | {"ID": "theirs", "Created": timestamp(time.time())}
        await sandbox.nudge("http")
        assert "theirs" in await sandbox.reason("http", "StateLocked")
        assert backend.lock == theirs
        await sandbox.edit("http", suspend=True)
        await sandbox.reason("http", "Suspended")
    assert await sandbox.leaks("http") == []


async def test_state_that_cannot_be_written_keeps_its_pod_until_it_is_pushed(sandbox, http_backend):
    async with http_backend() as backend:
        hold = sandbox.witness.hold("unsaved", "apply")
        await sandbox.create("unsaved", backendConfig=backend.config)
        await sandbox.reached(hold)
        pod, backend.refuse_writes = await sandbox.runner("unsaved"), True
        hold.release()
        assert "errored.tfstate" in await sandbox.reason("unsaved", "StateNotSaved")
        assert backend.refused
        assert b"terraform_data" not in (backend.state or b"")
        assert (await sandbox.runner("unsaved")).uid == pod.uid

        backend.refuse_writes = False
        await sandbox.ready("unsaved")
        assert b"terraform_data" in backend.state
        assert (backend.lock, sandbox.witness.effects("unsaved")) == (None, ["answered"])
    assert await sandbox.leaks("unsaved") == []


async def test_a_runner_that_never_starts_fails_with_the_real_reason(midplan_stage):
    chaos = {"env": [{"name": "MIDPLAN_CHAOS", "value": "Plan:exit"}]}
    chaos["env"].append({"name": "MIDPLAN_ALLOW_CHAOS", "value": "true"})
    cases = {
        "image": ({"runnerPodTemplate": {"spec": {"image": "localhost/none:1"}}}, "Image"),
        "account": ({"serviceAccountName": "nobody"}, 'serviceaccount "nobody" not found'),
        "chaos": ({"runnerPodTemplate": {"spec": chaos}}, "exited with code 2"),
    }
    setup = Setup(variables={"MIDPLAN_ALLOW_CHAOS": "false"})
    async with open_reference(midplan_stage, "never", setup) as sandbox:
        for name, (spec, _) in cases.items():
            await sandbox.create(name, retryInterval="1h", **spec)
        for name, (_, reason) in cases.items():
            assert reason in await sandbox.reason(name, "RunnerNotStarted")

        await enforce_quota(sandbox.kube, sandbox.namespace, pods="0")
        await sandbox.create("quota", retryInterval="1h")
        assert "exceeded quota" in await sandbox.reason("quota", "RunnerNotStarted")
        assert [tf.status.reconciliation_failures for tf in sandbox.terraforms.values()] == [1] * 4
        assert await sandbox.leaks(*cases, "quota") == []


async def test_a_runner_that_fits_no_node_fails_at_the_start_timeout(midplan_stage):
    setup = Setup(variables={"MIDPLAN_RUNNER_START_TIMEOUT": f"{8 * midplan_stage.scale:g}s"})
    async with open_reference(midplan_stage, "nowhere", setup) as sandbox:
        nowhere = {"spec": {"nodeSelector": {"a": "b"}}}
        await sandbox.create("nowhere", retryInterval="1h", runnerPodTemplate=nowhere)
        assert "Unschedulable" in await sandbox.reason("nowhere", "RunnerNotStarted")
        assert (await sandbox.until("nowhere", bool)).status.reconciliation_failures == 1
        assert await sandbox.leaks("nowhere") == []


async def test_a_runner_that_keeps_dying_is_retried_with_backoff(sandbox):
    chaos = {"env": [{"name": "MIDPLAN_CHAOS", "value": "Upload:exit"}]}
    await sandbox.create("dying", runnerPodTemplate={"spec": chaos}, retryInterval="1h")
    rests = {}

    def note(change):
        if change.new and change.key.name == "dying":
            rests.setdefault(change.new.status.reconciliation_failures, change.new.status.next_run)

    sandbox.terraforms.on_change(note)
    await sandbox.until("dying", lambda tf: tf.status.reconciliation_failures >= 3)
    assert [rests[failures] is not None for failures in (1, 2, 3)] == [False, False, True]
    await sandbox.edit("dying", runnerPodTemplate=None)
    assert (await sandbox.ready("dying")).status.reconciliation_failures == 0
    assert await sandbox.leaks("dying") == []


async def test_spec_timeout_ends_a_run_and_frees_its_lock(sandbox):
    holds = {
        f"slow-{gate}": sandbox.witness.hold(f"slow-{gate}", gate) for gate in ("plan", "apply")
    }
    for name in holds:
        await sandbox.create(name, timeout=f"{15 * sandbox.stage.scale:g}s")
    for name, hold in holds.items():
        await sandbox.reached(hold)
        await sandbox.reason(name, "TimedOut")
        await sandbox.edit(name, timeout=None)
    for name, hold in holds.items():
        await sandbox.ready(name)
        assert hold.visit.outcome == "hung-up"
    assert await sandbox.leaks(*holds) == []
