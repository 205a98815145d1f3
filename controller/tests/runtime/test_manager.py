import asyncio
from asyncio import sleep
from contextlib import suppress

import pytest

from midplan.kube import Client, Key, Meta, Object, Selection, Unavailable
from midplan.kube.resources import CONFIG_MAPS
from midplan.runtime import Election, Manager, doing
from midplan.runtime.election import Elector, LeadershipLost
from midplan.runtime.manager import ShutdownOverrun

pytestmark = pytest.mark.looptime
LEASE, A = Key("ns", "lease"), Key("ns", "a")
DOWN = Unavailable(503, "down")


def spec(api):
    return api.objects["leases", LEASE]["spec"]


def held_by_other(api, renewed="2000-01-01T00:00:00.000000Z"):
    spec = {"holderIdentity": "other", "leaseDurationSeconds": 15, "renewTime": renewed}
    api.put("lease", "leases", spec=spec | {"leaseTransitions": 0})


def slow_to_stop(seconds):
    async def reconcile(key):
        with doing("Plan", lambda: "CONNECTING"):
            try:
                await sleep(9999)
            finally:
                await sleep(seconds)

    return reconcile


@pytest.fixture
def start(api, spawn):
    """Runs a manager over one ConfigMap. It gives the manager, its task and the keys it ran."""

    def start(reconcile=lambda key: sleep(0), job=None):
        async def noting(key):
            ran.append(key)
            await reconcile(key)

        ran = []
        api.put("a")
        manager = Manager(Client(api), "test", election=Election(LEASE, identity="us"))
        informer = manager.informer(CONFIG_MAPS, dict, Selection("ns"))
        manager.controller("c", noting, workers=2).watch(informer)
        if job:
            manager.job("chore", job)
        return manager, spawn(manager.run(signals=False)), ran

    return start


async def test_caches_sync_before_the_election_and_work_starts_after_both(api, start):
    api.fail(DOWN, "LIST")
    held_by_other(api)
    _, _, ran = start()
    await sleep(10)
    assert set(api.verbs()) == {"LIST"}
    api.fail(None)
    await sleep(10)
    assert "GET" in api.verbs()
    assert ran == []
    await sleep(20)
    assert ran == [A]


async def test_an_idle_manager_stops_at_once_and_leaves_no_task(api, start, looptime):
    before = asyncio.all_tasks()
    manager, task, _ = start()
    await sleep(1)
    manager.stop()
    await task
    assert looptime == 1
    assert asyncio.all_tasks() == before
    assert spec(api)["holderIdentity"] == ""


async def test_the_lease_is_renewed_and_caches_run_until_the_workers_have_stopped(api, start):
    manager, task, _ = start(slow_to_stop(25))
    await sleep(1)
    manager.stop()
    await sleep(24)
    api.send("ADDED", api.put("late"))
    await manager.kube.patch(CONFIG_MAPS, A, {})
    await sleep(0.5)
    assert manager.informers[0].get(Key("ns", "late"))
    assert spec(api)["holderIdentity"] == "us"
    await task
    assert spec(api)["holderIdentity"] == ""


async def test_an_overrun_names_group_task_key_and_stack_and_keeps_the_lease(api, start, looptime):
    manager, task, _ = start(slow_to_stop(99))
    await sleep(1)
    manager.stop()
    story = r"(?s)group workers .* 30s\ntask c-0, key ns/a, .*slow_to_stop.<locals>.reconcile"
    with pytest.raises(ShutdownOverrun, match=story):
        await task
    assert looptime == 31
    assert spec(api)["holderIdentity"] == "us"


async def test_all_groups_share_one_budget(start, looptime):
    manager, task, _ = start(slow_to_stop(20), job=lambda: slow_to_stop(20)(A))
    await sleep(1)
    manager.stop()
    with pytest.raises(ShutdownOverrun, match=r"group jobs .*\ntask chore, key none"):
        await task
    assert looptime == 31


async def test_a_failed_task_stops_the_manager(start):
    async def job():
        raise KeyError("boom")

    with pytest.raises(KeyError, match="boom"):
        await asyncio.wait_for(start(job=job)[1], 5)


async def test_a_task_that_dies_of_a_stray_cancellation_stops_the_manager(start):
    async def job():
        raise asyncio.CancelledError

    _, task, _ = start(job=job)
    await sleep(5)
    assert "chore" in str(task.exception())


async def test_workers_are_described_by_key_age_call_channel_and_stack(start):
    manager, _, _ = start(slow_to_stop(0))
    await sleep(7)
    [worker] = manager.workers()
    assert (worker["key"], worker["age_seconds"]) == ("ns/a", 7)
    assert (worker["call"], worker["channel"]) == ("Plan", "CONNECTING")
    assert worker["stack"][-2].endswith("slow_to_stop.<locals>.reconcile")


async def test_two_controllers_cannot_share_a_name(kube):
    manager = Manager(kube, "test")
    manager.controller("c", None)
    with pytest.raises(ValueError, match="already"):
        manager.controller("c", None)


async def test_a_leader_renews_every_2_s_with_the_resource_version_it_last_saw(api, start):
    start()
    await sleep(7)
    renewals = [(time, request) for time, verb, request in api.requests if verb == "PUT"]
    assert [time for time, _ in renewals] == [2, 4, 6]
    assert [r.body["metadata"]["resourceVersion"] for _, r in renewals] == ["2", "3", "4"]
    assert spec(api)["leaseDurationSeconds"] == 15


async def test_the_stored_duration_is_rounded_up_to_whole_seconds(api, kube):
    await Elector(kube, Election(LEASE, 1.2)).acquire()
    assert spec(api)["leaseDurationSeconds"] == 2


@pytest.mark.parametrize("year", [1970, 2999])
async def test_expiry_counts_from_when_we_last_saw_the_record_change(api, kube, spawn, year):
    held_by_other(api, f"{year}-01-01T00:00:00.000000Z")
    acquired = spawn(Elector(kube, Election(LEASE)).acquire())
    await sleep(9)
    held_by_other(api, f"{year}-01-01T00:00:01.000000Z")  # The elector sees this renewal at 10 s.
    await sleep(15.5)
    assert not acquired.done()
    await sleep(2)
    assert acquired.done()
    assert spec(api)["leaseTransitions"] == 1


async def test_a_deleted_lease_must_still_expire(api, kube, spawn):
    held_by_other(api)
    acquired = spawn(Elector(kube, Election(LEASE)).acquire())
    await sleep(1)
    api.objects.clear()
    await sleep(13)
    assert not acquired.done()
    await sleep(3)
    assert acquired.done()


async def test_of_replicas_that_race_for_the_lease_one_wins(kube, spawn):
    electors = [Elector(kube, Election(LEASE)) for _ in range(3)]
    for elector in electors:
        spawn(elector.acquire())
    await sleep(5)
    assert sum(elector.leading for elector in electors) == 1


async def test_a_leader_that_cannot_renew_for_10_s_stops_and_does_not_release(api, start, looptime):
    manager, task, _ = start(slow_to_stop(1))
    await sleep(1)
    api.fail(DOWN, "PUT")
    await sleep(9.5)
    api.fail(None)
    writes = len(api.requests)
    with pytest.raises(LeadershipLost):
        await manager.kube.patch(CONFIG_MAPS, A, {})
    with pytest.raises(LeadershipLost):
        await task
    assert looptime == 11
    assert len(api.requests) == writes
    assert spec(api)["holderIdentity"] == "us"


async def test_a_leader_that_cannot_renew_gives_up_on_its_work_before_a_successor_starts(
    api, start, looptime
):
    _, task, _ = start(slow_to_stop(99))
    await sleep(1)
    api.fail(DOWN, "PUT")
    with pytest.raises(ShutdownOverrun):
        await task
    assert looptime < 15


async def test_a_leader_past_its_deadline_starts_no_work_even_before_its_renewer_notices(
    api, start, monkeypatch
):
    # `hold` does not wake up, as in a process that was frozen a moment ago.
    monkeypatch.setattr(Elector, "hold", lambda self: sleep(9999))
    _, task, ran = start()
    await sleep(11)
    api.send("ADDED", api.put("b"))
    await sleep(1)
    assert ran == [A]
    assert isinstance(task.exception(), LeadershipLost)


async def test_a_leader_outlives_a_shorter_outage(api, start):
    _, task, _ = start()
    await sleep(1)
    api.fail(DOWN, "PUT", "GET")
    await sleep(5)
    api.fail(None)
    await sleep(60)
    assert not task.done()


@pytest.mark.parametrize("when", ["GET", "PUT"])
async def test_a_release_never_clears_a_successors_lease(api, kube, when):
    async def usurp(verb, request):
        if verb == when:
            held_by_other(api)

    elector = Elector(kube, Election(LEASE))
    await elector.acquire()
    api.before = usurp
    await elector.release()
    assert spec(api)["holderIdentity"] == "other"


@pytest.mark.parametrize("ticks", range(3))
async def test_a_standby_that_wins_while_stopping_does_no_work(api, start, ticks):
    """controller-runtime#2719"""

    async def stop_as_it_wins(verb, request):
        if verb == "PUT":
            manager.stop()
            for _ in range(ticks):
                with suppress(asyncio.CancelledError):  # the answer has already arrived
                    await sleep(0)

    async def job():
        ran.append("job")

    held_by_other(api)
    api.before = stop_as_it_wins
    manager, task, ran = start(job=job)
    await asyncio.wait_for(task, 60)
    assert ran == []


async def test_the_leader_gauge_follows_the_lease(api, start):
    held_by_other(api)
    read = start()[0].metrics.registry.get_sample_value
    await sleep(1)
    assert read("leader_election_master_status", {"name": "lease"}) == 0
    await sleep(20)
    assert read("leader_election_master_status", {"name": "lease"}) == 1


async def test_a_repeated_event_raises_its_count_and_a_failed_one_stops_nothing(api, start):
    manager, task, _ = start()
    about = Object(metadata=Meta(namespace="ns", name="a", uid="a"))
    for fault in ([], ["POST"], []):
        await sleep(60)
        api.fail(DOWN, *fault)
        manager.events.emit(CONFIG_MAPS, about, "Planned", "no changes")
    await sleep(1)
    assert [raw["count"] for (kind, _), raw in api.objects.items() if kind == "events"] == [2]
    assert not task.done()
