"""A sign of death counts only once the runner's Lease has run out, and outages end no Apply."""

import asyncio
import json
import signal
import time
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
from terraforms import approve, event_about

from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.cluster.interface import SPARE
from midplan.kube import Key, Node
from midplan.kube.models import OUT_OF_SERVICE, timestamp
from midplan.kube.resources import CONFIG_MAPS, LEASES, NODES, PODS, SERVICE_ACCOUNTS
from midplan.testbed.reference.sandbox import Setup, open_reference
from midplan.testbed.stage import running, together
from midplan.testbed.trial.timers import Timers

pytestmark = pytest.mark.asyncio(loop_scope="session")

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


async def behind(sandbox, proxy, name):
    """A pod spec under which the runner and tofu reach the API server only through the proxy."""
    url = urlsplit(
        proxy.url.replace(sandbox.cluster.host_address, sandbox.cluster.advertised_address)
    )
    config = json.loads(proxy.kubeconfig.read_text())
    config["clusters"][0]["cluster"] = {"server": url.geturl(), "certificate-authority": "ca.crt"}
    config["users"][0]["user"] = {"tokenFile": "token"}
    files = {"ca.crt": proxy.authority.decode(), "kubeconfig": json.dumps(config)}
    await sandbox.put(CONFIG_MAPS, f"{name}-proxy", data=files)
    env = {"KUBECONFIG": f"{ACCOUNT}/kubeconfig"}
    if sandbox.cluster.name != "local":  # whose pods have no such variables to replace
        env |= {"KUBERNETES_SERVICE_HOST": url.hostname, "KUBERNETES_SERVICE_PORT": str(url.port)}
    sources = [{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": f"{name}-proxy"}}]
    return {
        "env": [{"name": variable, "value": value} for variable, value in env.items()],
        "volumes": [{"name": "account", "projected": {"sources": sources}}],
        "volumeMounts": [{"name": "account", "mountPath": ACCOUNT}],
    }


async def applying(sandbox, name, pod_spec, **spec):
    hold = sandbox.witness.hold(name, "apply")
    await sandbox.create(name, runnerPodTemplate={"spec": pod_spec}, **spec)
    await sandbox.reached(hold)
    return hold, await sandbox.runner(name)


async def heartbeat(sandbox, node):
    """What a kubelet goes on doing while it has lost sight of its containers."""
    while True:
        patch = {"spec": {"renewTime": timestamp(time.time(), micro=True)}}
        await sandbox.kube.patch(LEASES, Key("kube-node-lease", node.name), patch)
        await asyncio.sleep(1)


@pytest.mark.spare_node
async def test_no_sign_of_death_unlocks_under_a_runner_that_is_only_cut_off(midplan_stage):
    """With the kubelet frozen, nothing but the runner itself can stop the first Apply."""
    timers = Timers(deadline=300, lease_duration=60, grace_period=1, fencing_delay=1)
    async with (
        open_reference(midplan_stage, "signs", Setup(timers=timers)) as sandbox,
        AsyncExitStack() as stack,
    ):
        kube, controller, open_effects, overlaps = sandbox.kube, await sandbox.leader(), {}, []

        def note(visit):
            if visit.gate == "apply" and visit.outcome == "open":
                if (earlier := open_effects.get(visit.name)) and earlier.outcome == "open":
                    overlaps.append(visit.name)
                open_effects[visit.name] = visit

        async def start(name):
            proxy = await stack.enter_async_context(api_proxy(sandbox.cluster))
            there = {"nodeSelector": {SPARE: node.name}, "tolerations": [{"operator": "Exists"}]}
            hold, pod = await applying(sandbox, name, await behind(sandbox, proxy, name) | there)
            await sandbox.edit(name, runnerPodTemplate=None)  # its successor runs elsewhere
            return name, (proxy, hold, pod)

        async def stage(name, give_sign, sign):
            proxy, hold, pod = runs[name]
            lock = await sandbox.lock(name)
            async with sandbox.cluster.partition(pod, controller):
                await give_sign(pod)
                await sandbox.until(name, lambda tf: tf.status.reconciliation_failures)
                outage = proxy.inject(ApiFault.SILENCE)
                assert hold.holding, "the sign must be false when it is given"
                assert await sandbox.lock(name) == lock
                assert sign in (await event_about(sandbox, name, "ApplyInterrupted"))["message"]
                assert not hold.holding
                assert outage.hits
                assert await sandbox.cluster.process_state(pod) == "running"

        async def lose_track(pod):
            state = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}
            patch = [{"op": "replace", "path": "/status/containerStatuses/0/state", "value": state}]
            await kube.patch(PODS, pod.key, patch, "status")

        async def force_delete(pod):
            await kube.delete(PODS, pod.key, grace=0)

        async def taint(pod):
            value = {"key": OUT_OF_SERVICE, "effect": "NoExecute"}
            patch = [{"op": "add", "path": "/spec/taints/-", "value": value}]
            assert Node.model_validate(await kube.patch(NODES, Key("", node.name), patch)).ready

        async def delete_node(pod):
            await kube.delete(NODES, Key("", node.name))

        sandbox.witness.on_visit = note
        async with sandbox.cluster.spare_node() as node:
            runs = dict(await together(*map(start, ["unknown", "gone", "tainted", "deleted"])))
            async with node.frozen_kubelet():
                async with running(heartbeat(sandbox, node)):
                    await together(
                        stage("unknown", lose_track, "ContainerStatusUnknown"),
                        stage("gone", force_delete, "has been Ready since"),
                    )
                    await stage("tainted", taint, "out of service")
                await stage("deleted", delete_node, "was deleted")
            await node.destroy()
        for name in runs:
            await approve(sandbox, name)
            await sandbox.ready(name)
            assert sandbox.witness.effects(name) == ["hung-up", "answered"]
        assert overlaps == []
        assert await sandbox.leaks(*runs) == []


async def test_an_apply_outlasts_a_short_api_outage_and_a_long_controller_outage(midplan_stage):
    setup = Setup(timers=Timers(deadline=300, lease_duration=120), runner_lease=24)
    async with (
        open_reference(midplan_stage, "outage", setup) as sandbox,
        api_proxy(sandbox.cluster) as proxy,
    ):
        hold, pod = await applying(sandbox, "steady", await behind(sandbox, proxy, "steady"))
        assert (await sandbox.until("steady", bool)).status.calls[
            -1
        ].lease_seconds == sandbox.runner_lease
        controller = await sandbox.leader()
        await sandbox.cluster.signal(controller, signal.SIGSTOP)
        try:
            outage = proxy.inject(ApiFault.SILENCE)
            await asyncio.sleep(sandbox.runner_lease / 3)
            outage.clear()
            await asyncio.sleep(sandbox.runner_lease)
            assert await sandbox.cluster.process_state(controller) == "stopped"
        finally:
            await sandbox.cluster.signal(controller, signal.SIGCONT)
        assert outage.hits
        assert hold.holding
        assert (await sandbox.runner("steady")).uid == pod.uid
        hold.release()
        assert (await sandbox.ready("steady")).status.applies == 1
        assert sandbox.witness.effects("steady") == ["answered"]
        assert await sandbox.leaks("steady") == []


async def test_a_runner_that_may_hold_no_lease_is_unlocked_on_a_persons_word(sandbox, http_backend):
    await sandbox.put(SERVICE_ACCOUNTS, "powerless")
    async with http_backend() as backend:
        spec = {"serviceAccountName": "powerless", "backendConfig": backend.config}
        _, pod = await applying(sandbox, "bare", {}, **spec)
        await sandbox.cluster.signal(pod, signal.SIGSTOP, everything=True)
        await sandbox.kube.delete(PODS, pod.key, grace=0)
        message = await sandbox.reason("bare", "WaitingForRunnerToStop")
        (record,) = (await sandbox.handled("bare")).status.calls
        assert "its account may not" in message
        assert f'lockIdentifier: "{record.run_id}"' in message
        assert backend.lock

        async def gone():
            return await sandbox.cluster.process_state(pod) == "gone"

        await sandbox.stage.eventually("the kubelet to kill the runner", gone)
        await sandbox.edit("bare", tfstate={"forceUnlock": "yes", "lockIdentifier": record.run_id})
        await approve(sandbox, "bare")
        await sandbox.ready("bare")
        assert (backend.lock, sandbox.witness.effects("bare")) == (None, ["hung-up", "answered"])
    assert await sandbox.leaks("bare") == []


async def test_a_new_leader_reattaches_to_an_apply_whose_pod_is_terminating(sandbox):
    _, pod = await applying(sandbox, "ending", {}, runnerTerminationGracePeriodSeconds=120)
    old = await sandbox.leader()
    # Only tofu stays frozen, so the runner cannot finish stopping.
    await sandbox.cluster.signal(pod, signal.SIGSTOP, everything=True)
    await sandbox.cluster.signal(pod, signal.SIGCONT)
    await sandbox.kube.delete(PODS, pod.key)
    await sandbox.kube.delete(PODS, old.key)

    async def reattached():
        leader = await sandbox.leader()
        return leader.uid != old.uid and [w["call"] for w in await sandbox.reconciles(leader)] == [
            "Apply"
        ]

    await sandbox.stage.eventually("the new leader to re-attach", reattached)
    await sandbox.cluster.signal(pod, signal.SIGCONT, everything=True)
    await sandbox.ready("ending")
    about = [e for e in sandbox.events.values() if e["involvedObject"]["name"] == "ending"]
    assert any("saved its state" in event["message"] for event in about)
    assert "ApplyInterrupted" not in [event["reason"] for event in about]
    assert await sandbox.leaks("ending") == []
