import asyncio
from asyncio import sleep
from contextlib import suppress

import pytest
import structlog
from prometheus_client import generate_latest

from midplan.kube import Key, Selection, Unavailable
from midplan.kube.resources import CONFIG_MAPS
from midplan.runtime import Controller, Informer, Result, RetryError, TerminalError
from midplan.runtime.metrics import Metrics

pytestmark = pytest.mark.looptime
A, B = Key("ns", "a"), Key("ns", "b")
QUEUE = {"name": "c", "controller": "c"}


class Rig:
    """A controller with one worker, whose reconciles have these outcomes and then succeed."""

    def __init__(self, spawn, *outcomes, **options):
        self.metrics, self.times, self._outcomes = Metrics(), [], list(outcomes)
        self.controller = Controller("c", self._reconcile, self.metrics, **options)
        self.add = lambda key=A, priority=0: self.controller.queue.add(key, "test", priority)
        self.worker = spawn(self.controller.work())

    async def _reconcile(self, key):
        self.times.append(round(asyncio.get_running_loop().time(), 3))
        outcome = self._outcomes.pop(0) if self._outcomes else None
        if isinstance(outcome, Exception):
            raise outcome
        return await outcome() if callable(outcome) else outcome

    async def event(self):
        self.add()
        await sleep(100)

    def metric(self, metric, **labels):
        base = QUEUE if metric.startswith("workqueue") else {"controller": "c"}
        name = metric if metric.startswith("workqueue") else f"controller_runtime_{metric}"
        return self.metrics.registry.get_sample_value(name, base | labels)


@pytest.mark.parametrize(
    ("outcome", "times", "label", "also"),
    [
        (None, [0], "success", None),
        (Result(), [0], "success", None),
        (Result(30), [0, 30], "requeue_after", None),
        (RetryError(), [0, 0.005], "error", None),
        (Unavailable(500, ""), [0, 0.005], "error", None),
        (KeyError(), [0, 0.005], "error", "reconcile_panics_total"),
        (TimeoutError(), [0, 0.005], "error", "reconcile_panics_total"),
        (TerminalError(), [0], "error", "terminal_reconcile_errors_total"),
        (lambda: sleep(99), [0, 7.005], "error", "reconcile_timeouts_total"),
    ],
)
async def test_the_outcome_decides_the_next_run_and_the_counters(
    spawn, outcome, times, label, also
):
    rig = Rig(spawn, outcome, timeout=7)
    await rig.event()
    assert rig.times == times
    assert rig.metric("reconcile_total", result=label) == 1
    assert rig.metric("reconcile_errors_total") == (label == "error")
    for name in ("reconcile_panics", "terminal_reconcile_errors", "reconcile_timeouts"):
        assert rig.metric(f"{name}_total") == (also == f"{name}_total")


@pytest.mark.parametrize(
    ("outcome", "backoff"),
    [
        (None, 0.005),
        (Result(1), 0.005),
        (TerminalError(), 0.02),
        (RetryError(), 0.04),
        (KeyError(), 0.04),
    ],
)
async def test_only_a_reconcile_that_went_well_forgets_failures(spawn, outcome, backoff):
    rig = Rig(spawn, RetryError(), RetryError(), outcome, RetryError())
    await rig.event()
    await rig.event()
    assert rig.times[4] - rig.times[3] == pytest.approx(backoff)


async def leak_a_cancellation():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def fail_in_a_task_group():
    """Before Python 3.13 this leaves the task's count of cancellations raised for good."""

    async def child():
        raise KeyError

    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(child())


@pytest.mark.parametrize("earlier", [None, fail_in_a_task_group])
async def test_a_leaked_cancellation_is_a_crash_and_does_not_end_the_worker(spawn, earlier):
    rig = Rig(spawn, earlier, leak_a_cancellation)
    await rig.event()
    await rig.event()
    assert rig.times == [0, 100, 100.005]
    assert rig.metric("reconcile_panics_total") == 1


async def test_reconciles_that_never_wait_do_not_starve_the_event_loop(spawn):
    rig = Rig(spawn, *[Result(0)] * 500)
    rig.add()
    for _ in range(5):
        await sleep(0)
    assert 0 < len(rig.times) < 500


async def test_stop_cancels_the_reconcile_in_progress_and_starts_no_other(spawn):
    rig = Rig(spawn, lambda: sleep(999))
    await rig.event()
    rig.add(B)
    rig.controller.stop()
    await sleep(1)
    assert rig.worker.done()
    assert rig.times == [0]


async def test_each_reconcile_has_an_id_of_its_own_in_its_logs(spawn):
    async def speak():
        structlog.get_logger().info("hello")

    rig = Rig(spawn, speak, speak)
    with structlog.testing.capture_logs([structlog.contextvars.merge_contextvars]) as logs:
        await rig.event()
        await rig.event()
    assert [line["key"] for line in logs] == ["ns/a", "ns/a"]
    assert len({line["reconcile_id"] for line in logs}) == 2


@pytest.mark.parametrize("trace", [True, False])
async def test_the_trace_logs_every_step_with_its_reason_when_asked(spawn, trace):
    rig = Rig(spawn, RetryError(), Result(500), trace=trace)
    with structlog.testing.capture_logs() as logs:
        await rig.event()
        await rig.event()
    steps = {line["event"]: line for line in logs if line["event"].startswith("queue.")}
    names = ["add", "add-after", "add-rate-limited", "merge", "ready", "get", "done"]
    assert set(steps) == {f"queue.{name}" for name in names if trace}
    if trace:
        assert steps["queue.merge"]["absorbed"] == "requeue after 500s"


async def test_the_first_list_has_low_priority_and_an_unchanged_relist_adds_nothing(
    api, kube, spawn
):
    controller = Controller("c", None, Metrics())
    controller.watch(informer := Informer(kube, CONFIG_MAPS, dict, Selection("ns")))
    api.put("old")
    spawn(informer.run())
    await sleep(1)
    api.send("ADDED", api.put("new"))
    api.send("ERROR", {"code": 410})
    await sleep(5)
    assert api.verbs().count("LIST") == 2
    assert controller.queue.statistics().depth == {0: 1, -100: 1}


@pytest.mark.parametrize("outcome", [Result(1), RetryError(), KeyError()])
async def test_a_requeue_inherits_its_priority(spawn, outcome):
    rig = Rig(spawn, outcome, trace=True)
    rig.add(A, -100)
    with structlog.testing.capture_logs() as logs:
        await sleep(5)
    assert [line["priority"] for line in logs if "priority" in line] == [-100]


async def test_every_series_exists_at_zero_from_the_start(spawn):
    rig = Rig(spawn, workers=3)
    names = """workqueue_adds_total workqueue_retries_total workqueue_queue_duration_seconds_count
        workqueue_work_duration_seconds_count workqueue_unfinished_work_seconds
        workqueue_longest_running_processor_seconds reconcile_errors_total reconcile_panics_total
        reconcile_timeouts_total terminal_reconcile_errors_total reconcile_time_seconds_count
        active_workers"""
    assert {rig.metric(name) for name in names.split()} == {0}
    assert rig.metric("workqueue_depth", priority="0") == 0
    for result in ("success", "requeue_after", "error"):
        assert rig.metric("reconcile_total", result=result) == 0
    assert rig.metric("max_concurrent_reconciles") == 3


@pytest.mark.parametrize("which", ["queue", "work"])
async def test_queue_histograms_have_buckets_in_powers_of_ten(spawn, which):
    lines = generate_latest(Rig(spawn).metrics.registry).decode().splitlines()
    buckets = [line for line in lines if line.startswith(f"workqueue_{which}_duration_seconds_b")]
    bounds = [float(line.split('le="')[1].split('"')[0]) for line in buckets]
    assert bounds == pytest.approx([10.0**power for power in range(-8, 4)] + [float("inf")])


async def test_the_gauges_show_a_wedged_worker_and_depth_counts_only_ready_keys(spawn):
    rig = Rig(spawn, lambda: sleep(250), lambda: sleep(999))
    spawn(rig.controller.work())
    await rig.event()
    rig.add(B)
    await sleep(50)
    rig.add(Key("ns", "ready"), -100)
    rig.controller.queue.add_after(Key("ns", "waiting"), 999, "")
    assert rig.metric("workqueue_longest_running_processor_seconds") == 150
    assert rig.metric("workqueue_unfinished_work_seconds") == 200
    assert rig.metric("active_workers") == 2
    assert [rig.metric("workqueue_depth", priority=p) for p in ("0", "-100")] == [0, 1]
    await sleep(200)
    assert rig.metric("workqueue_adds_total") == 3
    assert rig.metric("workqueue_retries_total") == 1
    assert rig.metric("workqueue_queue_duration_seconds_sum") == 100
    assert rig.metric("workqueue_work_duration_seconds_sum") == 250
