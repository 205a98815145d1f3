"""The manager owns every task in a controller process.

It starts the HTTP server, the caches, the election and then the leader's work. It stops them in
reverse order, within one grace period. If any task fails, everything stops.
"""

import asyncio
import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any, NoReturn, TypeVar

import structlog

from midplan.base.errors import MidplanError, UsageError
from midplan.base.logs import configure_logs
from midplan.kube import Client, Json, Resource, Selection
from midplan.kube.resources import EVERYTHING
from midplan.runtime.controller import Controller, Reconciler, await_stack
from midplan.runtime.election import Election, Elector, LeadershipLost
from midplan.runtime.endpoints import serve
from midplan.runtime.events import Recorder
from midplan.runtime.informer import Informer
from midplan.runtime.metrics import Metrics

T = TypeVar("T")
Job = Callable[[], Coroutine[Any, Any, None]]
log = structlog.get_logger()


class ShutdownOverrun(MidplanError):
    """Some tasks did not stop in time. The message names them, and says where each one waits."""


class Manager:
    """Reconcilers should use `manager.kube`, which refuses to write unless this replica leads."""

    def __init__(
        self,
        kube: Client,
        name: str,
        *,
        http: tuple[str, int] | None = None,
        election: Election | None = None,
        grace: float = 30.0,
    ) -> None:
        self.metrics = Metrics()
        self._elector = Elector(kube, election) if election else None
        self._check_leader = self._elector.check if self._elector else lambda: None
        self.kube = kube.guarded(self._check_leader)
        self.events = Recorder(self.kube, name)
        self.informers: list[Informer[Any]] = []
        self._http = http
        self._grace = grace
        self._election = election
        self._controllers: list[Controller] = []
        self._jobs: dict[str, Job] = {"events": self.events.run}
        self._groups: dict[str, list[asyncio.Task[None]]] = {
            group: [] for group in ("startup", "workers", "jobs", "election", "caches")
        }
        self._stop = asyncio.Event()
        self._stopping = False
        self._failure: BaseException | None = None
        kube.transport.on_response = lambda *labels: self.metrics.requests.labels(*labels).inc()
        if election and (elector := self._elector):
            self.metrics.leader.labels(election.lease.name).set_function(lambda: elector.leading)

    def informer(
        self,
        resource: Resource,
        decode: Callable[[Json], T],
        selection: Selection = EVERYTHING,
        **options: Any,
    ) -> Informer[T]:
        """Adds an informer. `options` are passed to `Informer`."""
        self.informers.append(Informer(self.kube, resource, decode, selection, **options))
        return self.informers[-1]

    def controller(self, name: str, reconcile: Reconciler, **options: Any) -> Controller:
        """Adds a controller.

        `options` are passed to `Controller`: workers, queue, trace, timeout and max_backoff.
        """
        if name in self.metrics.queues:
            raise ValueError(f"there is already a controller named {name}")
        self._controllers.append(Controller(name, reconcile, self.metrics, **options))
        return self._controllers[-1]

    def job(self, name: str, job: Job) -> None:
        """Adds a background job, which runs only on the leader and is cancelled at shutdown."""
        self._jobs[name] = job

    def stop(self) -> None:
        self._stop.set()

    async def run(self, *, signals: bool = True) -> None:
        """Runs until `stop` is called, SIGTERM or SIGINT arrives, or a task fails.

        A task's error is raised from here.
        """
        async with AsyncExitStack() as stack:
            loop = asyncio.get_running_loop()
            for number in (signal.SIGTERM, signal.SIGINT) if signals else ():
                loop.add_signal_handler(number, self.stop)
                stack.callback(loop.remove_signal_handler, number)
            if self._http:
                probes = self._unhealthy, self._unready, self.workers
                await stack.enter_async_context(serve(self._http, self.metrics.registry, *probes))
            stack.push_async_callback(self._shut_down)
            self._spawn("startup", "startup", self._start())
            await self._stop.wait()
        if self._failure:
            raise self._failure

    def workers(self) -> list[Json]:
        """Returns what each busy worker is doing, and where it waits."""
        return [
            {"controller": controller.name, "worker": task.get_name()}
            | activity.describe()
            | {"stack": await_stack(task)}
            for controller in self._controllers
            for task, activity in controller.busy.items()
        ]

    async def _start(self) -> None:
        for informer in self.informers:
            self._spawn("caches", informer.resource.plural, informer.run())
        for informer in self.informers:
            # This wait has no timeout of its own, because /healthz fails if a cache cannot sync.
            await informer.synced.wait()
        if self._elector:
            await self._elector.acquire()
            self._spawn("election", "lease", self._elector.hold())
        # A standby that wins the election while it is stopping must not start work.
        if self._stop.is_set():
            return
        for name, job in self._jobs.items():
            self._spawn("jobs", name, job())
        for controller in self._controllers:
            for number in range(controller.workers):
                self._spawn(
                    "workers", f"{controller.name}-{number}", controller.work(self._check_leader)
                )
        log.info("manager.started")

    def _spawn(self, group: str, name: str, work: Coroutine[Any, Any, None]) -> None:
        # A TaskGroup is not used, because it would wait for ever on a task that does not stop.
        task = asyncio.create_task(work, name=name)
        task.add_done_callback(self._on_task_done)
        self._groups[group].append(task)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if task.cancelled() and not self._stopping:
            error = RuntimeError(f"task {task.get_name()} was cancelled, and not by the manager")
        if error:
            # The error is logged now, because a ShutdownOverrun may be raised in its place.
            log.error("manager.task_failed", task=task.get_name(), error=repr(error))
            self._failure = self._failure or error
            self.stop()

    async def _shut_down(self) -> None:
        log.info("manager.stopping")
        self._stopping = True
        if self._election and isinstance(self._failure, LeadershipLost):
            # The grace period is shortened so that this process, and any work that does not stop,
            # is gone before a successor can take the Lease.
            margin = self._election.duration - self._election.renew_deadline
            self._grace = min(self._grace, margin / 2)
        deadline = asyncio.get_running_loop().time() + self._grace
        for controller in self._controllers:
            controller.stop()
        try:
            for group, tasks in self._groups.items():
                await self._drain(group, tasks, deadline)
            # An overrun skips this release on purpose: while work is still running, no other
            # replica may lead.
            if self._elector:
                self._spawn("election", "release", self._elector.release())
                await self._wait("election", self._groups["election"], deadline)
        finally:
            for tasks in self._groups.values():
                for task in tasks:
                    task.cancel()

    async def _drain(self, group: str, tasks: list[asyncio.Task[None]], deadline: float) -> None:
        if group != "workers":  # `Controller.stop` has already told the workers to stop.
            for task in tasks:
                task.cancel()
        await self._wait(group, tasks, deadline)

    async def _wait(self, group: str, tasks: list[asyncio.Task[None]], deadline: float) -> None:
        if tasks:
            await asyncio.wait(tasks, timeout=deadline - asyncio.get_running_loop().time())
        keys = {worker["worker"]: worker["key"] for worker in self.workers()}
        late = [
            f"task {task.get_name()}, key {keys.get(task.get_name(), 'none')}, waits in:\n  "
            + "\n  ".join(await_stack(task))
            for task in tasks
            if not task.done()
        ]
        if late:
            summary = f"group {group} did not stop within the grace period of {self._grace:g}s"
            raise ShutdownOverrun("\n".join([summary, *late]))

    def _unhealthy(self) -> list[str]:
        return [trouble for informer in self.informers if (trouble := informer.trouble())]

    def _unready(self) -> list[str]:
        return [f"{i.resource.plural} not synced" for i in self.informers if not i.synced.is_set()]


def run(program: Job) -> NoReturn:
    """Runs a controller's `main`. Unlike `asyncio.run`, it exits even if a task refuses to end."""
    configure_logs()
    # Objects made by imports are never garbage, and scanning them is most of a full collection's
    # work.
    gc.freeze()
    code = 0
    try:
        asyncio.new_event_loop().run_until_complete(program())
    except MidplanError as error:
        print(f"error: {error}", file=sys.stderr)
        code = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        code = 130
    except Exception:
        log.exception("manager.crashed")
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # `os._exit` skips exit handlers, and the Kubernetes client removes its temporary key files in
    # one.
    atexit._run_exitfuncs()
    os._exit(code)
