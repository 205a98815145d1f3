import asyncio
import random
from asyncio import sleep
from itertools import pairwise

import pytest

from midplan.kube import ApiError, Expired, Key, Selection, Unavailable
from midplan.kube.errors import Unreachable
from midplan.kube.resources import CONFIG_MAPS
from midplan.runtime import Informer

pytestmark = pytest.mark.looptime
A = Key("ns", "a")


@pytest.fixture
def changes():
    return []


@pytest.fixture
def start(kube, spawn, changes):
    async def start(decode=lambda raw: raw["metadata"]["uid"]):
        informer = Informer(kube, CONFIG_MAPS, decode, Selection("ns"), rng=random.Random(1))
        informer.on_change(lambda change: changes.append((change.old, change.new)))
        spawn(informer.run())
        await sleep(1)
        return informer

    return start


async def test_it_lists_in_pages_of_500_and_watches_from_there_with_bookmarks(api, start):
    for number in range(1001):
        api.put(str(number))
    informer = await start()
    assert api.verbs() == ["LIST"] * 3 + ["WATCH"]
    assert len(informer.values()) == 1001
    first, *_, watch = (request.query for _, _, request in api.requests)
    assert first["limit"] == "500"
    assert "resourceVersion" not in first  # A list with no resourceVersion is consistent.
    assert (watch["resourceVersion"], watch["allowWatchBookmarks"]) == ("1001", "true")


async def test_a_clean_close_resumes_at_once_from_the_last_bookmark(api, start, changes):
    await start()
    api.send("BOOKMARK", {"metadata": {"resourceVersion": "77"}})
    api.feed.put_nowait(None)
    await sleep(0.01)
    assert api.verbs() == ["LIST", "WATCH", "WATCH"]
    assert api.requests[-1][2].query["resourceVersion"] == "77"
    assert changes == []


async def test_watches_that_close_at_once_are_not_reopened_in_a_hot_loop(api, start):
    await start()
    for _ in range(100):
        api.feed.put_nowait(None)
        await sleep(0.1)
    assert 2 < len(api.requests) < 10


@pytest.mark.parametrize(
    "failure",
    [
        {"type": "ERROR", "object": {"code": 410}},
        Expired(410, "as a status"),
        Unavailable(0, "silence"),
    ],
)
async def test_a_relist_yields_the_deletes_and_the_new_uids_that_were_missed(
    api, start, changes, failure
):
    for name in "abc":
        api.put(name)
    await start()
    changes.clear()
    del api.objects["configmaps", A]
    api.put("b", uid="b2")
    api.feed.put_nowait(failure)
    await sleep(2)
    assert changes == [("b", None), (None, "b2"), ("a", None)]


@pytest.mark.parametrize("error", [Unreachable(0, "refused"), Unavailable(429, "slow down")])
async def test_refusals_rewatch_with_jittered_backoff_from_800_ms_to_30_s(api, start, error):
    api.fail(error, "WATCH")
    await start()
    await sleep(600)
    assert api.verbs().count("LIST") == 1
    pauses = [round(b[0] - a[0], 3) for a, b in pairwise(api.requests[1:])]
    assert 0.8 <= pauses[0] <= 1.6
    assert all(15 <= pause <= 30 for pause in pauses[5:])
    assert len(set(pauses[-10:])) == 10


async def test_a_rewatch_honours_retry_after(api, start):
    api.fail(Unavailable(429, "", retry_after=20), "WATCH")
    await start()
    await sleep(25)
    assert [time for time, verb, _ in api.requests if verb == "WATCH"] == [0, 20]


async def test_it_reports_trouble_only_while_it_has_long_failed_to_recover(api, start):
    api.fail(ApiError(403, "forbidden"), "WATCH")
    informer = await start()
    await sleep(110)
    assert informer.trouble() is None
    await sleep(20)
    assert "forbidden" in informer.trouble()
    api.fail(None)
    await sleep(31)
    assert informer.trouble() is None


async def test_quiet_watches_that_keep_being_cut_are_no_trouble_while_lists_work(api, start):
    informer = await start()
    for _ in range(10):
        await sleep(50)
        api.feed.put_nowait(Unavailable(0, "reset by a load balancer"))
        await sleep(0.1)
        assert informer.trouble() is None


@pytest.mark.parametrize("bad", [{"data": "x"}, {"data": None}, {}])
async def test_an_object_that_cannot_be_decoded_does_not_stop_the_rest(api, start, bad):
    api.put("bad", **bad)
    api.put("a", data="1")
    assert (await start(lambda raw: int(raw["data"]))).values() == [1]


async def test_a_delete_carries_the_last_state_even_if_that_is_falsy(api, start, changes):
    api.put("a", data=1)
    await start(lambda raw: raw["data"])
    api.send("DELETED", api.put("a", data=0))
    await sleep(1)
    assert changes == [(None, 1), (0, None)]


async def test_until_returns_once_the_condition_holds_and_leaves_nothing_behind(api, start, spawn):
    informer = await start(lambda raw: raw["data"])
    waiter = spawn(informer.until(A, lambda data: data == 2))
    for data in (1, 2):
        assert not waiter.done()
        api.send("MODIFIED", api.put("a", data=data))
        await sleep(1)
    assert await asyncio.wait_for(waiter, 1) == 2
    assert not informer._waiters
