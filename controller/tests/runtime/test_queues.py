import asyncio
from asyncio import sleep

import pytest

from midplan.kube import Key
from midplan.runtime.queue import LOW_PRIORITY, ClassicQueue, PriorityQueue, ShutDown
from midplan.runtime.queue.base import KeyedHeap

pytestmark = pytest.mark.looptime
A, B, C = (Key("ns", name) for name in "abc")
both = pytest.mark.parametrize("kind", [ClassicQueue, PriorityQueue])


def differ(classic, priority):
    cases = [(ClassicQueue, classic), (PriorityQueue, priority)]
    return pytest.mark.parametrize(("kind", "expected"), cases, ids=["classic", "priority"])


async def deliveries(queue, seconds=100):
    """Returns what a worker that never lags is given, and when."""
    seen = []
    with pytest.raises(TimeoutError):  # noqa: PT012
        async with asyncio.timeout(seconds):
            while item := await queue.get():
                seen.append((item.key.name, round(asyncio.get_running_loop().time(), 3)))
                queue.done(item.key)
    return seen


async def order(queue):
    return "".join(name for name, _ in await deliveries(queue))


def recording(kind):
    delays = []
    return kind(lambda step, _, d: step == "add-rate-limited" and delays.append(d["delay"])), delays


@both
async def test_a_key_is_with_one_worker_and_adds_meanwhile_give_one_more_delivery(kind):
    queue = kind()
    queue.add(A, "")
    await queue.get()
    for _ in range(5):
        queue.add(A, "")
    assert await order(queue) == ""
    queue.done(A)
    assert await order(queue) == "a"


@both
@pytest.mark.parametrize("delays", [(10, 30), (30, 10)])
async def test_of_two_timers_the_earlier_wins(kind, delays):
    queue = kind()
    for delay in delays:
        queue.add_after(A, delay, "")
    assert await deliveries(queue) == [("a", 10)]


@both
async def test_backoff_doubles_from_5_ms_to_1000_s_and_never_overflows(kind):
    queue, delays = recording(kind)
    for _ in range(1100):
        queue.add_rate_limited(A, "")
    assert delays[:18] == [0.005 * 2**n for n in range(18)]
    assert set(delays[18:]) == {1000}


@both
async def test_forget_resets_the_count_of_failures_and_nothing_else(kind):
    queue, delays = recording(kind)
    for key in (A, A, B):
        queue.add_rate_limited(key, "")
    queue.forget(A)
    assert await order(queue) == "ab"
    for key in (A, B):
        queue.add_rate_limited(key, "")
    assert delays[3:] == [0.005, 0.01]


@both
async def test_shutdown_wakes_every_getter_is_repeatable_and_ignores_later_adds(kind, spawn):
    queue = kind()
    getters = [spawn(queue.get()) for _ in range(5)]
    await sleep(1)
    assert not any(getter.done() for getter in getters)
    queue.shutdown()
    queue.shutdown()
    queue.add(A, "")
    queue.add_after(A, 0.5, "")
    queue.add_rate_limited(A, "")
    await sleep(1)
    assert [type(getter.exception()) for getter in getters] == [ShutDown] * 5
    assert len(queue) == 0


@both
@pytest.mark.parametrize("ticks", range(4))
async def test_every_getter_returns_when_shutdown_races_a_hand_off(kind, ticks, spawn):
    """controller-runtime#3540"""
    queue = kind()
    getters = [spawn(queue.get()) for _ in range(4)]
    await sleep(1)
    queue.add(A, "")
    queue.add(B, "")
    for _ in range(ticks):
        await sleep(0)
    queue.shutdown()
    getters[0].cancel()
    await sleep(1)
    assert all(getter.done() for getter in getters)


@both
@pytest.mark.parametrize("woken_first", [True, False])
async def test_cancelling_a_getter_loses_neither_a_key_nor_a_wake_up(kind, woken_first, spawn):
    queue = kind()
    first, second = spawn(queue.get()), spawn(queue.get())
    await sleep(1)
    steps = [first.cancel, lambda: queue.add(A, "")]
    for step in reversed(steps) if woken_first else steps:
        step()
    await sleep(1)
    assert first.cancelled()
    assert second.result().key == A


def test_stale_heap_entries_stay_bounded():
    heap = KeyedHeap()
    # B stays on top, so stale entries are never popped and only compaction removes them.
    heap.put(B, 0)
    for rank in range(5000, 1, -1):
        heap.put(A, rank)
    assert len(heap._heap) < 25
    assert heap.first() == (0, B)


@both
async def test_a_finished_key_leaves_nothing_behind_and_no_task_runs_in_the_background(kind):
    tasks, queue = asyncio.all_tasks(), kind()
    queue.add_after(A, 5, "", LOW_PRIORITY)
    queue.add_rate_limited(A, "")
    queue.add(A, "")

    def state():
        return repr([vars(v) if isinstance(v, KeyedHeap) else v for v in vars(queue).values()])

    assert asyncio.all_tasks() == tasks
    assert repr(A) in state()
    await order(queue)
    queue.forget(A)
    assert repr(A) not in state()
    assert not queue._getters


@differ([("a", 6), ("a", 30)], [("a", 6)])
async def test_only_the_priority_queue_merges_a_timer_into_an_add(kind, expected):
    queue = kind()
    queue.add_after(A, 30, "")
    await sleep(6)
    queue.add(A, "")
    assert await deliveries(queue) == expected


@differ([("a", 0), ("a", 30)], [("a", 0)])
async def test_only_the_priority_queue_drops_a_timer_for_a_ready_key(kind, expected):
    queue = kind()
    queue.add(A, "")
    queue.add_after(A, 30, "")
    assert await deliveries(queue) == expected


@differ("ba", "ab")
async def test_only_the_priority_queue_keeps_the_place_of_a_key_added_in_work(kind, expected):
    queue = kind()
    queue.add(A, "")
    await queue.get()
    queue.add(A, "")
    queue.add(B, "")
    queue.done(A)
    assert await order(queue) == expected


@differ("ba", "ab")
async def test_only_the_priority_queue_keeps_the_place_of_a_waiting_key(kind, expected):
    queue = kind()
    queue.add_after(A, 3600, "")
    queue.add(B, "")
    queue.add(A, "")
    assert await order(queue) == expected


@differ(0, 1)
async def test_only_the_priority_queue_counts_a_key_added_in_work(kind, expected):
    queue = kind()
    queue.add(A, "")
    await queue.get()
    queue.add(A, "")
    assert len(queue) == expected


@differ(A, None)
async def test_only_the_classic_queue_delivers_after_shutdown(kind, expected):
    queue = kind()
    queue.add(A, "")
    queue.shutdown()
    if expected:
        assert (await queue.get()).key == expected
    with pytest.raises(ShutDown):
        await queue.get()


@differ([0.005, 0.1, 0.2], [0.005] * 3)
async def test_only_the_classic_queue_shares_10_retries_a_second_after_100(kind, expected):
    queue, delays = recording(kind)
    for number in range(102):
        queue.add_rate_limited(Key("ns", str(number)), "")
    assert delays[99:] == pytest.approx(expected)


@pytest.mark.parametrize("adds", [[(10, 0), (30, 5)], [(30, 5), (10, 0)]])
async def test_a_merge_keeps_the_earliest_time_and_the_highest_priority(adds, looptime):
    queue = PriorityQueue()
    for delay, priority in adds:
        queue.add_after(A, delay, "", priority)
    assert (await queue.get()).priority == 5
    assert looptime == 10


async def test_higher_priorities_go_first_and_equals_in_order_of_arrival():
    queue = PriorityQueue()
    for key, priority in [(A, 0), (C, 1), (B, 1), (C, 1)]:
        queue.add(key, "", priority)
    assert await order(queue) == "cba"


async def test_a_raise_puts_a_key_last_among_its_new_peers():
    queue = PriorityQueue()
    for key, priority in [(A, 0), (B, 1), (A, 1), (C, 1)]:
        queue.add(key, "", priority)
    assert await order(queue) == "bac"


async def test_an_expired_timer_puts_a_key_last_among_its_peers():
    queue = PriorityQueue()
    queue.add_after(A, 1, "")
    queue.add(B, "")
    await sleep(2)
    queue.add(C, "")
    assert await order(queue) == "bac"


async def test_a_locked_or_waiting_key_blocks_nobody():
    queue = PriorityQueue()
    queue.add(A, "", 9)
    await queue.get()
    queue.add(A, "", 9)
    queue.add_after(B, 50, "", 9)
    queue.add(C, "", LOW_PRIORITY)
    assert await deliveries(queue) == [("c", 0), ("b", 50)]


async def test_low_priority_gets_every_tenth_turn_under_an_endless_flood():
    queue, turns = PriorityQueue(), []
    for key, priority in [(A, LOW_PRIORITY), (B, LOW_PRIORITY), (C, 0)]:
        queue.add(key, "", priority)
    for _ in range(20):
        turns.append(key := (await queue.get()).key)
        queue.add(C, "")
        queue.done(key)
    assert turns == [C] * 9 + [A] + [C] * 9 + [B]
