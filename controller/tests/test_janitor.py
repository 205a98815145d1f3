"""The janitor on a real Manager and informers, over an API server in memory, in virtual time."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

from midplan.controller import janitor
from midplan.controller.janitor import Janitor, JanitorOptions, add_janitor
from midplan.kube import Conflict, Key, Listing, Node, Pod, Unavailable
from midplan.kube.models import timestamp
from midplan.kube.resources import NODES, PODS
from midplan.runtime import Manager

pytestmark = pytest.mark.looptime

DAY = 86400
STALE = "StaleControllerPodOnReadyNode"
CLAIM = {"persistentVolumeClaim": {"claimName": "data"}}


def now():
    return asyncio.get_running_loop().time()


class Api:
    """The part of `Client` that the janitor may use. Any other verb is an AttributeError."""

    def __init__(self):
        self.transport = SimpleNamespace()
        self.objects = {PODS: {}, NODES: {}}
        self.deletes = []  # (second, name, grace)
        self.events = []
        self.failures = []
        self._changes = defaultdict(asyncio.Queue)
        self._versions = count()
        self.put_node("True")

    def put_node(self, ready):
        status = {"conditions": [{"type": "Ready", "status": ready}]}
        self._put(NODES, {"metadata": {"name": "n1", "uid": "n1"}, "status": status})

    def put_pod(self, name, phase="Failed", *, waiting=None, owner="o", volumes=(), **metadata):
        defaults = {
            "namespace": "ns",
            "name": name,
            "uid": name,
            "creationTimestamp": timestamp(0),
            "ownerReferences": [{"kind": "Job", "name": owner, "uid": owner, "controller": True}],
        }
        containers = [{"name": "app", "state": {"waiting": waiting and {"reason": waiting}}}]
        body = {
            "metadata": defaults | metadata,
            "spec": {"nodeName": "n1", "volumes": volumes},
            "status": {"phase": phase, "containerStatuses": containers},
        }
        self._put(PODS, body)

    def remove_pod(self, name):
        self._changes[PODS].put_nowait(("DELETED", self.objects[PODS].pop(Key("ns", name))))

    def _put(self, resource, body):
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        self.objects[resource][Key.of(body)] = body
        self._changes[resource].put_nowait(("MODIFIED", body))

    def guarded(self, check):
        return self

    async def pages(self, resource, selection):
        yield Listing(list(self.objects[resource].values()), "0")

    async def watch(self, resource, selection, version, seconds):
        while True:
            yield await self._changes[resource].get()

    async def create(self, resource, body):
        self.events.append((body["reason"], body["message"]))

    async def delete(self, resource, key, *, uid, grace):
        if self.failures:
            raise self.failures.pop()
        metadata = self.objects[resource][key]["metadata"]
        if metadata["uid"] != uid:
            raise Conflict(409, "the UID in the precondition does not match")
        self.deletes.append((round(now()), key.name, grace))
        if not metadata.get("finalizers"):
            self.remove_pod(key.name)
        await asyncio.sleep(0.01)  # the watch may tell of a delete before its reply does
        return True


@pytest.fixture
async def api():
    return Api()


@pytest.fixture(autouse=True)
def janitors(monkeypatch):
    """Puts each janitor on the loop's clock, which starts at 0."""
    made = []

    def make(*arguments):
        made.append(Janitor(*arguments, clock=now))
        return made[-1]

    monkeypatch.setattr(janitor, "Janitor", make)
    return made


@asynccontextmanager
async def running(api, protected=lambda pod: False, **options):
    """Yields a reader of the manager's metrics."""
    manager = Manager(api, "test")
    pods = manager.informer(PODS, Pod.model_validate)
    nodes = manager.informer(NODES, Node.model_validate)
    add_janitor(manager, pods, nodes, JanitorOptions(**options), protected, workers=2)
    metric = manager.metrics.registry.get_sample_value
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(manager.run(signals=False))
        yield SimpleNamespace(
            actions=lambda action, reason: metric(
                "midplan_janitor_actions_total", {"action": action, "reason": reason}
            ),
            reconciles=partial(
                metric, "controller_runtime_reconcile_time_seconds_count", {"controller": "janitor"}
            ),
        )
        manager.stop()
    assert metric("controller_runtime_reconcile_panics_total", {"controller": "janitor"}) == 0


async def test_a_stale_pod_goes_when_its_grace_ends_with_no_further_event(api):
    api.put_pod("p")
    async with running(api) as metrics:
        assert metrics.actions("delete", STALE) == 0
        await asyncio.sleep(DAY)
        assert metrics.actions("delete", STALE) == 1
        assert metrics.reconciles() == 2
    assert api.deletes == [(300, "p", None)]
    assert api.events == [("StalePodDeleted", f"{STALE}:n1:Failed")]


async def test_healthy_pods_and_heartbeats_cause_no_reconcile(api):
    api.put_pod("bare", ownerReferences=[])
    async with running(api) as metrics:
        for number in range(100):
            api.put_pod(f"p{number}", "Running")
            api.put_node("True")
            await asyncio.sleep(60)
        api.remove_pod("p0")
        await asyncio.sleep(DAY)
        assert metrics.reconciles() == 0


async def test_a_pod_is_left_until_its_node_returns(api):
    api.put_node("Unknown")
    api.put_pod("p", "Unknown")
    async with running(api):
        await asyncio.sleep(DAY)
        api.put_node("True")
        await asyncio.sleep(1)
    assert api.deletes == [(DAY, "p", None)]


async def test_a_pod_that_recovers_within_its_grace_is_kept(api):
    api.put_pod("p", "Pending", waiting="ErrImagePull")
    async with running(api):
        await asyncio.sleep(299)
        api.put_pod("p", "Running")
        await asyncio.sleep(DAY)
    assert api.deletes == []


async def test_a_protected_pod_is_looked_at_again(api):
    api.put_pod("p")
    async with running(api, protected=lambda pod: now() < 1000):
        await asyncio.sleep(DAY)
    [(second, _, _)] = api.deletes
    assert 1000 <= second <= 1030


async def test_a_namesake_that_the_cache_has_not_seen_is_left_alone(api):
    api.put_pod("p")
    async with running(api) as metrics:
        await asyncio.sleep(1)
        api.objects[PODS][Key("ns", "p")]["metadata"]["uid"] = "another"
        await asyncio.sleep(DAY)
        assert metrics.reconciles() == 2
    assert api.deletes == api.events == []


async def test_a_failed_delete_is_retried_and_counted_once(api):
    api.put_pod("p")
    api.failures = [Unavailable(500, "etcdserver: request timed out")] * 3
    async with running(api) as metrics:
        await asyncio.sleep(DAY)
        assert metrics.actions("delete", STALE) == 1
    assert api.deletes == [(300, "p", None)]


@pytest.mark.parametrize(
    ("fields", "dry_run", "counted", "event", "deletes"),
    [
        (
            {"finalizers": ["example.com/hold"]},
            False,
            ("force-delete", STALE),
            "StalePodForceDeleted",
            [(300, "p", 0)],
        ),
        (
            {"volumes": [CLAIM]},
            False,
            ("refuse-force-delete", "MountsClaim"),
            "ForceDeleteRefused",
            [],
        ),
        ({}, True, ("would-force-delete", STALE), "JanitorDryRun", []),
    ],
    ids=["finalizer", "claim", "dry run"],
)
async def test_a_pod_that_stays_is_reported_once(
    api, janitors, fields, dry_run, counted, event, deletes
):
    async with running(api, dry_run=dry_run) as metrics:
        for _ in range(10):
            api.put_pod("p", deletionTimestamp=timestamp(0), **fields)
            await asyncio.sleep(1000)
        assert metrics.actions(*counted) == 1
        assert janitors[0]._actions_taken
        api.remove_pod("p")
        await asyncio.sleep(1)
    assert [reason for reason, _ in api.events] == [event]
    assert api.deletes == deletes
    assert not janitors[0]._actions_taken


async def test_a_dry_run_deletes_nothing(api):
    api.put_pod("stale")
    api.put_pod("stuck", "Pending", waiting="ErrImagePull")
    async with running(api, dry_run=True) as metrics:
        await asyncio.sleep(DAY)
        assert metrics.actions("would-delete", STALE) == 1
        assert metrics.actions("would-recycle", "ErrImagePull") == 1
    assert api.deletes == []


async def test_recycling_backs_off_for_each_owner_apart(api, janitors):
    for name in ("a1", "a2", "a3", "a4", "a5", "b1"):
        api.put_pod(name, "Pending", waiting="ImagePullBackOff", owner=name[0])
    async with running(api) as metrics:
        await asyncio.sleep(DAY)
        assert metrics.actions("recycle", "ImagePullBackOff") == 6
    assert [at for at, name, _ in api.deletes if name[0] == "a"] == [300, 900, 2100, 4500, 8100]
    assert (300, "b1", None) in api.deletes
    assert not janitors[0]._actions_taken
