"""These metrics have controller-runtime's names, so that existing dashboards work."""

import asyncio
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from midplan.runtime.queue import Queue

_POWERS_OF_TEN = [float(f"1e{power}") for power in range(-8, 4)]
_RECONCILE_BUCKETS = [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600]
_QUEUE = ["name", "controller"]


class Metrics(Collector):
    """Holds one process's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.queues: dict[str, Queue] = {}
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels or ["controller"], registry=registry)

        def timer(name: str, text: str, labels: list[str], buckets: list[float]) -> Histogram:
            return Histogram(name, text, labels, buckets=buckets, registry=registry)

        self.adds = counter("workqueue_adds", "Keys that became ready", *_QUEUE)
        self.retries = counter("workqueue_retries", "Delayed and rate-limited adds", *_QUEUE)
        self.waited = timer(
            "workqueue_queue_duration_seconds", "Wait for a worker", _QUEUE, _POWERS_OF_TEN
        )
        self.worked = timer(
            "workqueue_work_duration_seconds", "Time with a worker", _QUEUE, _POWERS_OF_TEN
        )
        prefix = "controller_runtime_"
        self.reconciles = counter(prefix + "reconcile", "Reconciles", "controller", "result")
        self.errors = counter(prefix + "reconcile_errors", "Reconciles that failed")
        self.panics = counter(prefix + "reconcile_panics", "Unexpected exceptions")
        self.timeouts = counter(prefix + "reconcile_timeouts", "Reconciles that timed out")
        self.terminal = counter(prefix + "terminal_reconcile_errors", "Failures not retried")
        self.seconds = timer(
            prefix + "reconcile_time_seconds", "Reconcile time", ["controller"], _RECONCILE_BUCKETS
        )
        self.workers = Gauge(
            prefix + "max_concurrent_reconciles", "Workers", ["controller"], registry=registry
        )
        self.leader = Gauge(
            "leader_election_master_status", "1 on the leader", ["name"], registry=registry
        )
        self.requests = counter("rest_client_requests", "API requests", "code", "method", "host")

    def collect(self) -> Iterator[Metric]:
        """Computes the gauges at scrape time, because a wedged worker could not update them."""
        depth = GaugeMetricFamily("workqueue_depth", "Ready keys", labels=[*_QUEUE, "priority"])
        unfinished = GaugeMetricFamily(
            "workqueue_unfinished_work_seconds", "Summed age of work in progress", labels=_QUEUE
        )
        longest = GaugeMetricFamily(
            "workqueue_longest_running_processor_seconds", "Age of the oldest work", labels=_QUEUE
        )
        active = GaugeMetricFamily(
            "controller_runtime_active_workers", "Busy workers", labels=["controller"]
        )
        for name, queue in self.queues.items():
            now = queue.statistics()
            for priority, keys in now.depth.items():
                depth.add_metric([name, name, str(priority)], keys)
            unfinished.add_metric([name, name], sum(now.working.values()))
            longest.add_metric([name, name], max(now.working.values(), default=0))
            active.add_metric([name], len(now.working))
        yield from (depth, unfinished, longest, active)
        yield GaugeMetricFamily("asyncio_tasks", "Live tasks", value=len(asyncio.all_tasks()))


class ControllerMetrics:
    """Holds one controller's series. They are all created here, so each is exported from 0."""

    def __init__(self, metrics: Metrics, name: str, workers: int) -> None:
        metrics.workers.labels(name).set(workers)
        self.results = {
            result: metrics.reconciles.labels(name, result)
            for result in ("success", "requeue_after", "error")
        }
        self.errors = metrics.errors.labels(name)
        self.panics = metrics.panics.labels(name)
        self.timeouts = metrics.timeouts.labels(name)
        self.terminal = metrics.terminal.labels(name)
        self.seconds = metrics.seconds.labels(name)
        self._adds = metrics.adds.labels(name, name)
        self._retries = metrics.retries.labels(name, name)
        self._waited = metrics.waited.labels(name, name)
        self._worked = metrics.worked.labels(name, name)

    def queue_step(self, step: str, detail: dict[str, Any]) -> None:
        match step:
            case "ready":
                self._adds.inc()
            case "add-after" | "add-rate-limited":
                self._retries.inc()
            case "get":
                self._waited.observe(detail["waited"])
            case "done":
                self._worked.observe(detail["worked"])
