"""Puts the controller together: caches, the reconcilers, and their metrics."""

import hashlib
import os
import time
from functools import partial
from typing import Any

import structlog
from prometheus_client import Gauge

from midplan.controller.janitor import JanitorOptions, add_janitor
from midplan.controller.janitor.rules import STUCK_REASONS
from midplan.controller.manifests import HTTP_PORT, NAME, SYSTEM_NAMESPACE
from midplan.controller.settings import ControllerSettings
from midplan.controller.terraform.deletion import Deletion
from midplan.controller.terraform.leftovers import Leftovers, Listed, owner_of
from midplan.controller.terraform.prerequisites.certificates import Certificates
from midplan.controller.terraform.prerequisites.owners import Owners
from midplan.controller.terraform.prerequisites.slots import Slots
from midplan.controller.terraform.reconciler import Reconciler
from midplan.controller.terraform.recovery.fencing import Fencing
from midplan.controller.terraform.recovery.open_calls import Recovery
from midplan.controller.terraform.resource.status import RUNNER_LABEL, TERRAFORMS, Terraform
from midplan.controller.terraform.run.pod_template import PROXY_VARIABLES, RunnerOptions
from midplan.controller.terraform.run.pods import RunnerPods
from midplan.controller.terraform.run.publish import Publisher
from midplan.controller.terraform.watches import Watches
from midplan.kube import Key, Node, Pod, Selection, connect
from midplan.kube.resources import CONFIG_MAPS, NODES, PODS, SECRETS
from midplan.runtime import Election, Informer, Manager
from midplan.runtime.queue import QUEUES

MAX_BACKOFF = 60.0
SPARE_WORKERS = 4
"""Runs never take these, so a deletion or a new object's status does not wait behind Applies."""
log = structlog.get_logger()


async def serve(settings: ControllerSettings) -> None:
    """Runs until the process is told to stop."""
    policy = settings.resolved_policy()
    log.info("policy", **policy.model_dump(mode="json", by_alias=True))
    home = os.environ.get("POD_NAMESPACE", SYSTEM_NAMESPACE)
    async with connect(timeout=settings.api_timeout) as kube:
        manager = Manager(
            kube,
            NAME,
            http=(os.environ.get("POD_IP", "127.0.0.1"), HTTP_PORT),
            election=Election(Key(home, lease_name(settings)), settings.lease_duration),
            grace=settings.shutdown_grace,
        )
        kube = manager.kube
        shard = Selection(settings.namespace, settings.watch_label_selector)
        terraforms = manager.informer(TERRAFORMS, Terraform.model_validate, shard)
        runners = Selection(settings.namespace, RUNNER_LABEL)
        pod_cache = manager.informer(PODS, Pod.model_validate, runners)
        names = Selection(settings.namespace, metadata_only=True)
        references = [manager.informer(r, Listed.decode, names) for r in (CONFIG_MAPS, SECRETS)]
        options = RunnerOptions(
            settings.runner_image,
            policy,
            settings.runner_start_timeout,
            settings.allow_chaos,
            settings.runner_lease_duration,
            {name: os.environ[name] for name in PROXY_VARIABLES if name in os.environ},
        )

        def wake(key: Key) -> None:
            controller.queue.add(key, "a slot came free")

        certificates = Certificates(kube, home, time.time)
        slots = Slots(settings.workers, settings.max_parallel_runs, terraforms, wake)
        pods = RunnerPods(kube, pod_cache, certificates, options)
        publisher = Publisher(kube, certificates)
        fencing = Fencing(kube, pod_cache, settings.fencing_delay, time.monotonic)
        recovery = Recovery(kube, pods, fencing, publisher)
        reconciler = Reconciler(
            kube,
            terraforms,
            manager.events,
            certificates,
            slots,
            pods,
            publisher,
            recovery,
            Owners(kube, terraforms),
            Deletion(kube),
        )
        controller = manager.controller(
            "terraform",
            reconciler.reconcile,
            workers=settings.workers + SPARE_WORKERS,
            timeout=settings.reconcile_timeout,
            **_queue_options(settings),
        )
        watches = Watches(manager, controller, terraforms, settings.namespace)
        watches.install(pod_cache, pods, references)
        _add_leftovers(manager, terraforms, references)
        _add_janitor(manager, settings, terraforms, pod_cache)
        _add_gauges(manager, slots, pods)
        await manager.run()


def lease_name(settings: ControllerSettings) -> str:
    """Each shard elects a leader of its own."""
    shard = f"{settings.namespace} {settings.watch_label_selector}"
    return f"{NAME}-{hashlib.sha256(shard.encode()).hexdigest()[:8]}" if shard.strip() else NAME


def _queue_options(settings: ControllerSettings) -> dict[str, Any]:
    return {
        "queue": QUEUES[settings.queue],
        "trace": settings.queue_trace,
        "max_backoff": MAX_BACKOFF,
    }


def _add_leftovers(
    manager: Manager, terraforms: Informer[Terraform], references: list[Informer[Listed]]
) -> None:
    leftovers = Leftovers(manager.kube, terraforms, references)
    controller = manager.controller("leftovers", leftovers.reconcile, max_backoff=MAX_BACKOFF)
    controller.watch(terraforms)
    for informer in references:
        controller.watch(informer, owner_of)


def _add_janitor(
    manager: Manager,
    settings: ControllerSettings,
    terraforms: Informer[Terraform],
    pods: Informer[Pod],
) -> None:
    def protected(pod: Pod) -> bool:
        if not (name := pod.metadata.labels.get(RUNNER_LABEL)):
            return False
        tf = terraforms.get(Key(pod.key.namespace, name))  # It is None if another shard has it.
        return tf is None or any(c.pod_uid == pod.uid and not c.stopped for c in tf.status.calls)

    if settings.janitor_namespace or settings.janitor_selector:
        wider = Selection(
            settings.janitor_namespace or settings.namespace, settings.janitor_selector
        )
        pods = manager.informer(PODS, Pod.model_validate, wider)
    reasons = frozenset(settings.janitor_stuck_reasons.replace(",", " ").split()) or STUCK_REASONS
    options = JanitorOptions(settings.janitor_grace, settings.janitor_dry_run, reasons)
    nodes = manager.informer(NODES, Node.model_validate)
    add_janitor(manager, pods, nodes, options, protected, **_queue_options(settings))


def _add_gauges(manager: Manager, slots: Slots, pods: RunnerPods) -> None:
    gauge = partial(Gauge, registry=manager.metrics.registry)
    gauge("midplan_runs_in_progress", "Slots in use").set_function(slots.in_use)
    gauge("midplan_runs_queued", "Runs that wait for a slot").set_function(
        lambda: len(slots.waiting)
    )
    gauge(
        "midplan_longest_disconnected_call_seconds", "How long a call has waited on a dead runner"
    ).set_function(lambda: max((c.disconnected_for() for c in pods.connections), default=0))
