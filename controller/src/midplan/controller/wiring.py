"""Puts the controller together: caches, the two reconcilers, and their metrics."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import structlog
from prometheus_client import Gauge

from midplan.controller.janitor import JanitorOptions, add_janitor
from midplan.controller.janitor.rules import STUCK_REASONS
from midplan.controller.manifests import HTTP_PORT, NAME, SYSTEM_NAMESPACE
from midplan.controller.settings import ControllerSettings
from midplan.controller.terraform.api import RUNNER_LABEL, TERRAFORMS, Terraform
from midplan.controller.terraform.fencing import Fencing
from midplan.controller.terraform.parts import Parts
from midplan.controller.terraform.pod import RunnerOptions
from midplan.controller.terraform.reconciler import Reconciliation, reconcile
from midplan.controller.terraform.runner import Dialer
from midplan.controller.terraform.runners import Runners
from midplan.controller.terraform.slots import Slots
from midplan.controller.terraform.triggers import Triggers
from midplan.controller.terraform.trust import Trust
from midplan.kube import Key, Node, Pod, Selection, connect
from midplan.kube.resources import NODES, PODS
from midplan.runtime import Election, Manager
from midplan.runtime.queue import QUEUES

MAX_BACKOFF = 60.0
log = structlog.get_logger()


async def serve(
    settings: ControllerSettings,
    adapt: Callable[[Parts], Parts] = lambda parts: parts,
    steps: type[Reconciliation] = Reconciliation,
) -> None:
    """Runs until told to stop. `adapt` and `steps` let a testbed swap a part for a bad one."""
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
        pods = manager.informer(PODS, Pod.model_validate, Selection(shard.namespace, RUNNER_LABEL))
        trust = Trust(kube, home)
        options = RunnerOptions(
            settings.runner_image,
            policy,
            settings.runner_start_timeout,
            settings.allow_chaos,
            settings.runner_lease_duration,
        )

        def wake(key: Key) -> None:
            controller.queue.add(key, "a slot came free")

        parts = adapt(
            Parts(
                kube,
                terraforms,
                pods,
                manager.events,
                trust,
                Runners(kube, pods, trust, options),
                Dialer(pods, trust, options),
                Fencing(kube, pods, settings.fencing_delay),
                Slots(settings.max_parallel_runs, terraforms, wake),
            )
        )
        controller = manager.controller(
            "terraform",
            partial(reconcile, parts, steps=steps),
            workers=settings.workers,
            timeout=settings.reconcile_timeout,
            **_queue_options(settings),
        )
        Triggers(manager, controller, parts, settings.namespace).install()
        _add_janitor(manager, settings, parts)
        _add_gauges(manager, parts)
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


def _add_janitor(manager: Manager, settings: ControllerSettings, parts: Parts) -> None:
    def protected(pod: Pod) -> bool:
        if not (name := pod.metadata.labels.get(RUNNER_LABEL)):
            return False
        tf = parts.terraforms.get(Key(pod.key.namespace, name))  # None: another shard's
        return tf is None or any(c.pod_uid == pod.uid and not c.stopped for c in tf.status.calls)

    pods = parts.pods
    if settings.janitor_namespace or settings.janitor_selector:
        wider = Selection(
            settings.janitor_namespace or settings.namespace, settings.janitor_selector
        )
        pods = manager.informer(PODS, Pod.model_validate, wider)
    reasons = frozenset(settings.janitor_stuck_reasons.replace(",", " ").split()) or STUCK_REASONS
    options = JanitorOptions(settings.janitor_grace, settings.janitor_dry_run, reasons)
    nodes = manager.informer(NODES, Node.model_validate)
    add_janitor(manager, pods, nodes, options, protected, **_queue_options(settings))


def _add_gauges(manager: Manager, parts: Parts) -> None:
    gauge = partial(Gauge, registry=manager.metrics.registry)
    gauge("midplan_runs_in_progress", "Slots in use").set_function(parts.slots.in_use)
    gauge(
        "midplan_longest_disconnected_call_seconds", "How long a call has waited on a dead runner"
    ).set_function(lambda: max((r.disconnected_for() for r in parts.dialer.connected), default=0))
