"""A sign of death counts only once the runner's Lease has run out, and outages end no Apply."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
import yaml

from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.cluster.interface import SPARE
from midplan.kube import Key, Node
from midplan.kube.models import OUT_OF_SERVICE, timestamp
from midplan.kube.resources import CONFIG_MAPS, LEASES, NODES, PODS, SERVICE_ACCOUNTS
from midplan.testbed.rig import Setup, open_rig
from midplan.testbed.stage import running, together
from midplan.testbed.timers import Timers

pytestmark = pytest.mark.asyncio(loop_scope="session")

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


async def behind(rig, proxy, name):
    """A pod spec under which the runner and tofu reach the API server only through the proxy."""
    url = urlsplit(proxy.url.replace(rig.cluster.host_address, rig.cluster.advertised_address))
    config = yaml.safe_load(proxy.kubeconfig.read_text())
    config["clusters"][0]["cluster"] = {"server": url.geturl(), "certificate-authority": "ca.crt"}
    config["users"][0]["user"] = {"tokenFile": "token"}
    files = {"ca.crt": proxy.authority.decode(), "kubeconfig": yaml.safe_dump(config)}
    await rig.put(CONFIG_MAPS, f"{name}-proxy", data=files)
    env = {"KUBECONFIG": f"{ACCOUNT}/kubeconfig"}
    if rig.cluster.name != "local":  # whose pods have no such variables to replace
        env |= {"KUBERNETES_SERVICE_HOST": url.hostname, "KUBERNETES_SERVICE_PORT": str(url.port)}
    sources = [{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": f"{name}-proxy"}}]
    return {
        "env": [{"name": variable, "value": value} for variable, value in env.items()],
        "volumes": [{"name": "account", "projected": {"sources": sources}}],
        "volumeMounts": [{"name": "account", "mountPath": ACCOUNT}],
    }


async def applying(rig, name, pod_spec, **spec):
    hold = rig.witness.hold(name, "apply")
    await rig.create(name, runnerPodTemplate={"spec": pod_spec}, **spec)
    await rig.reached(hold)
    return hold, await rig.runner(name)


async def heartbeat(rig, node):
    """What a kubelet goes on doing while it has lost sight of its containers."""
    while True:
        patch = {"spec": {"renewTime": timestamp(time.time(), micro=True)}}
        await rig.kube.patch(LEASES, Key("kube-node-lease", node.name), patch)
        await asyncio.sleep(1)


@pytest.mark.spare_node
async def test_no_sign_of_death_unlocks_under_a_runner_that_is_only_cut_off(midplan_stage):
    """With the kubelet frozen, nothing but the runner itself can stop the first Apply."""
    timers = Timers(deadline=300, lease_duration=60, grace_period=1, fencing_delay=1)
    async with (
        open_rig(midplan_stage, "signs", Setup(timers=timers)) as rig,
        AsyncExitStack() as stack,
    ):
        kube, controller, open_effects, overlaps = rig.kube, await rig.leader(), {}, []

        def note(visit):
            if visit.gate == "apply" and visit.outcome == "open":
                if (earlier := open_effects.get(visit.name)) and earlier.outcome == "open":
                    overlaps.append(visit.name)
                open_effects[visit.name] = visit

        async def start(name):
            proxy = await stack.enter_async_context(api_proxy(rig.cluster))
            there = {"nodeSelector": {SPARE: node.name}, "tolerations": [{"operator": "Exists"}]}
            hold, pod = await applying(rig, name, await behind(rig, proxy, name) | there)
            await rig.edit(name, runnerPodTemplate=None)  # its successor runs elsewhere
            return name, (proxy, hold, pod)

        async def stage(name, give_sign, sign):
            proxy, hold, pod = runs[name]
            lock = await rig.lock(name)
            async with rig.cluster.partition(pod, controller):
                await give_sign(pod)
                await rig.until(name, lambda tf: tf.status.reconciliation_failures)
                outage = proxy.inject(ApiFault.SILENCE)
                assert hold.holding, "the sign must be false when it is given"
                assert await rig.lock(name) == lock
                assert sign in (await rig.event(name, "ApplyInterrupted"))["message"]
                assert not hold.holding
                assert outage.hits
                assert await rig.cluster.process_state(pod) == "running"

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

        rig.witness.on_visit = note
        async with rig.cluster.spare_node() as node:
            runs = dict(await together(*map(start, ["unknown", "gone", "tainted", "deleted"])))
            async with node.frozen_kubelet():
                async with running(heartbeat(rig, node)):
                    await together(
                        stage("unknown", lose_track, "ContainerStatusUnknown"),
                        stage("gone", force_delete, "has been Ready since"),
                    )
                    await stage("tainted", taint, "out of service")
                await stage("deleted", delete_node, "was deleted")
            await node.destroy()
        for name in runs:
            await rig.ready(name)
            assert rig.witness.effects(name) == ["hung-up", "answered"]
        assert overlaps == []
        assert await rig.leaks(*runs) == []


async def test_an_apply_outlasts_a_short_api_outage_and_a_long_controller_outage(midplan_stage):
    setup = Setup(timers=Timers(deadline=300, lease_duration=120), runner_lease=24)
    async with open_rig(midplan_stage, "outage", setup) as rig, api_proxy(rig.cluster) as proxy:
        hold, pod = await applying(rig, "steady", await behind(rig, proxy, "steady"))
        assert (await rig.until("steady", bool)).status.calls[-1].lease_seconds == rig.runner_lease
        controller = await rig.leader()
        await rig.cluster.signal(controller, signal.SIGSTOP)
        try:
            outage = proxy.inject(ApiFault.SILENCE)
            await asyncio.sleep(rig.runner_lease / 3)
            outage.clear()
            await asyncio.sleep(rig.runner_lease)
            assert await rig.cluster.process_state(controller) == "stopped"
        finally:
            await rig.cluster.signal(controller, signal.SIGCONT)
        assert outage.hits
        assert hold.holding
        assert (await rig.runner("steady")).uid == pod.uid
        hold.release()
        assert (await rig.ready("steady")).status.applies == 1
        assert rig.witness.effects("steady") == ["answered"]
        assert await rig.leaks("steady") == []


async def test_a_runner_that_may_hold_no_lease_is_unlocked_on_a_persons_word(rig, http_backend):
    await rig.put(SERVICE_ACCOUNTS, "powerless")
    async with http_backend() as backend:
        spec = {"serviceAccountName": "powerless", "backendConfig": backend.config}
        _, pod = await applying(rig, "bare", {}, **spec)
        await rig.cluster.signal(pod, signal.SIGSTOP, everything=True)
        await rig.kube.delete(PODS, pod.key, grace=0)
        message = await rig.reason("bare", "WaitingForRunnerToStop")
        (record,) = (await rig.handled("bare")).status.calls
        assert "its account may not" in message
        assert f'lockIdentifier: "{record.run_id}"' in message
        assert backend.lock

        async def gone():
            return await rig.cluster.process_state(pod) == "gone"

        await rig.stage.eventually("the kubelet to kill the runner", gone)
        await rig.edit("bare", tfstate={"forceUnlock": "yes", "lockIdentifier": record.run_id})
        await rig.ready("bare")
        assert (backend.lock, rig.witness.effects("bare")) == (None, ["hung-up", "answered"])
    assert await rig.leaks("bare") == []


async def test_a_new_leader_reattaches_to_an_apply_whose_pod_is_terminating(rig):
    _, pod = await applying(rig, "ending", {}, runnerTerminationGracePeriodSeconds=120)
    old = await rig.leader()
    # Only tofu stays frozen, so the runner cannot finish stopping.
    await rig.cluster.signal(pod, signal.SIGSTOP, everything=True)
    await rig.cluster.signal(pod, signal.SIGCONT)
    await rig.kube.delete(PODS, pod.key)
    await rig.kube.delete(PODS, old.key)

    async def reattached():
        leader = await rig.leader()
        return leader.uid != old.uid and [w["call"] for w in await rig.workers(leader)] == ["Apply"]

    await rig.stage.eventually("the new leader to re-attach", reattached)
    await rig.cluster.signal(pod, signal.SIGCONT, everything=True)
    await rig.ready("ending")
    about = [e for e in rig.events.values() if e["involvedObject"]["name"] == "ending"]
    assert any("saved its state" in event["message"] for event in about)
    assert "ApplyInterrupted" not in [event["reason"] for event in about]
    assert await rig.leaks("ending") == []
