"""The controller as it is operated: outages, restarts, limits, shards and rights."""

import asyncio
import signal
from collections import Counter

import pytest

from midplan.chaos.api_proxy import ApiFault, api_proxy
from midplan.controller.manifests import NAME
from midplan.controller.terraform.resource.status import TERRAFORMS
from midplan.kube import Resource, Selection
from midplan.kube.resources import LEASES, PODS, SECRETS
from midplan.testbed.reference.sandbox import Setup, open_reference
from midplan.testbed.scenarios import load_scenario
from midplan.testbed.trial.timers import Timers

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def replace_leader(sandbox, kill=False):
    old = await sandbox.leader()
    if kill:
        await sandbox.cluster.signal(old, signal.SIGKILL)
    await sandbox.kube.delete(PODS, old.key)

    async def replaced():
        leader = await sandbox.leader()
        return leader if leader.uid != old.uid else None

    return await sandbox.stage.eventually("a new leader", replaced)


@pytest.mark.core
@pytest.mark.heavy
async def test_scenario_lost_status_write(midplan_stage):
    results = await load_scenario("lost-status-write")(midplan_stage)
    assert [result.observed for result in results] == [
        "stays postponed",
        "records the result",
        "times out",
    ]


@pytest.mark.alone
async def test_twenty_reconciles_outlast_forty_seconds_of_frozen_etcd(midplan_stage):
    names = [f"o{number}" for number in range(20)]
    timers = Timers(deadline=300, keepalive_time=10, keepalive_timeout=20, lease_duration=15)
    async with open_reference(
        midplan_stage, "frozen", Setup(timers=timers, runner_lease=300)
    ) as sandbox:
        most_at_once = Counter()

        def count_pods(_):
            live = {name: sum(not pod.deleting for pod in sandbox.runners(name)) for name in names}
            most_at_once.update(Counter(live) - most_at_once)

        sandbox.pods.on_change(count_pods)
        holds = [
            sandbox.witness.hold(name, ("plan", "apply")[i % 2]) for i, name in enumerate(names)
        ]
        for name in names:
            await sandbox.create(name)
        for hold in holds:
            await sandbox.reached(hold)
        async with sandbox.cluster.frozen_etcd():
            for hold in holds:
                hold.release()
            await asyncio.sleep(40)
            assert not any(tf.ready for tf in sandbox.terraforms.values()), (
                "the freeze must have bitten"
            )
        for name in names:
            await sandbox.ready(name, within=180)
        assert [sandbox.witness.effects(name) for name in names] == [["answered"]] * 20
        assert set(most_at_once.values()) == {1}
        assert await sandbox.leaks(*names) == []


async def test_a_restart_leaks_no_slot_and_overruns_no_limit(midplan_stage):
    setup = Setup(
        timers=Timers(deadline=120, lease_duration=4), variables={"MIDPLAN_MAX_PARALLEL_RUNS": "1"}
    )
    async with open_reference(midplan_stage, "slots", setup) as sandbox:
        hold = sandbox.witness.hold("holder", "apply")
        await sandbox.create("holder")
        await sandbox.reached(hold)
        await sandbox.create("a-waiter", retryInterval="1h")
        await sandbox.reason("a-waiter", "Postponed")
        await replace_leader(sandbox, kill=True)
        tf = await sandbox.handled("a-waiter")
        assert tf.status.condition("Ready").reason == "Postponed"
        hold.release()
        await sandbox.ready("a-waiter")
        assert await sandbox.leaks("holder", "a-waiter") == []


async def test_an_idle_controller_is_quiet_and_a_restart_starts_no_runner(midplan_stage):
    async with api_proxy(midplan_stage.cluster) as proxy:
        setup = Setup(kubeconfig=proxy.kubeconfig.read_text())
        async with open_reference(midplan_stage, "idle", setup) as sandbox:
            calls = []
            proxy.inject(ApiFault.NONE, calls.append)
            await sandbox.create("settled")
            await sandbox.ready("settled")
            assert await sandbox.leaks("settled") == []
            assert [c for c in calls if c.method == "POST" and c.path.endswith("/pods")]

            calls.clear()
            leader = await replace_leader(sandbox)

            async def reconciled():
                return (await sandbox.metrics(leader))["controller_runtime_reconcile_total"]

            await midplan_stage.eventually("the first reconcile", reconciled)
            assert not [c for c in calls if c.method != "GET" and "/leases/" not in c.path]

            async def renewed_thrice():
                return sum(call.method == "PUT" for call in calls) >= 3

            calls.clear()
            await midplan_stage.eventually("three renewals", renewed_thrice)
            assert {(c.method, c.path.split("/")[-2]) for c in calls if not c.watch} == {
                ("PUT", "leases")
            }
            (pods,) = (watch for watch in proxy.watches if watch.path.endswith("/pods"))
            assert pods.query["labelSelector"] == "midplan.dev/terraform"
            names_only = {w.path.split("/")[-1] for w in proxy.watches if "Partial" in w.accept}
            assert names_only == {"configmaps", "secrets"}


async def test_an_api_call_that_keeps_failing_is_named_in_status(midplan_stage):
    async with api_proxy(midplan_stage.cluster) as proxy:
        variables = {"MIDPLAN_API_TIMEOUT": f"{3 * midplan_stage.scale:g}s"}
        setup = Setup(variables=variables, kubeconfig=proxy.kubeconfig.read_text())
        async with open_reference(midplan_stage, "refused", setup) as sandbox:
            fault = proxy.inject(
                ApiFault.FAIL_THEN_COMMIT, lambda c: c.method == "POST" and c.path.endswith("/pods")
            )
            await sandbox.create("refused")
            assert "etcdserver" in await sandbox.reason("refused", "ApiError")
            fault.clear()
            await sandbox.ready("refused")
            assert 201 in await fault.commit()  # a pod that the controller had given up on

            async def swept():
                listing = await sandbox.kube.list(
                    PODS, Selection(sandbox.namespace, "midplan.dev/terraform")
                )
                return all("deletionTimestamp" in pod["metadata"] for pod in listing.items)

            await midplan_stage.eventually("the stray pod's deletion", swept)
            assert sandbox.witness.effects("refused") == ["answered"]


async def test_the_lease_names_the_leaders_pod_as_the_runbook_says(sandbox):
    leader = await sandbox.leader()
    (lease,) = (
        each
        for each in (await sandbox.kube.list(LEASES, sandbox.here)).items
        if each["metadata"]["name"].startswith(NAME)
    )
    assert lease["spec"]["holderIdentity"].partition("_")[0] == leader.metadata.name


async def test_a_lost_or_damaged_authority_is_named_and_replaced(sandbox):
    await sandbox.create("trusting", alwaysCleanupRunnerPod=False)
    kept = (await sandbox.ready("trusting")).status.kept_runner
    await sandbox.kube.patch(SECRETS, sandbox.key("midplan-ca"), {"stringData": {"ca.key": "junk"}})
    await replace_leader(sandbox)
    assert "midplan-ca" in await sandbox.reason("trusting", "CertificateInvalid")
    await sandbox.kube.delete(SECRETS, sandbox.key("midplan-ca"))
    assert (await sandbox.ready("trusting")).status.kept_runner not in (None, kept)
    assert sandbox.witness.effects("trusting") == ["answered"]


async def test_a_shard_reconciles_only_what_its_selector_matches(midplan_stage):
    variables = {"MIDPLAN_WATCH_LABEL_SELECTOR": "shard=a", "MIDPLAN_QUEUE": "classic"}
    variables["MIDPLAN_QUEUE_TRACE"] = "1"
    async with open_reference(midplan_stage, "shard", Setup(variables=variables)) as sandbox:
        for name, shard in ("theirs", "b"), ("ours", "a"):
            await sandbox.create(name)
            await sandbox.kube.patch(
                TERRAFORMS, sandbox.key(name), {"metadata": {"labels": {"shard": shard}}}
            )
        await sandbox.ready("ours")
        assert sandbox.terraforms.get(sandbox.key("theirs")).status.conditions == ()
        assert '"event": "queue.get"' in await sandbox.cluster.logs(await sandbox.leader())


@pytest.mark.parametrize(
    ("verb", "resource", "here", "allowed"),
    [
        ("create", "pods", True, True),
        ("create", "pods", False, False),
        ("get", "secrets", False, False),
        ("patch", "pods", True, False),
        ("delete", "configmaps", False, False),
        ("patch", "configmaps", True, False),
        ("delete", "nodes", False, False),
    ],
)
async def test_the_controller_has_no_rights_to_spare(sandbox, verb, resource, here, allowed):
    reviews = Resource("authorization.k8s.io/v1", "SubjectAccessReview", "subjectaccessreviews")
    attributes = {
        "verb": verb,
        "resource": resource,
        "namespace": sandbox.namespace if here else "",
    }
    spec = {
        "user": f"system:serviceaccount:{sandbox.namespace}:{NAME}",
        "resourceAttributes": attributes,
    }
    review = await sandbox.kube.create(reviews, {"metadata": {"name": ""}, "spec": spec})
    assert review["status"]["allowed"] == allowed
